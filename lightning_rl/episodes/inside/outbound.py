"""Where an agent's HTTP requests go: model calls to the gateway, and the rest to the user's provider with their key."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict
from urllib.parse import quote, urlsplit

from . import context

if TYPE_CHECKING:
    from .kit import Function, Kit

_MODEL_CALL = re.compile(r"/(chat/completions|responses|messages(?:/count_tokens)?)/?$")
_PROVIDERS_OWN = re.compile(r"/v1(/(?:embeddings|moderations|audio|images|files|vector_stores)\b.*)")
_CREDENTIALS = ("authorization", "x-api-key", "api-key")
_MAX_NAME = 256


class UsersEnvironment(TypedDict):
    """What `environment.json` holds."""

    own: dict[str, str | None]  # the user's values of the variables that the runner sets
    routed: list[str]  # what --route names


@functools.cache
def _environment() -> UsersEnvironment:
    with contextlib.suppress(KeyError, OSError):  # a sandbox may hide the folder
        path = os.path.join(os.environ[context.SCRATCH_VARIABLE], "environment.json")
        with open(path, encoding="utf-8") as file:
            return json.load(file)
    return {"own": {}, "routed": []}


def restore(variable: str) -> None:
    """Gives one of the SDKs' environment variables back the value that it has without the runner."""
    if context.runners_episode():
        os.environ.pop(variable, None)
        if value := _environment()["own"].get(variable):
            os.environ[variable] = value


def _model_call(method: str, path: str, headers: Any, body: bytes) -> str | None:
    """The gateway's route for it. A tool's own API may have a /responses or a /messages too."""
    match = _MODEL_CALL.search(path)
    if method != "POST" or not match:
        return None
    if match[1].startswith("messages"):
        return match[1] if "anthropic-version" in headers else None
    return match[1] if "x-stainless-lang" in headers or (b'"model"' in body) else None


def route(method: str, url: str, headers: Any, body: bytes) -> str:
    """Where a request must go. Changes `headers`, a mapping that takes lower-case names."""
    episode, block = context.runners_episode(), context.open_block()
    call = (episode or block) and _model_call(method, urlsplit(url).path, headers, body)
    if call:
        name = context.agent_name()[:_MAX_NAME]
        while len(quote(name)) > _MAX_NAME:
            name = name[:-1]
        for header, value in {"x-lightning-agent": quote(name), **(block.headers if block else {})}.items():
            if value:
                headers.setdefault(header, value)
    if not episode:
        return url
    if call:
        for header in _CREDENTIALS:
            headers.pop(header, None)
        headers["authorization"] = f"Bearer {episode['key']}"
        return f"{episode['url']}/v1/{call}"

    own = _environment()["own"]
    provider = "ANTHROPIC" if "anthropic-version" in headers else "OPENAI"
    key = own.get(f"{provider}_API_KEY")
    if url.startswith(episode["url"]):
        base = own.get("OPENAI_API_BASE") or own.get("OPENAI_BASE_URL") or (key and "https://api.openai.com/v1")
        rest = _PROVIDERS_OWN.fullmatch(url[len(episode["url"]) :])
        if not (rest and base and provider == "OPENAI") or _is_routed(rest[1], body):
            return url
        url = base.rstrip("/") + rest[1]
    for header in _CREDENTIALS:
        if key and episode["key"] in headers.get(header, ""):
            headers[header] = headers[header].replace(episode["key"], key)
    return url


def _is_routed(path: str, body: bytes) -> bool:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return path == "/embeddings" and bool({"embeddings", json.loads(body)["model"]} & {*_environment()["routed"]})
    return False


def _adapt_httpx(library: str, kit: Kit) -> None:
    def redirect(given: dict[str, Any]) -> None:
        request = given["request"]
        url = route(request.method, str(request.url), request.headers, getattr(request, "_content", b""))
        if url != str(request.url):
            request.url = sys.modules[library].URL(url)
            request.headers["host"] = request.url.netloc.decode()

    def past_proxies(original: Function) -> Function:
        def transport(self: Any, url: Any) -> Any:
            episode = context.runners_episode()
            return self._transport if episode and str(url).startswith(episode["url"]) else original(self, url)

        return transport

    for client in ("Client", "AsyncClient"):
        # This comes after the client's authentication and hooks, which may set the headers once more.
        kit.before(f"{library}:{client}._send_single_request", redirect)
        kit.replace(f"{library}:{client}._transport_for_url", past_proxies)


def _adapt_dotenv(kit: Kit) -> None:
    def keeping_ours(original: Function) -> Function:
        def load(self: Any) -> Any:
            if context.SCRATCH_VARIABLE not in os.environ:
                return original(self)
            own = _environment()["own"]
            ours = {name: os.environ[name] for name in own if name in os.environ}
            result = original(self)
            for name, value in self.dict().items():
                if name in own and value and (self.override or not own[name]):
                    own[name] = value
            os.environ.update(ours)
            return result

        return load

    if hasattr(sys.modules["dotenv"], "load_dotenv"):  # other packages have this name too
        kit.replace("dotenv.main:DotEnv.set_as_environment_variables", keeping_ours)


ADAPTERS: dict[str, Callable[[Kit], None]] = {
    "httpx": functools.partial(_adapt_httpx, "httpx"),
    "httpx2": functools.partial(_adapt_httpx, "httpx2"),
    "dotenv": _adapt_dotenv,
}
