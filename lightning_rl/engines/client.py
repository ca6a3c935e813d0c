"""The routes of vLLM's contract that look after a server. The calls of agents go through the gateway."""

from typing import Any

import aiohttp

from lightning_rl.errors import RunError
from lightning_rl.records import Json
from lightning_rl.text import parse_json


class EngineDown(RunError):
    """The server did not answer."""


class EngineRefused(RunError):
    """The server answered, but not as its contract says."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status

    def with_fix(self, fix: str) -> "EngineRefused":
        return EngineRefused(f"{self}\n{fix}", self.status)


class EngineClient:
    """Asks one server what it serves, and changes its adapters or its weights."""

    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None) -> None:
        self._session, self.url, self._key = session, url, key

    async def request(self, method: str, path: str, body: Json | None = None, seconds: float = 600) -> Any:
        """The reply's JSON, or else its text."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=10)
        try:
            async with self._session.request(
                method, self.url + path, json=body, headers=headers, timeout=timeout
            ) as reply:
                status, text = reply.status, await reply.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineDown(f"The engine at {self.url} does not answer: {str(error) or 'it timed out'}.") from None
        if status in (401, 403):
            raise EngineRefused(f"The engine at {self.url} refuses our key. Give its own with --engine-key.", status)
        if status != 200:
            message = f"The engine at {self.url} answered {path} with {status}: {text[:300]}"
            raise EngineDown(message) if status in (502, 503, 504) else EngineRefused(message, status)
        try:
            return parse_json(text)
        except ValueError:
            return text

    async def models(self) -> list[Json]:
        """What a healthy server offers."""
        await self.request("GET", "/health", seconds=20)
        reply = await self.request("GET", "/v1/models", seconds=20)
        if not (isinstance(reply, dict) and reply.get("data")):
            raise EngineRefused(f"The server at {self.url} lists no model at /v1/models. Is it vLLM?", 200)
        return reply["data"]

    async def load_adapter(self, name: str, path: str) -> None:
        try:
            await self.request("POST", "/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})
        except EngineRefused as error:
            if error.status == 404 and "adapter" in str(error).partition("with 404")[2].lower():
                fix = (
                    f"It cannot see {path}. Put the run directory on storage that the server shares, "
                    "and if it has another path there, pass --adapter-dir LOCAL=REMOTE."
                )
            elif error.status == 404:
                fix = "Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
            else:
                fix = "It needs --enable-lora, and a --max-lora-rank of at least learner.lora_rank."
            raise error.with_fix(fix) from None

    async def unload_adapter(self, name: str, seconds: float = 60) -> None:
        try:
            await self.request("POST", "/v1/unload_lora_adapter", {"lora_name": name}, seconds)
        except EngineRefused as error:
            if error.status != 404:
                raise

    async def weight_version(self) -> str:
        try:
            return (await self.request("GET", "/weight_info", seconds=20))["weight_version"]
        except EngineRefused as error:
            raise error.with_fix("Full weights need a server started with VLLM_SERVER_DEV_MODE=1.") from None

    async def reload_weights(self, path: str, label: str) -> None:
        """Replaces the model. The label changes last, so a server that has it also has a clean prefix cache."""
        call = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        await self.request("POST", "/pause?mode=wait")
        try:
            try:
                await self.request("POST", "/collective_rpc", call)
            except EngineRefused as error:
                fix = f"Can it see {path}? If that folder has another path there, pass --adapter-dir LOCAL=REMOTE."
                raise error.with_fix(fix) from None
            if not (await self.request("POST", "/reset_prefix_cache")).get("success"):
                raise EngineRefused(
                    f"The engine at {self.url} would not clear its prefix cache, and would mix old and new weights. "
                    "Stop whatever else is using it.",
                    200,
                )
            await self.request("POST", "/update_weight_version", {"new_version": label})
        finally:
            await self.request("POST", "/resume", seconds=20)

    async def sleep(self) -> None:
        """Moves its weights to main memory, and drops its cache."""
        await self.request("POST", "/sleep?level=1&mode=wait")

    async def wake(self) -> None:
        await self.request("POST", "/wake_up")
