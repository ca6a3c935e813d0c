"""Who may do what: the run's key can do anything, and an episode's key can call models and send spans."""

import asyncio
import hmac
import re
from base64 import b64decode
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from lightning_rl.errors import InputError, StoreError
from lightning_rl.gateway import sign_in
from lightning_rl.gateway.attribution import MAX_NAME
from lightning_rl.gateway.bodies import Bodies, busy
from lightning_rl.gateway.errors import ApiError, store_failure
from lightning_rl.gateway.protocols import Protocol
from lightning_rl.records import Episode, Phase, Status
from lightning_rl.store import Store
from lightning_rl.system.keys import digest, episode_of, is_loopback
from lightning_rl.system.logs import log
from lightning_rl.system.web_server import json_response
from lightning_rl.text import well_formed

MAX_REQUESTS = 10_000
MAX_FORM_BYTES = 2**14

AgentRoute = Callable[[web.Request, Episode | None], Awaitable[web.StreamResponse]]
"""It is also given the episode that its caller's key is confined to, if any."""


def offered_keys(request: web.Request) -> list[str]:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    keys = [bearer.strip() if scheme.lower() == "bearer" else None, *map(request.headers.get, ("x-api-key", "api-key"))]
    if scheme.lower() == "basic":  # a browser's, under any user name
        with suppress(ValueError):
            keys.append(b64decode(bearer).decode().partition(":")[2])
    return [key for key in keys if key]


def _among(keys: list[str], wanted_digest: str) -> bool:
    return any(hmac.compare_digest(digest(key), wanted_digest) for key in keys)


def _cookie(request: web.Request) -> str:
    """Browsers share a host's cookies among its ports."""
    return f"lightning-rl-{digest(request.host)[:8]}"


class Access:
    """Tells who a request comes from, by its key."""

    def __init__(self, store: Store, run_key: str, private: bool, runs_agents: bool) -> None:
        """`private` means that the user set a key. Otherwise we are on loopback, and `run_key` is the trainer's."""
        self._store, self._run_key, self.private = store, digest(run_key), private
        self.open = not (private or runs_agents)  # to callers without any key
        self._pass = digest(f"pages {run_key}")  # a browser's cookie, which opens the dashboard and nothing else

    def let_in(self, request: web.Request, key: str, next_path: str) -> web.Response:
        """Trades the key for a cookie, and sends the browser on to a page of ours."""
        self._refuse_browsers(request)
        next_path = next_path if re.fullmatch(r"/(\w[!-~]*|\?[!-~]*)?", next_path, re.ASCII) else "/"
        if not _among([key.strip()], self._run_key):
            return sign_in.page(next_path, self.private, was_wrong=True)
        response = web.Response(status=303, headers={"Location": next_path, "Referrer-Policy": "no-referrer"})
        response.set_cookie(_cookie(request), self._pass, httponly=True, samesite="Strict")
        return response

    def caller(self, request: web.Request, for_agents: bool) -> Episode | None:
        """The episode that the caller is confined to, or None for the run's owner. Raises ApiError."""
        self._refuse_browsers(request)
        keys = offered_keys(request)
        if _among(keys, self._run_key):
            return None
        if request.get("is_page") and _among([request.cookies.get(_cookie(request), "")], digest(self._pass)):
            return None
        if request.path.startswith("/control/") and _among(keys, self._store.state.control_key):
            return None  # the trainer, which need not know the key of another machine's gateway
        key = next((key for key in keys if episode_of(key)), None)
        if self.open and not (key or request.path.startswith(("/control/", "/v1/leases"))):
            return None

        named = request.match_info.get("episode")
        episode = self._store.episode(well_formed((episode_of(key) if key else named) or ""))
        if episode is None or episode.status != Status.RUNNING or episode.phase == Phase.LIVE:
            raise ApiError(401, "The API key is missing or wrong, or its episode has ended.", "invalid_api_key")
        # On loopback the episode's unguessable URL is enough, for agents that send a key of their own.
        if (key or self.private) and not _among([key or ""], episode.key_hash or ""):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
        if not for_agents or named not in (None, episode.id):
            raise ApiError(403, "An episode's key can only call models and send spans, for its own episode.")
        return episode

    def _refuse_browsers(self, request: web.Request) -> None:
        """A page can make the browser post to loopback, and by rebinding its own name it can read the answers too."""
        try:
            origin, host = urlsplit(request.headers.get("Origin", "")), urlsplit(f"//{request.host}").hostname or ""
        except ValueError:
            raise ApiError(400, "The Host or Origin header is malformed.") from None
        if "Origin" in request.headers and origin.netloc != request.host:
            raise ApiError(403, "Requests from other sites' pages are refused.")
        if not (self.private or is_loopback(host) or host == "host.docker.internal"):
            raise ApiError(403, "To be reached under another name, the gateway needs LIGHTNING_RL_API_KEY to be set.")


