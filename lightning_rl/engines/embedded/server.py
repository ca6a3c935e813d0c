"""The embedded engine's routes: the part of vLLM's contract that the gateway and the trainer use."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from pathlib import Path

import orjson
import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler
from safetensors import SafetensorError
from transformers import AutoTokenizer

from lightning_rl.config import EngineSettings
from lightning_rl.engines.embedded.chat import Chat
from lightning_rl.engines.embedded.model import Adapter, CachedModel
from lightning_rl.engines.embedded.scheduler import Scheduler
from lightning_rl.engines.hosts import EmbeddedSpec
from lightning_rl.engines.modeling.loading import choose_device, choose_dtype
from lightning_rl.engines.modeling.vision import Placed
from lightning_rl.images import images_in
from lightning_rl.records import Json
from lightning_rl.system.service import Channel
from lightning_rl.system.web_server import MAX_BODY_BYTES, has_key, json_response, listen
from lightning_rl.system.wire import Assembler, event, token_usage


def _error(status: int, message: str) -> web.Response:
    kind = {400: "BadRequestError", 401: "Unauthorized", 404: "NotFoundError"}.get(status, "InternalServerError")
    return json_response({"error": {"message": message, "type": kind, "param": None, "code": status}}, status)


class Engine:
    """Serves one model and its adapters over HTTP, as vLLM would."""

    def __init__(self, settings: EngineSettings, template: str, key: str, served_name: str | None = None) -> None:
        self._name, self._key = str(settings.model), key
        device = choose_device(settings.learner.device)
        dtype, cache_bytes = choose_dtype(settings.dtype, device), settings.cache_gb * 2**30
        self._model = CachedModel(self._name, device, dtype, cache_bytes, settings.image_processor_kwargs)
        longest = settings.max_context or getattr(self._model.config, "max_position_embeddings", 8192)
        tokenizer = AutoTokenizer.from_pretrained(self._name)
        self._chat = Chat(self._model, tokenizer, template, min(longest, self._model.capacity))
        self._name = served_name or self._name
        self._scheduler = Scheduler(self._model)
        self._adapters: dict[str, Adapter] = {}
        self._weight_version = "default"
        self._running_requests = 0
        self._unpaused = asyncio.Event()
        self._unpaused.set()

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=2 * MAX_BODY_BYTES)
        app.router.add_get("/health", self.health)
        app.router.add_get("/v1/models", self.models)
        app.router.add_get("/weight_info", self.weight_info)
        app.router.add_post("/v1/chat/completions", self.chat)
        app.router.add_post("/v1/load_lora_adapter", self.load_adapter)
        app.router.add_post("/v1/unload_lora_adapter", self.unload_adapter)
        app.router.add_post("/tokenize", self.tokenize)
        app.router.add_post("/pause", self.pause)
        app.router.add_post("/resume", self.resume)
        app.router.add_post("/collective_rpc", self.collective_rpc)
        app.router.add_post("/reset_prefix_cache", self.reset_prefix_cache)
        app.router.add_post("/update_weight_version", self.update_weight_version)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path != "/health" and not has_key(request, self._key):
            return _error(401, "Unauthorized")
        try:
            return await handler(request)
        except (ValueError, SafetensorError) as error:
            return _error(400, str(error))
        except (KeyError, TypeError, AttributeError) as error:
            return _error(400, f"The request is malformed: {type(error).__name__}: {error}")

    async def health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def models(self, _: web.Request) -> web.Response:
        base: Json = {"id": self._name, "root": self._name, "parent": None, "max_model_len": self._chat.max_context}
        adapters = [
            {"id": name, "root": adapter.path, "parent": self._name} for name, adapter in self._adapters.items()
        ]
        return json_response({"object": "list", "data": [{"object": "model", **model} for model in [base, *adapters]]})

    async def _prompt(self, body: Json) -> tuple[list[int], list[Placed]]:
        if images := images_in(body["messages"]):
            return await asyncio.wrap_future(self._scheduler.between_steps(self._chat.prompt_with_images, body, images))
        return self._chat.prompt(body), []

    async def tokenize(self, request: web.Request) -> web.Response:
        ids, _ = await self._prompt(await request.json())
        return json_response({"count": len(ids), "max_model_len": self._chat.max_context, "tokens": ids})

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = orjson.loads(await request.read())
        name = body.get("model") or self._name
        if name != self._name and name not in self._adapters:
            return _error(404, f"The model `{name}` does not exist.")
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Json | Exception]()

        def emit(item: Json | Exception) -> None:
            loop.call_soon_threadsafe(events.put_nowait, item)

        adapter = self._adapters.get(name)  # now, since it may be unloaded while the prompt is made
        prompt, images = await self._prompt(body)
        sequences = self._chat.sequences(body, prompt, adapter, emit, images)
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}

        async def chunks() -> AsyncIterator[Json]:
            openings = [{"index": i, "delta": {"role": "assistant", "content": ""}} for i in range(len(sequences))]
            yield {"choices": openings, "prompt_token_ids": prompt if body.get("return_token_ids") else None}
            unfinished = len(sequences)
            while unfinished:
                choice = await events.get()
                if isinstance(choice, Exception):
                    raise RuntimeError("The model failed") from choice
                unfinished -= bool(choice["finish_reason"])
                yield {"choices": [choice]}
            if not body.get("stream") or (body.get("stream_options") or {}).get("include_usage"):
                sampled = sum(len(sequence.tokens) - len(prompt) for sequence in sequences)
                yield {"choices": [], "usage": token_usage(len(prompt), sampled)}

        await self._unpaused.wait()
        self._running_requests += 1
        try:
            for sequence in sequences:
                self._scheduler.submit(sequence)
            if not body.get("stream"):
                assembler = Assembler()
                async for chunk in chunks():
                    assembler.add(head | chunk)
                return json_response(assembler.completion())
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            async for chunk in chunks():
                await response.write(event(head | {"object": "chat.completion.chunk"} | chunk))
            await response.write_eof(b"data: [DONE]\n\n")
            return response
        finally:
            self._running_requests -= 1
            for sequence in sequences:
                sequence.done = True

    async def load_adapter(self, request: web.Request) -> web.Response:
        body = await request.json()
        name, path = body["lora_name"], body["lora_path"]
        if name in self._adapters:
            return _error(400, f"The lora adapter '{name}' has already been loaded.")
        try:
            self._adapters[name] = await asyncio.to_thread(self._model.read_adapter, path)
        except FileNotFoundError:
            return _error(404, f"Loading lora {name} failed: No adapter found for {path}")
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def unload_adapter(self, request: web.Request) -> web.Response:
        name = (await request.json())["lora_name"]
        if self._adapters.pop(name, None) is None:
            return _error(404, f"The lora adapter '{name}' cannot be found.")
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def pause(self, request: web.Request) -> web.Response:
        if request.query.get("mode") != "wait":
            return _error(400, "Only mode=wait is supported.")
        self._unpaused.clear()
        while self._running_requests:
            await asyncio.sleep(0.01)
        return json_response({"status": "paused"})

    async def resume(self, _: web.Request) -> web.Response:
        self._unpaused.set()
        return json_response({"status": "resumed"})

    async def collective_rpc(self, request: web.Request) -> web.Response:
        body = await request.json()
        if body["method"] != "reload_weights":
            return _error(400, "Only reload_weights is supported.")
        path = body["kwargs"]["weights_path"]
        if not Path(path).is_dir():
            return _error(404, f"There is no folder at {path}.")
        await asyncio.wrap_future(self._scheduler.between_steps(self._model.reload, path))
        return json_response({"results": [None]})

    async def reset_prefix_cache(self, _: web.Request) -> web.Response:
        cleared = await asyncio.wrap_future(self._scheduler.between_steps(self._scheduler.reset_cache))
        return json_response({"success": cleared})

    async def update_weight_version(self, request: web.Request) -> web.Response:
        self._weight_version = (await request.json())["new_version"]
        return json_response({"success": True, "new_version": self._weight_version})

    async def weight_info(self, _: web.Request) -> web.Response:
        return json_response({"weight_version": self._weight_version})


def main(channel: Channel, spec: EmbeddedSpec) -> None:
    async def serve() -> None:
        app = Engine(spec.settings, spec.template, spec.key, spec.served_name).application()
        runner = await listen(app, "127.0.0.1", 0, handler_cancellation=True)
        channel.send(f"http://127.0.0.1:{runner.addresses[0][1]}")
        await asyncio.Event().wait()

    uvloop.run(serve())
