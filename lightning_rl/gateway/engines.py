"""Sends a call to one of the engine's replicas, and to another if that one fails."""

import asyncio
import hashlib
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncGenerator
from contextlib import aclosing

import aiohttp
import orjson

from lightning_rl.engines.adaptation import HARMONY_EFFORTS, nearest_efforts
from lightning_rl.gateway.errors import BAD_REQUEST_STATUSES, TOO_LONG, ApiError, context_overflow, outage
from lightning_rl.records import Episode, Json, Serving, Skip
from lightning_rl.system.web_server import MAX_BODY_BYTES
from lightning_rl.system.wire import joined
from lightning_rl.text import as_text, parse_json

REMEMBERED_EPISODES = 20_000


class Engines:
    """The gateway's connections to the replicas, with how many calls each has and which episodes it has served."""

    def __init__(self, key: str | None, silence_seconds: float) -> None:
        self._key = key
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # uvicorn closes idle connections after 5 s
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=silence_seconds),
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self._load: Counter[str] = Counter()
        self._homes: OrderedDict[str, str] = OrderedDict()  # each episode's last replica, the oldest first
        self._last_heard: dict[str, float] = {}
        self.silent: set[str] = set()

    @property
    def in_flight(self) -> int:
        return self._load.total()

    def _order(self, episode: Episode, replicas: list[str]) -> list[str]:
        """For the prefix cache: the episode's own replica first, else its group's unless that one is much busier."""
        if len(replicas) < 2:
            return replicas
        crowded = 1.25 * self.in_flight / len(replicas) + 8
        home = self._homes.get(episode.id)

        def rank(url: str) -> tuple[bool, bool, bytes]:
            return url != home, self._load[url] > crowded, hashlib.sha256(f"{url} {episode.group_id}".encode()).digest()

        return sorted(replicas, key=rank)

    async def send(self, path: str, body: Json, episode: Episode, serving: Serving) -> AsyncGenerator[Json]:
        """The reply, or its chunks. vLLM renders gpt-oss without a template, so no prelude can mend its effort."""
        try:
            async with aclosing(self._send(path, body, episode, serving)) as parts:
                async for part in parts:
                    yield part
            return
        except ApiError as error:
            nearest = nearest_efforts(HARMONY_EFFORTS).get(str(body.get("reasoning_effort")))
            if not (nearest and error.status == 400 and "Harmony" in error.message):
                raise
        async with aclosing(self._send(path, body | {"reasoning_effort": nearest}, episode, serving)) as parts:
            async for part in parts:
                yield part

    async def _send(self, path: str, body: Json, episode: Episode, serving: Serving) -> AsyncGenerator[Json]:
        """Once the first part has come there is no going back to another replica."""
        failure = outage("No engine is ready. Try again shortly.")
        payload = orjson.dumps(body)
        for url in self._order(episode, serving.replicas) or serving.standby:
            begun, sent = False, time.monotonic()
            self._remember(episode.id, url)
            self._load[url] += 1
            try:
                async with aclosing(self._exchange(url, path, payload)) as parts:
                    async for part in parts:
                        begun, self._last_heard[url] = True, (sent := time.monotonic())
                        self.silent.discard(url)
                        yield part
                return
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError, ValueError) as error:
                failure = outage(f"The engine at {url} failed: {type(error).__name__}: {error}")
                if isinstance(error, aiohttp.SocketTimeoutError) and self._last_heard.get(url, 0) <= sent:
                    self.silent.add(url)
            except ApiError as error:
                failure = error
            finally:
                self._load[url] -= 1
            if begun or failure.skip != Skip.ENGINE_ERROR:
                break
        raise failure

    def _remember(self, episode_id: str, url: str) -> None:
        self._homes[episode_id] = url
        self._homes.move_to_end(episode_id)
        if len(self._homes) > REMEMBERED_EPISODES:
            self._homes.popitem(last=False)

    async def _exchange(self, url: str, path: str, payload: bytes) -> AsyncGenerator[Json]:
        try:
            response = await self._session.post(url + path, data=payload, allow_redirects=False)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
            # Most often the server had closed an idle connection. Let the pool notice the others, then try once more.
            await asyncio.sleep(0.02)
            response = await self._session.post(url + path, data=payload, allow_redirects=False)
        async with response:
            if response.status != 200:
                raise self._refusal(url, response.status, await response.text(errors="replace"))
            if response.content_type != "text/event-stream":
                yield _object(parse_json(await response.read()))
                return
            pending = b""
            async for block in response.content.iter_any():
                *lines, pending = (pending + block).split(b"\n")
                if len(pending) > MAX_BODY_BYTES:
                    raise ValueError("a line of its stream never ends")
                events = [line[5:] for line in lines if line.startswith(b"data:") and line[5:].strip() != b"[DONE]"]
                for chunk in map(_object, joined(parse_json(b"[%b]" % b",".join(events)))):
                    if chunk.get("error"):
                        raise self._refusal(url, 500, as_text(chunk))
                    yield chunk

    def _refusal(self, url: str, status: int, text: str) -> ApiError:
        try:
            message = str(parse_json(text)["error"]["message"])[:2000]
        except (ValueError, KeyError, TypeError):
            message = text[:2000]
        if self._key:
            message = message.replace(self._key, "[key]")
        if status not in BAD_REQUEST_STATUSES:
            return outage(f"The engine at {url} answered {status}: {message}")
        return context_overflow(message) if TOO_LONG.search(text) else ApiError(400, message)


def _object(value: object) -> Json:
    if not isinstance(value, dict):
        raise ValueError("its reply is not a JSON object")
    return value
