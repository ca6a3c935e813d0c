"""A closed-loop HTTP client that costs little: each connection sends its next call when the last is answered."""

import asyncio
import math
import random
import re
import time
from dataclasses import dataclass, field

import orjson
import uvloop

from benchmarks.canned import FIRST_TOKEN

KEY = "benchmark-key"
AUTHORISED = {"Authorization": f"Bearer {KEY}"}
CALLS_PER_EPISODE = 4
_LENGTH = re.compile(rb"content-length: *(\d+)", re.I)


def prose(rng: random.Random, tokens: int) -> str:
    """Random text of four bytes a token."""
    return rng.randbytes(2 * tokens).hex(" ", 3)[: 4 * tokens]


@dataclass
class Round:
    seconds: float = 0.0
    whole: list[float] = field(default_factory=list)  # each call's seconds
    first_token: list[float] = field(default_factory=list)


class Load:
    """Requests of 4 kB, half a common system prompt and half the call's own. Every four calls make an episode."""

    def __init__(self, port: int, path: str) -> None:
        """`path` may name the `{episode}`."""
        self._port, self._path, self._rng = port, path, random.Random(0)
        self._history = [{"role": "system", "content": "You are a helpful assistant. " + prose(self._rng, 512)}]
        self.sent = 0

    def lengthen_history(self, tokens: int) -> None:
        """Puts earlier turns of 1 kB each between the system prompt and the call's own message."""
        roles = ["user", "assistant"] * (tokens // 512)
        self._history += [{"role": role, "content": prose(self._rng, 256)} for role in roles]

    def _request(self, stream: bool) -> bytes:
        path = self._path.format(episode=f"episode-{self.sent // CALLS_PER_EPISODE}")
        self.sent += 1
        messages = [*self._history, {"role": "user", "content": prose(self._rng, 512)}]
        # What a trainer needs of a reply. Some gateways ask for it themselves, and the others pass this on.
        wanted = {"max_tokens": 64, "logprobs": True, "return_token_ids": True}
        body = orjson.dumps({"model": "canned", "messages": messages, "stream": stream, **wanted})
        head = (
            f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{self._port}\r\nAuthorization: Bearer {KEY}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        return head.encode() + body

    def run(self, connections: int, seconds: float = math.inf, calls: float = math.inf, stream: bool = False) -> Round:
        """Sends calls until either limit is reached, and waits for all their answers."""
        result, last = Round(), self.sent + calls

        async def converse() -> None:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
            while time.perf_counter() < began + seconds and self.sent < last:
                request = self._request(stream)
                sent = time.perf_counter()
                writer.write(request)
                first_token = await _answer(reader)
                result.whole.append(time.perf_counter() - sent)
                result.first_token.append(first_token - sent)
            writer.close()

        async def everyone() -> None:
            await asyncio.gather(*(converse() for _ in range(connections)))

        began = time.perf_counter()
        uvloop.run(everyone())
        result.seconds = time.perf_counter() - began
        return result


async def _answer(reader: asyncio.StreamReader) -> float:
    """Reads one reply, and returns the moment at which its first token had come."""
    head, body, moment = await reader.readuntil(b"\r\n\r\n"), b"", None
    length = _LENGTH.search(head)
    while len(body) < int(length[1]) if length else not body.endswith(b"\r\n0\r\n\r\n"):
        if not (block := await reader.read(2**20)):
            break
        body += block
        if moment is None and FIRST_TOKEN.encode() in body:
            moment = time.perf_counter()
    if moment is None or not head.startswith(b"HTTP/1.1 200") or not (length or b"[DONE]" in body[-64:]):
        raise RuntimeError(f"A call failed: {(head + body)[:1000]!r}")
    return moment
