"""An engine that answers at once, and a collector of spans: `python -m benchmarks.canned PORT [DELAY [TOKENS]]`.

It speaks just enough HTTP to cost far less than any gateway in front of it. Each reply has 1,024 prompt ids, or
TOKENS, of which the last 512 belong to this call alone and the rest are common to all, and 64 sampled ids with
log-probabilities.
"""

import asyncio
import random
import re
import sys
from collections import Counter

import orjson
import uvloop

PROMPT_TOKENS, SHARED_TOKENS, SAMPLED_TOKENS, VOCABULARY = 1024, 512, 64, 49_152
FIRST_TOKEN = "Firstly"
STREAM_PAUSE = 0.005
"""Between a stream's first token and the rest, so that the first is timed alone."""
_LENGTH = re.compile(rb"content-length: *(\d+)", re.I)
_STREAMED = re.compile(rb'"stream": ?true')
_SERIAL, _MARK = b"SERIAL", -7


def _replies(rng: random.Random, shared: list[int]) -> tuple[bytes, bytes, bytes]:
    """A whole reply, and the same as a stream's beginning and its rest."""
    prompt = [*shared, _MARK, *rng.choices(range(VOCABULARY), k=PROMPT_TOKENS - SHARED_TOKENS - 1)]
    ids = rng.choices(range(VOCABULARY), k=SAMPLED_TOKENS)
    words = [FIRST_TOKEN, *(f" {token % 1000}" for token in ids[1:])]
    entries = [
        {"token": word, "logprob": -rng.random(), "bytes": list(word.encode()), "top_logprobs": []} for word in words
    ]
    head = {"id": f"chatcmpl-{_SERIAL.decode()}", "created": 0, "model": "canned"}
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids), "total_tokens": len(prompt) + len(ids)}
    message = {"role": "assistant", "content": "".join(words)}
    choice = {"index": 0, "message": message, "finish_reason": "stop", "token_ids": ids}
    whole = {"choices": [choice | {"logprobs": {"content": entries}}], "usage": usage, "prompt_token_ids": prompt}

    chunks = [{"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}], "prompt_token_ids": prompt}]
    for place, (word, token, entry) in enumerate(zip(words, ids, entries, strict=True), 1):
        part = {"index": 0, "delta": {"content": word}, "token_ids": [token], "logprobs": {"content": [entry]}}
        chunks.append({"choices": [part | {"finish_reason": "stop" if place == len(ids) else None}]})
    chunks.append({"choices": [], "usage": usage})
    events = [b"data: %b\n\n" % orjson.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    whole_text = orjson.dumps(head | {"object": "chat.completion"} | whole)
    return whole_text, b"".join(events[:2]), b"".join(events[2:]) + b"data: [DONE]\n\n"


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, replies: list[tuple[bytes, bytes, bytes]], counts: Counter[str], delay: float) -> None:
        self._replies, self._counts, self._delay, self._received = replies, counts, delay, b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, ended, body = self._received.partition(b"\r\n\r\n")
        if not ended or ((length := _LENGTH.search(head)) and len(body) < int(length[1])):
            return
        self._received, path = b"", head.split(b" ", 2)[1]
        if path.endswith(b"/chat/completions") and self._delay:
            asyncio.get_running_loop().call_later(self._delay, self._chat, False)
        elif path.endswith(b"/chat/completions"):
            self._chat(bool(_STREAMED.search(body)))
        elif path == b"/v1/traces":
            self._counts["spans"] += body.count(b"gen_ai.response.id")
            self._send(b"", b"application/x-protobuf")
        elif path == b"/v1/models":
            self._send(orjson.dumps({"object": "list", "data": [{"id": "canned", "max_model_len": 8192}]}))
        else:
            self._send(orjson.dumps(self._counts))

    def _chat(self, streamed: bool) -> None:
        self._counts["calls"] += 1
        serial = self._counts["calls"]

        def own(text: bytes) -> bytes:
            # The count of the replies is a prime, so no pair of a reply and this id ever comes twice.
            return text.replace(b",%d," % _MARK, b",%d," % (serial % VOCABULARY), 1).replace(_SERIAL, b"%d" % serial)

        def chunked(text: bytes) -> bytes:
            return b"%x\r\n%b\r\n" % (len(text), text)

        def finish() -> None:
            if not self.transport.is_closing():
                self.transport.write(chunked(own(rest)) + chunked(b""))

        whole, beginning, rest = self._replies[serial % len(self._replies)]
        if not streamed:
            return self._send(own(whole))
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        self.transport.write(head + chunked(own(beginning)))
        asyncio.get_running_loop().call_later(STREAM_PAUSE, finish)

    def _send(self, body: bytes, kind: bytes = b"application/json") -> None:
        self.transport.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nContent-Length: %d\r\n\r\n%b" % (kind, len(body), body)
        )


async def serve(port: int, delay: float = 0.0, prompt_tokens: int = PROMPT_TOKENS) -> None:
    shared = random.Random(0).choices(range(VOCABULARY), k=prompt_tokens - PROMPT_TOKENS + SHARED_TOKENS)
    replies, counts = [_replies(random.Random(seed), shared) for seed in range(1, 102)], Counter(calls=0, spans=0)
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(replies, counts, delay), "127.0.0.1", port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(*map(int, sys.argv[1:])))
