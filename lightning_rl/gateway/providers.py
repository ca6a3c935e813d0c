"""Sends calls to hosted providers through litellm. They are recorded, and never give a policy gradient."""

import os
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from lightning_rl.config import Settings
from lightning_rl.errors import InputError
from lightning_rl.gateway.errors import ApiError, outage
from lightning_rl.records import Json, Skip

EMBEDDINGS = "embeddings"
# A whitelist: litellm would also take a key or an address from the agent's request.
_CHAT_FIELDS = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "stop", "n", "seed", "stream"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "reasoning_effort", "logprobs", "top_logprobs"),
)


class Providers:
    def __init__(self, settings: Settings) -> None:
        self._routes, self._max_cost, self._timeout = settings.route, settings.max_cost, settings.engine_timeout
        self.cost = 0.0
        if not self._routes:
            return
        os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        try:
            import litellm
        except ImportError:
            raise InputError("--route needs litellm. Install this project with its `litellm` extra.") from None
        litellm.suppress_debug_info = True
        self._litellm = litellm
        for name, target in self._routes.items():
            try:
                litellm.get_llm_provider(target)
            except Exception:
                raise InputError(
                    f"--route {name}={target}: litellm knows no such provider. Write PROVIDER/MODEL."
                ) from None
            if self._max_cost is not None and self.price(target, {"prompt_tokens": 1}) is None:
                raise InputError(f"--max-cost cannot be kept, because litellm has no price for {target}.")

    @property
    def exhausted(self) -> bool:
        return self._max_cost is not None and self.cost >= self._max_cost

    def route(self, agent: str | None, model: str) -> str | None:
        return self._routes.get(agent or "") or self._routes.get(model) or self._routes.get("*")

    def price(self, target: str, usage: Json) -> float | None:
        try:
            self._litellm.get_model_info(target)
            counts = {name: usage.get(name) or 0 for name in ("prompt_tokens", "completion_tokens")}
            return sum(self._litellm.cost_per_token(model=target, **counts))
        except Exception:  # litellm raises a bare Exception for a model without a price
            return None

    def charge(self, target: str, usage: Json) -> float | None:
        price = self.price(target, usage)
        self.cost += price or 0.0
        return price

    def check_budget(self) -> None:
        if self.exhausted:
            raise ApiError(
                402,
                f"Hosted calls have cost ${self.cost:.4f}, which reaches --max-cost.",
                "max_cost",
                Skip.ENGINE_ERROR,
            )

    async def chat(self, target: str, chat: Json, limit: Json) -> AsyncGenerator[Json]:
        self.check_budget()
        request = {name: chat[name] for name in _CHAT_FIELDS if chat.get(name) not in (None, [])} | limit
        # Providers refuse a message with a field that they do not know, and options about tools without tools.
        request["messages"] = [{k: v for k, v in each.items() if k != "reasoning"} for each in chat["messages"]]
        for name in () if "tools" in request else ("tool_choice", "parallel_tool_calls"):
            request.pop(name, None)
        if chat.get("stream"):
            request["stream_options"] = {"include_usage": True}
        try:
            reply = await self._litellm.acompletion(model=target, **request, **self._options())
            if chat.get("stream"):
                async with aclosing(reply):  # an abandoned stream would go on costing money
                    async for chunk in reply:
                        yield chunk.model_dump(mode="json", warnings=False)
            else:
                yield reply.model_dump(mode="json", warnings=False)
        except Exception as error:
            raise self._failure(target, error) from None

    async def embeddings(self, body: Json) -> tuple[str, Json]:
        """The provider's model, and its reply."""
        target = self._routes.get(str(body.get("model"))) or self._routes.get(EMBEDDINGS)
        if target is None:
            raise ApiError(404, f"No provider serves embeddings. Name one with --route {EMBEDDINGS}=PROVIDER/MODEL.")
        self.check_budget()
        request = {name: body[name] for name in ("input", "dimensions", "encoding_format") if name in body}
        try:
            reply = await self._litellm.aembedding(model=target, **request, **self._options())
        except Exception as error:
            raise self._failure(target, error) from None
        return target, reply.model_dump(mode="json", warnings=False)

    def _options(self) -> dict[str, Any]:
        return {"drop_params": True, "timeout": self._timeout, "max_retries": 0}

    def _failure(self, target: str, error: Exception) -> ApiError:
        message = f"{target} failed: {error}"
        for name, value in os.environ.items():  # providers quote a wrong key back
            if re.search("KEY|TOKEN|SECRET", name) and len(value) >= 8:
                message = message.replace(value, "[key]")
        if isinstance(error, self._litellm.ContextWindowExceededError):
            return ApiError(400, message[:2000], "context_length_exceeded", Skip.CONTEXT_OVERFLOW)
        if getattr(error, "status_code", None) in (400, 413, 422):
            return ApiError(400, message[:2000])
        return outage(message[:2000])