class Guard:
    """Stands before each route: checks the caller, and turns a failure into a reply in the route's own shape."""

    def __init__(self, access: Access, bodies: Bodies, note_lost_call: Callable[[str], None] | None = None) -> None:
        self._access, self._bodies, self._note_lost_call = access, bodies, note_lost_call
        self._requests = 0

    def wrap(self, route: AgentRoute, shape: type[Protocol] = Protocol, for_agents: bool = True) -> Handler:
        async def handler(request: web.Request) -> web.StreamResponse:
            self._requests += 1
            try:
                if self._requests > MAX_REQUESTS and for_agents:
                    raise busy()
                return await route(request, self._access.caller(request, for_agents))
            except (ApiError, InputError, StoreError) as failure:
                return self._refuse(request, failure, shape)
            except ConnectionError:  # the client has gone, and aiohttp has yet to notice
                raise asyncio.CancelledError from None
            finally:
                self._requests -= 1
                self._bodies.release(request)

        return handler

    def _refuse(self, request: web.Request, failure: Exception, shape: type[Protocol]) -> web.Response:
        """An agent that a failing store or a full gateway turns away must not be blamed for what it does next."""
        error = failure if isinstance(failure, ApiError) else ApiError(400, str(failure))
        if isinstance(failure, StoreError):
            error = store_failure(failure)
        is_our_fault = isinstance(failure, StoreError) or error.code == "overloaded"
        if is_our_fault and shape is not Protocol and self._note_lost_call:
            for name in filter(None, [request.match_info.get("episode"), *map(episode_of, offered_keys(request))]):
                self._note_lost_call(name[:MAX_NAME])
        log.debug("Refused %s %a: %s %s", request.method, request.path, error.status, error.code or "")
        retry = {"retry-after": "1"} if error.status == 503 else {}
        return json_response(shape.error(error), error.status, request.get("reply_headers", {}) | retry)

    def for_owner(self, route: Handler) -> Handler:
        return self.wrap(lambda request, _: route(request), for_agents=False)

    def add_pages(self, app: web.Application, pages: Iterable[tuple[str, str, Handler]]) -> None:
        """The dashboard's routes, by method and path, and the one that signs a browser in."""
        app.add_routes(web.route(method, path, self._for_browsers(page)) for method, path, page in pages)
        app.router.add_post(sign_in.PATH, self._sign_in)

    async def _sign_in(self, request: web.Request) -> web.StreamResponse:
        is_small = 0 < (request.content_length or 0) <= MAX_FORM_BYTES and "Content-Encoding" not in request.headers
        form = dict(parse_qsl((await request.read()).decode(errors="replace"))) if is_small else {}
        return self._let_in(request, form.get("key", ""), form.get("next", "/"))

    def _let_in(self, request: web.Request, key: str, next_path: str) -> web.Response:
        try:
            return self._access.let_in(request, key, next_path)
        except ApiError as refusal:
            return self._refuse(request, refusal, Protocol)

    def _for_browsers(self, page: Handler) -> Handler:
        guarded, is_users_key = self.for_owner(page), self._access.private

        async def handler(request: web.Request) -> web.StreamResponse:
            request["is_page"] = True
            if (response := await guarded(request)).status != 401:
                return response
            address, has_tried = str(request.rel_url.without_query_params("key")), bool(offered_keys(request))
            if "key" in request.query and not is_users_key:  # the printed link. The user's own key is never in one
                return self._let_in(request, request.query["key"], address)
            if "text/html" in request.headers.get("Accept", ""):
                response = sign_in.page(address, is_users_key, has_tried)
            if is_users_key and not (has_tried or _cookie(request) in request.cookies):
                response.headers["WWW-Authenticate"] = 'Basic realm="lightning-rl: the password is the key"'
            return response

        return handler

    @web.middleware
    async def unknown_routes(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (missing := request.match_info.http_exception) is None:
            return await handler(request)

        async def refuse(request: web.Request, _: Episode | None) -> web.StreamResponse:
            route = f"{request.method} {request.raw_path!a}"
            raise ApiError(missing.status, f"There is no route {route}. A base URL ends in /v1.")

        return await self.wrap(refuse)(request)
