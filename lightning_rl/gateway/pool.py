"""Keeps this machine's gateways running, and reaches those on other machines that share the store."""

import asyncio
import itertools
import os
import secrets
import socket
from dataclasses import dataclass
from typing import NoReturn

import aiohttp

from lightning_rl.config import GatewaySettings
from lightning_rl.episodes.play import LOST_CALL, LOST_GATEWAY
from lightning_rl.errors import InputError, RunError
from lightning_rl.records import Episode, Json
from lightning_rl.store import Store
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.keys import PASSWORD_VARIABLE, digest
from lightning_rl.system.logs import log, once
from lightning_rl.system.processes import Children, Service
from lightning_rl.system.wire import url_of

_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass
class Gateway:
    """One process. A gateway that is started again is another."""

    service: Service
    port: int
    url: str
    public_url: str

    @property
    def alive(self) -> bool:
        return not self.service.process.exit.done()


async def start_gateway(children: Children, name: str, settings: GatewaySettings, spec: Json, port: int) -> Gateway:
    spec = spec | {"settings": settings.model_dump(mode="json"), "port": port}
    env = {PASSWORD_VARIABLE: os.environ.get(PASSWORD_VARIABLE, "")}
    service = await children.service(name, "lightning_rl.gateway.server", spec, env)
    host, port = await service.receive(tuple[str, int])
    public = settings.public_host or (socket.gethostname() if host in _EVERYWHERE else host)
    return Gateway(service, port, url_of(_EVERYWHERE.get(host, host), port), url_of(public, port))


class Gateways:
    def __init__(
        self, settings: GatewaySettings, store: Store, children: Children, session: aiohttp.ClientSession
    ) -> None:
        self._settings, self._store, self._children = settings, store, children
        self._session = session
        self._key, self._turns = secrets.token_hex(24), itertools.count()
        self.own: list[Gateway] = []
        self._spec: Json = {}

    async def start(self, spec: Json) -> None:
        settings, self._spec = self._settings, spec
        # What a gateway that joins from elsewhere runs with.
        shared = settings.model_dump(mode="json", exclude={"host", "port", "public_host", "store"})
        self._store.state.gateway = {"settings": shared, "runs_agents": spec["runs_agents"], "private": spec["private"]}
        self._store.state.control_key = digest(self._key)
        ports = [settings.port and settings.port + place for place in range(settings.gateways)]
        self.own = await gather_all(self._start(place, port or 0) for place, port in enumerate(ports))

    async def _start(self, place: int, port: int) -> Gateway:
        name = "gateway" if self._settings.gateways == 1 else f"gateway {place}"
        return await start_gateway(self._children, name, self._settings, self._spec, port)

    async def watch(self) -> None:
        await gather_all(map(self._watch, range(len(self.own))))

    async def _watch(self, place: int) -> NoReturn:
        """One that dies is started again on its port, for as long as another lives."""
        while True:
            await asyncio.wait([(dead := self.own[place]).service.process.exit])
            if not any(each.alive for each in self.own):
                raise dead.service.failure()
            log.warning(f"The {dead.service.name} died, and is being started again. See {dead.service.log}.")
            try:
                self.own[place] = await self._start(place, dead.port)
            except (InputError, RunError) as error:
                log.warning(str(error))
                await asyncio.sleep(10)

    async def _ask(self, url: str, method: str, path: str, seconds: float) -> Json | None:
        try:
            options = {"headers": {"x-api-key": self._key}, "timeout": aiohttp.ClientTimeout(seconds, sock_connect=5)}
            async with self._session.request(method, f"{url}/control/{path}", **options) as reply:  # type: ignore[arg-type]
                reply.raise_for_status()
                return await reply.json()
        except (aiohttp.ClientError, TimeoutError):
            return None

    async def ask(self, gateway: Gateway, method: str, path: str) -> Json | None:
        """None if it has died while another lives."""
        if gateway.alive and (reply := await self._ask(gateway.url, method, path, 300)) and gateway.alive:
            return reply
        await asyncio.wait([gateway.service.process.exit], timeout=2)
        if gateway.alive:
            raise RunError(f"The {gateway.service.name} does not answer. See {gateway.service.log}.")
        if not any(each.alive for each in self.own):
            raise gateway.service.failure()
        return None

    async def _ask_joined(self, url: str, method: str, path: str) -> Json | None:
        """Another machine's loopback address may be one of our own gateways, so a reply must bear the right id."""
        reply, wanted = await self._ask(url, method, path, 30), self._store.state.joined_gateways.get(url)
        if reply is not None and reply.get("id", wanted) == wanted:
            return reply
        advice = "If it still runs, give it a --host or public_host that this machine can reach."
        log.warning(f"The gateway that joined as {url} does not answer there. {advice}", extra=once(url))
        with self._store.transaction():  # one that lives names itself again
            self._store.state.joined_gateways = {
                each: id for each, id in self._store.state.joined_gateways.items() if each != url
            }
        return None

    async def _ask_all(self, method: str, path: str) -> list[Json]:
        asking = [self.ask(each, method, path) for each in self.own]
        asking += [self._ask_joined(url, method, path) for url in self._store.state.joined_gateways]
        return [reply for reply in await gather_all(asking) if reply]

    async def load(self) -> Json:
        """What all of them have at the engines, and what they have met at providers."""
        loads = await self._ask_all("GET", "load")
        return {
            **{name: sum(load[name] for load in loads) for name in ("calls", "cost", "exhausted")},
            "versions": [version for load in loads for version in load["versions"]],
            "refusal": next((load["refusal"] for load in loads if load["refusal"]), None),
        }

    async def abandon(self, episode_id: str) -> None:
        await self._ask_all("POST", f"episodes/{episode_id}/close")

    def choose(self) -> "_Link":
        living = [each for each in self.own if each.alive] or self.own
        gateway = living[next(self._turns) % len(living)]
        return _Link(gateway.url, gateway, self, self._store)


@dataclass
class _Link:
    url: str
    gateway: Gateway
    gateways: Gateways
    store: Store

    async def waited(self, episode_id: str) -> float:
        return (await self.gateways.ask(self.gateway, "GET", f"episodes/{episode_id}/waited") or {}).get("seconds", 0)

    async def close(self, episode: Episode) -> tuple[Episode, str | None]:
        """If the last gateway has died this raises, so what the agent did without it is never scored."""
        reply = await self.gateways.ask(self.gateway, "POST", f"episodes/{episode.id}/close")
        outage = LOST_GATEWAY if reply is None else None if reply["recorded"] else LOST_CALL
        return self.store.reread(episode, {}), outage
