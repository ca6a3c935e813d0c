"""Each protocol as its own provider speaks it: a request goes there as it is, and the reply is read for the record."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from lightning_rl.gateway.additions import Insertion
from lightning_rl.records import Json
from lightning_rl.system.wire import token_usage


class Native(ABC):
    """It has no state. Reading a reply of the wrong shape raises KeyError, TypeError, ValueError or AttributeError."""

    provider: str  # as litellm names it
    keeps_its_ids = False  # the provider must be given them back, so the agent gets them in place of ours

    @abstractmethod
    def address(self, headers: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        """The URL and the headers. Of the agent's `headers`, those that choose features are passed on."""

    @abstractmethod
    def request(self, body: Json, insertion: Insertion, decoding: Json) -> Json:
        """The agent's body with what we add. `decoding` is in chat form: a temperature and a cap, if we set them."""

    @abstractmethod
    def completion(self, reply: Json) -> Json:
        """A whole reply in chat form, as far as that can hold it."""

    @abstractmethod
    def whole_reply(self, events: list[Json]) -> Json:
        """What a finished stream adds up to."""

    @abstractmethod
    def is_closing(self, event: Json) -> bool:
        """Whether a client may take this event for the end of the reply."""

    @abstractmethod
    def head(self, event: Json) -> Json | None:
        """The part of an event that has the reply's `id` and `model`, if it has one."""


def one_choice(message: Json, finish_reason: str, input_tokens: int, output_tokens: int, cached: Json | None) -> Json:
    """`cached` tells of the cached part of `input_tokens`, as `cached_input` reads it."""
    choice = {"message": message, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": token_usage(input_tokens, output_tokens) | {"prompt_tokens_details": cached}}


def lower_cap(asked: int | None, decoding: Json, more: int = 0) -> int | None:
    """Of the agent's cap on tokens and ours, to which `more` is added."""
    ours = decoding.get("max_tokens") or decoding.get("max_completion_tokens")
    return min(filter(None, [asked, ours and ours + more]), default=None)


def with_temperature(body: Json, decoding: Json) -> Json:
    """Some models refuse a `top_p` beside it."""
    if "temperature" not in decoding:
        return body
    return {name: value for name, value in body.items() if name != "top_p"} | {"temperature": decoding["temperature"]}
