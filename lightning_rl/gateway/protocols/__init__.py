"""Each wire protocol is one module that translates to and from the chat form."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from lightning_rl.gateway.errors import ApiError
from lightning_rl.records import Call, Json


class Protocol(ABC):
    """The translation of one request and its reply.

    The completions and chunks that it is given are in chat form and already clean: they have the `id` and `model` that
    the agent should see, every tool call has an id, and a completion has its `usage`.
    """

    id_prefix: ClassVar[str]

    continues: Call | None = None
    """The earlier reply that the request names by its id, if it does."""

    def __init__(self, body: Json) -> None:
        self.body = body

    @abstractmethod
    def to_chat(self, earlier: Callable[[str], Call | None]) -> Json:
        """The request in chat form. `earlier` finds a reply by its id. Raises ApiError."""

    @abstractmethod
    def reply(self, completion: Json) -> Json:
        """The whole reply."""

    @abstractmethod
    def stream_chunk(self, chunk: Json) -> bytes:
        """The events for one chunk. Chunks have no finish reason: a stream is finished by `stream_end`."""

    @abstractmethod
    def stream_end(self, completion: Json) -> bytes:
        """The closing events, which are sent once the call is stored."""

    @abstractmethod
    def stream_error(self, error: ApiError) -> bytes:
        """The events that end a stream which broke after it began."""

    @staticmethod
    def error(error: ApiError) -> Json:
        """The body of a refusal."""
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code}}
