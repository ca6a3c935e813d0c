"""Hosted providers, which litellm translates for and has the prices of. Their calls never give a policy gradient."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import aiohttp

from lightning_rl.config import GatewaySettings, server_url
from lightning_rl.errors import InputError
from lightning_rl.gateway.errors import (
    BAD_REQUEST_STATUSES,
    TOO_LONG,
    ApiError,
    HungUp,
    context_overflow,
    outage,
    rate_limited,
)
from lightning_rl.records import Json, Skip
from lightning_rl.text import without_keys

EMBEDDINGS = "embeddings"
# A whitelist: litellm would also take a key or an address from the agent's request.
_CHAT_FIELDS = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "stop", "n", "seed", "stream"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "reasoning_effort", "logprobs", "top_logprobs"),
)
TRANSLATED_FIELDS = {*_CHAT_FIELDS, "model", "max_tokens", "max_completion_tokens", "stream_options"}


def _litellm() -> Any:
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    try:
        import litellm
    except ImportError:
        raise InputError("--route needs litellm. Install this project with its `litellm` extra.") from None
    litellm.suppress_debug_info = True
    return litellm


def is_hosted(model: str) -> bool:
    """Whether it is a PROVIDER/MODEL, and not a URL, a folder or a name on the hub."""
    if server_url(model) or os.path.isdir(model) or not find_spec("litellm"):
        return False
    return model.partition("/")[0] in _litellm().provider_list


class Refusal(Exception):
    """A provider's answer that is not a reply."""

    def __init__(self, status_code: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status_code, self.headers = status_code, headers


class Providers:
    """The hosted models that --route and --teacher name, and what has been spent on them."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._routes, self._max_cost = settings.route, settings.max_cost
        self._options = {"drop_params": True, "timeout": settings.engine_timeout, "max_retries": 0}
        self.cost, self._in_flight = 0.0, 0
        self._highest_price: float | None = None
        self.refusal: str | None = None  # one that trying again cannot mend
        self.teacher = settings.teacher if settings.teacher and is_hosted(settings.teacher) else None
        flags = {f"--route {name}={target}": target for name, target in self._routes.items()}
        flags |= {f"--teacher {self.teacher}": self.teacher} if self.teacher else {}
        flags |= {f"prompt.embedding = {model}": model} if (model := settings.prompt.embedding) else {}
        self._models: dict[str, tuple[str, str]] = {}  # each target's own name at its provider, and that provider
        self._known_routes: dict[tuple[str, object], bool] = {}
        self._timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=settings.engine_timeout)
        self._litellm: Any = None
        if flags:
            self._litellm = _litellm()
        for flag, target in flags.items():
            try:
                self._models[target] = self._litellm.get_llm_provider(target)[:2]
            except Exception:
                raise InputError(f"{flag}: litellm knows no such provider. Write PROVIDER/MODEL.") from None
            if self._max_cost is not None and self.price(target, {"prompt_tokens": 1}) is None:
                raise InputError(f"--max-cost cannot be kept, because litellm has no price for {target}.")

    @property
    def exhausted(self) -> bool:
        return self._max_cost is not None and self.cost >= self._max_cost

    def route(self, agent: str | None, model: str) -> str | None:
        return self._routes.get(agent or "") or self._routes.get(model) or self._routes.get("*")

    @property
    def first_route(self) -> str:
        return next(target for name, target in self._routes.items() if name != EMBEDDINGS)

    def speaks(self, target: str, provider: str, protocol: object) -> bool:
        return self._models[target][1] == provider and self._known_routes.get((target, protocol), True)

    def has_route(self, target: str, protocol: object) -> bool:
        """Whether it has been seen to answer that protocol."""
        return self._known_routes.get((target, protocol), False)

    def note_route(self, target: str, protocol: object, is_there: bool) -> None:
        self._known_routes[target, protocol] = is_there

    def model_name(self, target: str) -> str:
        return self._models[target][0]

    def accepted(self, target: str, decoding: Json) -> Json:
        """As that model takes it: one that reasons may have no temperature, and another name for its cap."""
        model, provider = self._models[target]
        return decoding and self._litellm.get_optional_params(
            model=model, custom_llm_provider=provider, drop_params=True, **decoding
        )

    @cached_property
    def session(self) -> aiohttp.ClientSession:
        connector, no_cookies = aiohttp.TCPConnector(limit=0, keepalive_timeout=4), aiohttp.DummyCookieJar()
        return aiohttp.ClientSession(connector=connector, timeout=self._timeout, cookie_jar=no_cookies, trust_env=True)

    def price(self, target: str, usage: Json) -> float | None:
        try:
            self._litellm.get_model_info(target)
            counts = {name: usage.get(name) or 0 for name in ("prompt_tokens", "completion_tokens")}
            detailed = self._litellm.Usage(**counts, prompt_tokens_details=usage.get("prompt_tokens_details"))
            return sum(self._litellm.cost_per_token(model=target, **counts, usage_object=detailed))
        except Exception:  # litellm raises a bare Exception for a model without a price
            return None

    def charge(self, target: str, usage: Json) -> float | None:
        price = self.price(target, usage)
        self.cost += price or 0.0
        self._highest_price = max(self._highest_price or 0.0, price or 0.0)
        return price

    @asynccontextmanager
    async def spending(self, target: str) -> AsyncIterator[None]:
        """A call waits while those under way could reach --max-cost, at the price of the dearest so far."""
        while (limit := self._max_cost) is not None and self._in_flight:
            if self._highest_price is not None and self.cost + self._in_flight * self._highest_price < limit:
                break
            await asyncio.sleep(0.02)
        if self.exhausted:
            message = f"Hosted calls have cost ${self.cost:.4f}, which reaches --max-cost."
            raise ApiError(402, message, "max_cost", Skip.ENGINE_ERROR)
        self._in_flight += 1
        try:
            yield
        except (ApiError, HungUp):
            raise
        except Exception as error:
            raise self._failure(target, error) from None
        finally:
            self._in_flight -= 1

    async def chat(self, target: str, chat: Json, decoding: Json) -> AsyncGenerator[Json]:
        request = {name: chat[name] for name in _CHAT_FIELDS if chat.get(name) not in (None, [])} | decoding
        # Providers refuse a message with a field that they do not know, and options about tools without tools.
        request["messages"] = [{k: v for k, v in each.items() if k != "reasoning"} for each in chat["messages"]]
        if "tools" not in request:
            request = {k: v for k, v in request.items() if k not in ("tool_choice", "parallel_tool_calls")}
        if chat.get("stream"):
            request["stream_options"] = {"include_usage": True}
        async with self.spending(target):
            reply = await self._litellm.acompletion(model=target, **request, **self._options)
            if chat.get("stream"):
                async with aclosing(reply):  # an abandoned stream would go on costing money
                    async for chunk in reply:
                        yield chunk.model_dump(mode="json", warnings=False)
            else:
                yield reply.model_dump(mode="json", warnings=False)

    def embeddings_route(self, model: object) -> str:
        if (target := self._routes.get(str(model)) or self._routes.get(EMBEDDINGS)) is None:
            raise ApiError(404, f"No provider serves embeddings. Name one with --route {EMBEDDINGS}=PROVIDER/MODEL.")
        return target

    async def embeddings(self, target: str, body: Json) -> Json:
        request = {name: body[name] for name in ("input", "dimensions", "encoding_format") if name in body}
        async with self.spending(target):
            reply = await self._litellm.aembedding(model=target, **request, **self._options)
        return reply.model_dump(mode="json", warnings=False)

    def _failure(self, target: str, error: Exception) -> ApiError:
        message, status = without_keys(f"{target} failed: {error}")[:2000], getattr(error, "status_code", None)
        if status in (401, 403, 404):
            self.refusal = (
                f"{message}\nCheck the model's name in --route or --teacher, and the provider's key in the environment."
            )
        if status == 429 and "insufficient_quota" in message:  # OpenAI's word for an account without credit
            self.refusal = f"{message}\nWaiting will not help: check the credit of the provider's account."
        if isinstance(error, self._litellm.ContextWindowExceededError) or (status == 400 and TOO_LONG.search(message)):
            return context_overflow(message)
        if status in BAD_REQUEST_STATUSES:
            return ApiError(400, message)
        failure = rate_limited(message) if status == 429 else outage(message)
        headers = getattr(error, "litellm_response_headers", None) or getattr(error, "headers", None)
        failure.keep_retry_after(headers or {})
        return failure
