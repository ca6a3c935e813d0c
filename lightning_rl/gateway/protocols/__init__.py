"""Each wire protocol is one module that translates to and from the chat form."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from lightning_rl.gateway.errors import ApiError
from lightning_rl.records import Call, Json
from lightning_rl.system.wire import event

FindReply = Callable[[str], Call | None]
"""Finds an earlier reply by its id."""


class Protocol(ABC):
    """The translation of one request and its reply.

    The completions and chunks that it is given are in chat form and already clean: they have the `id` and `model` that
    the agent should see, every tool call has an id, and a completion has its `usage`.
    """

    id_prefix: str

    continues: Call | None = None
    """The earlier reply that the request names by its id, if it does."""

    def __init__(self, body: Json) -> None:
        self.body = body
        self.left_out: list[str] = []  # the kinds of tool that only a hosted service could run
        self.unserved: list[ApiError] = []  # why only a provider of this same protocol could answer

    @abstractmethod
    def to_chat(self, find_reply: FindReply) -> Json:
        """The request in chat form. What that form cannot hold is noted in `unserved`, and left out.

        Raises ApiError, or whatever reading a body of the wrong shape raises.
        """

    @abstractmethod
    def reply(self, completion: Json) -> Json:
        """The whole reply."""

    @abstractmethod
    def stream_chunk(self, chunk: Json) -> bytes:
        """The events for one chunk. Chunks have no finish reason: a stream is finished by `stream_end`."""

    @abstractmethod
    def stream_end(self, completion: Json) -> bytes:
        """The closing events, which are sent once the call is stored."""

    def stream_error(self, error: ApiError) -> bytes:
        """The events that end a stream which broke after it began."""
        return event(self.error(error))

    @staticmethod
    def error(error: ApiError) -> Json:
        """The body of a refusal."""
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if error.status == 429 else kind
        return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code}}


@dataclass
class Block:
    """One part of a reply, or a piece of one: its reasoning, its text, or a tool call."""

    kind: str  # reasoning, content or tool_call
    text: str  # for a tool call, its arguments
    call_id: str = ""
    name: str = ""


class BlockProtocol(Protocol):
    """A protocol whose reply is a row of blocks, each opened, filled and closed in turn.

    Reasoning and text are streamed as they come. Tool calls follow whole, once the call is stored: engines interleave
    their pieces, and only the end shows whether the arguments are JSON.
    """

    shows_reasoning = True

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self.head: Json = {}  # the stream's first chunk
        self.streamed: list[Block] = []

    @abstractmethod
    def begin(self) -> bytes:
        """The events before the first block."""

    @abstractmethod
    def open(self, place: int, block: Block) -> bytes:
        """The events that announce a block, which has no text yet."""

    @abstractmethod
    def fill(self, place: int, piece: Block) -> bytes:
        """The events for more of the open block's text."""

    @abstractmethod
    def close(self, place: int, block: Block) -> bytes:
        """The events after the last of a block's text."""

    @abstractmethod
    def finish(self, completion: Json) -> bytes:
        """The events after the last block."""

    def blocks(self, message: Json) -> list[Block]:
        """Those of a whole message. Without tool calls there is always a text, because agents index it blindly."""
        texts = self._texts(message)
        calls = [
            Block("tool_call", call["function"]["arguments"], call["id"], call["function"]["name"])
            for call in message.get("tool_calls", [])
        ]
        has_answer = calls or any(text.kind == "content" for text in texts)
        return texts + calls if has_answer else [*texts, Block("content", "")]

    def _texts(self, message: Json) -> list[Block]:
        reasoning = Block("reasoning", message.get("reasoning", "") if self.shows_reasoning else "")
        content = Block("content", (message.get("content") or "") + message.get("refusal", ""))
        return [block for block in (reasoning, content) if block.text]

    def stream_chunk(self, chunk: Json) -> bytes:
        events = b""
        if not self.head:
            self.head = chunk
            events = self.begin()
        pieces = self._texts(chunk["choices"][0]["delta"])
        # A comment keeps the client's read timeout away while nothing can be shown.
        return events + b"".join(map(self._add, pieces)) or b": working\n\n"

    def stream_end(self, completion: Json) -> bytes:
        blocks = self.blocks(completion["choices"][0]["message"])
        unsent = [block for block in blocks if block.kind == "tool_call" or not block.text]
        return b"".join(map(self._add, unsent)) + self._close_last() + self.finish(completion)

    def _add(self, piece: Block) -> bytes:
        if self.streamed and self.streamed[-1].kind == piece.kind != "tool_call":
            self.streamed[-1].text += piece.text
            return self.fill(len(self.streamed) - 1, piece)
        closing, place = self._close_last(), len(self.streamed)
        self.streamed.append(piece)
        return closing + self.open(place, replace(piece, text="")) + self.fill(place, piece)

    def _close_last(self) -> bytes:
        return self.close(len(self.streamed) - 1, self.streamed[-1]) if self.streamed else b""


def unservable(what: str, instead: str = "the policy writes text and calls the agent's own function tools") -> ApiError:
    return ApiError(400, f"{what} cannot be served: {instead}.", "unsupported")


def found_tools(names: list[str]) -> str:
    """The result of a search for tools, whose definitions join the others."""
    return f"You can now call: {', '.join(names)}" if names else "No tool was found."


def picked(source: Json, *names: str, **renamed: str) -> Json:
    """The fields that are set. A keyword gives the new name for one."""
    pairs = {name: name for name in names} | renamed
    return {new: source[old] for new, old in pairs.items() if source.get(old) is not None}


def chat_content(content: str | list[Json], part: Callable[[Json], Json]) -> str | list[Json]:
    """Content whose parts `part` translates. Plain text becomes a string, which every chat template takes."""
    if isinstance(content, str):
        return content
    parts = list(map(part, content))
    return "\n".join(each["text"] for each in parts) if all(each["type"] == "text" for each in parts) else parts
