"""Who may do what: the run's key can do anything, and an episode's key can call models and send spans."""

import hmac
import re
from base64 import b64decode
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

from lightning_rl.gateway.errors import ApiError
from lightning_rl.records import Episode, Phase, Status
from lightning_rl.store import Store
from lightning_rl.system.keys import digest, episode_of, is_loopback
from lightning_rl.text import well_formed


def offered_keys(request: web.Request) -> list[str]:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    keys = [bearer.strip() if scheme.lower() == "bearer" else None, *map(request.headers.get, ("x-api-key", "api-key"))]
    if scheme.lower() == "basic":  # a browser's, under any user name
        with suppress(ValueError):
            keys.append(b64decode(bearer).decode().partition(":")[2])
    if "Cookie" in request.headers:
        keys.append(request.cookies.get(_cookie(request)))
    return [key for key in keys if key]


def _among(keys: list[str], wanted_digest: str) -> bool:
    return any(hmac.compare_digest(digest(key), wanted_digest) for key in keys)


def _cookie(request: web.Request) -> str:
    """Browsers share a host's cookies among its ports."""
    return f"lightning-rl-{digest(request.host)[:8]}"


def let_in(request: web.Request) -> web.Response:
    """Moves the key of a link into a cookie, and so out of the address bar. The next request checks it."""
    response = web.Response(status=303, headers={"Location": "/", "Referrer-Policy": "no-referrer"})
    if re.fullmatch("[0-9a-f]{1,128}", key := request.query["key"]):
        response.set_cookie(_cookie(request), key, httponly=True, samesite="Strict")
    return response


class Access:
    def __init__(self, store: Store, run_key: str, private: bool, runs_agents: bool) -> None:
        """`private` means that the user set a key. Otherwise we are on loopback, and `run_key` is the trainer's."""
        self._store, self._run_key, self.private = store, digest(run_key), private
        self.open = not (private or runs_agents)  # to callers without any key

    def caller(self, request: web.Request, for_agents: bool) -> Episode | None:
        """The episode that the caller is confined to, or None for the run's owner. Raises ApiError."""
        self._refuse_browsers(request)
        keys = offered_keys(request)
        if _among(keys, self._run_key):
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
