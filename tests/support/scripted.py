"""A server with vLLM's contract that says what a test tells it to. Its token ids are the bytes of the text."""

import asyncio
import inspect
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web

from support.tiny import END


@dataclass
class Say:
    """One choice of a reply."""

    text: str | None = "42"
    calls: list[tuple[str, str]] = field(default_factory=list)  # each tool's name and arguments
    reasoning: str | None = None
    finish: str | None = None
    ids: list[int] | None = None
    delay: float = 0.0  # before the reply
    pause: float = 0.0  # between the chunks of a stream
    edit: Callable[[dict], None] | None = None  # changes the whole reply, or each chunk, just before it is sent

    @property
    def token_ids(self):
        spelt = (self.reasoning or "") + (self.text or "") + "".join(name + text for name, text in self.calls)
        return [*spelt.encode(), END] if self.ids is None else self.ids


def prompt_ids(body):
    return list("".join(json.dumps(message, sort_keys=True) for message in body["messages"]).encode())


def logprobs(ids):
    return [-0.25 - token / 1024 for token in ids]


def refusal(status, message):
    return web.json_response({"error": {"message": message, "type": "Error", "code": status}}, status=status)


def too_long():
    return refusal(400, "This model's maximum context length is 4608 tokens. However, your prompt has 6347 tokens.")


def _sampled(ids):
    entries = [
        {"token": f"token_id:{token}", "logprob": logprob, "bytes": None, "top_logprobs": []}
        for token, logprob in zip(ids, logprobs(ids), strict=True)
    ]
    return {"token_ids": ids, "logprobs": {"content": entries}}


class ScriptedEngine:
    """`script(body)`, sync or async, returns a text, a Say, a list of them (one per choice) or an HTTP response."""

    def __init__(self, script=lambda body: Say(), model="scripted"):
        self.script, self.model = script, model
        self.requests, self.paths, self.headers = [], [], []
        self.adapters, self.most_adapters, self.missed_adapters = {}, 0, []
        self.running = self.most_running = self.cancelled = 0
        self.weight_version, self.cache_clears, self.refuses_adapters = "default", True, False
        self.port, self._serial = 0, 0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        """After `stop`, it comes back on the same port and with nothing loaded."""

        async def listen():
            app = web.Application(client_max_size=2**27)
            app.router.add_route("*", "/{path:.*}", self._route)
            self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
            self.port = self._runner.addresses[0][1]

        self.adapters, self.weight_version = {}, "default"
        asyncio.run_coroutine_threadsafe(listen(), self._loop).result()

    def stop(self):
        if self._runner.server:
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    def drop_connections(self):
        for connection in self._runner.server.connections:
            self._loop.call_soon_threadsafe(connection.force_close)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _route(self, request):
        body = await request.json() if request.can_read_body else {}
        self.paths.append(request.path)
        match request.path:
            case "/v1/chat/completions":
                return await self._chat(request, body)
            case "/v1/models":
                loaded = [{"id": name, "parent": "scripted"} for name in self.adapters]
                return web.json_response(
                    {"data": [{"id": "scripted", "root": self.model, "max_model_len": 4608}, *loaded]}
                )
            case "/tokenize":
                return web.json_response({"count": len(prompt_ids(body)), "tokens": prompt_ids(body)})
            case "/v1/load_lora_adapter" if self.refuses_adapters:
                return refusal(404, "No adapter found")
            case "/v1/load_lora_adapter":
                self.adapters[body["lora_name"]] = body["lora_path"]
                self.most_adapters = max(self.most_adapters, len(self.adapters))
            case "/v1/unload_lora_adapter":
                self.adapters.pop(body["lora_name"], None)
            case "/update_weight_version":
                self.weight_version = body["new_version"]
            case "/weight_info":
                return web.json_response({"weight_version": self.weight_version})
            case "/reset_prefix_cache":
                return web.json_response({"success": self.cache_clears})
            case "/health" | "/pause" | "/resume" | "/collective_rpc":
                pass
            case _:
                return web.json_response({"detail": "Not Found"}, status=404)
        return web.json_response({})

    async def _chat(self, request, body):
        self.requests.append(body)
        self.headers.append(dict(request.headers))
        if body["model"] not in ("scripted", *self.adapters):
            self.missed_adapters.append(body["model"])
            return refusal(404, f"The model `{body['model']}` does not exist.")
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            said = self.script(body)
            said = await said if inspect.isawaitable(said) else said
            if isinstance(said, web.StreamResponse):
                return said
            says = said if isinstance(said, list) else [said] * body.get("n", 1)
            says = [Say(say) if isinstance(say, str) else say for say in says]
            await asyncio.sleep(says[0].delay)
            return await self._reply(request, body, says)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.running -= 1

    async def _reply(self, request, body, says):
        prompt, sampled = prompt_ids(body), sum(len(say.token_ids) for say in says)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": sampled, "total_tokens": len(prompt) + sampled}
        choices = [self._choice(index, say) for index, say in enumerate(says)]
        head = {"id": "chatcmpl-scripted", "created": 0, "model": body["model"]}
        edit = says[0].edit or (lambda _: None)
        if not body.get("stream"):
            edit(
                whole := head
                | {"object": "chat.completion", "choices": choices, "usage": usage, "prompt_token_ids": prompt}
            )
            return web.json_response(whole)
        openings = [{"index": index, "delta": {"role": "assistant", "content": ""}} for index in range(len(says))]
        chunks = [
            {"choices": openings, "prompt_token_ids": prompt},
            *({"choices": [part]} for choice in choices for part in _parts(choice)),
            {"choices": [], "usage": usage},
        ]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for chunk in chunks:
            edit(chunk := head | {"object": "chat.completion.chunk"} | chunk)
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            await asyncio.sleep(says[0].pause)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    def _choice(self, index, say):
        calls = []
        for name, arguments in say.calls:
            self._serial += 1
            calls.append(
                {"id": f"call_{self._serial}", "type": "function", "function": {"name": name, "arguments": arguments}}
            )
        message = {"role": "assistant", "content": say.text, "reasoning": say.reasoning, "tool_calls": calls}
        finish = say.finish or ("tool_calls" if calls else "stop")
        return {"index": index, "message": message, "finish_reason": finish, **_sampled(say.token_ids)}


def _parts(choice):
    """A choice as vLLM streams it: small pieces, each with a token, and the rest of the tokens at the end."""

    def pieces(text):
        return [text[start : start + 3] for start in range(0, len(text or ""), 3)]

    message, ids = choice["message"], choice["token_ids"]
    deltas = [{name: piece} for name in ("reasoning", "content") for piece in pieces(message[name])]
    for place, call in enumerate(message["tool_calls"]):
        function = call["function"]
        deltas.append({"tool_calls": [call | {"index": place, "function": {"name": function["name"]}}]})
        deltas += [
            {"tool_calls": [{"index": place, "function": {"arguments": p}}]} for p in pieces(function["arguments"])
        ]
    for place, delta in enumerate(deltas):
        yield {"index": choice["index"], "delta": delta, "finish_reason": None, **_sampled(ids[place : place + 1])}
    yield {
        "index": choice["index"],
        "delta": {},
        "finish_reason": choice["finish_reason"],
        **_sampled(ids[len(deltas) :]),
    }
