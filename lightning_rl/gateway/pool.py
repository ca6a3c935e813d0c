"""Keeps this machine's gateways running, and reaches those on other machines that share the store."""

import asyncio
import itertools
import os
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import aiohttp
import msgspec

from lightning_rl.config import GatewaySettings
from lightning_rl.engines.fleet import Load
from lightning_rl.errors import InputError, RunError
from lightning_rl.records import Episode, Json
from lightning_rl.store import Store
from lightning_rl.store.state import SharedGateway
from lightning_rl.system.compact import CompactEpisode
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.keys import PASSWORD_VARIABLE, digest
from lightning_rl.system.logs import log, once
from lightning_rl.system.processes import Children, Service
from lightning_rl.system.web_server import url_of

T = TypeVar("T")

LOST_GATEWAY, LOST_CALL = "its gateway was lost", "the gateway could not take or store a call"
PROBE_SECONDS, PROBES = 5, 9
_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class CostReached(RunError):
    """Hosted calls have cost --max-cost."""


class GatewaySpec(msgspec.Struct, kw_only=True):
    """What a gateway's process is started with."""

    settings: GatewaySettings
    run_dir: Path
    key: str
    private: bool  # the user set the key
    runs_agents: bool
    engine_key: str | None
    pages: str  # MODULE:NAME of what gives the dashboard's routes
    retriever: str = "lightning_rl.learning.prompt.retrieval:Retrieval"  # of what knows each version's additions
    port: int = 0
    id: str | None = None  # of a gateway that joins from elsewhere


class Closed(msgspec.Struct):
    """A gateway's word that an episode has no more calls under way there."""

    recorded: bool  # whether all its calls were
    process: str = ""  # changes when the gateway is started again
    episode: CompactEpisode | None = None  # with its calls, for a caller that has no store


@dataclass
class GatewayProcess:
    """A gateway of this machine. One that is started again is another."""

    service: Service
    port: int
    url: str
    public_url: str

    @property
    def alive(self) -> bool:
        return not self.service.process.exit.done()


async def start_gateway(children: Children, name: str, spec: GatewaySpec) -> GatewayProcess:
    env = {PASSWORD_VARIABLE: os.environ.get(PASSWORD_VARIABLE, "")}
    service = await children.service(name, "lightning_rl.gateway.server", spec, env)
    host, port = await service.receive(tuple[str, int])
    public = spec.settings.public_host or (socket.gethostname() if host in _EVERYWHERE else host)
    return GatewayProcess(service, port, url_of(_EVERYWHERE.get(host, host), port), url_of(public, port))


class Gateways:
    """All the run's gateways, as the trainer sees them."""

    def __init__(self, spec: GatewaySpec, store: Store, children: Children, session: aiohttp.ClientSession) -> None:
        self._spec, self._store, self._children, self._session = spec, store, children, session
        self._key, self._turns = secrets.token_hex(24), itertools.count()
        self.own: list[GatewayProcess] = []

    async def start(self) -> None:
        settings = self._spec.settings
        shared = settings.model_dump(mode="json", exclude={"host", "port", "public_host", "store"})
        self._store.state.gateway = SharedGateway(shared, self._spec.runs_agents, self._spec.private)
        self._store.state.control_key = digest(self._key)
        ports = [settings.port and settings.port + place for place in range(settings.gateways)]
        self.own = await gather_all(self._start(place, port or 0) for place, port in enumerate(ports))

    async def _start(self, place: int, port: int) -> GatewayProcess:
        name = "gateway" if self._spec.settings.gateways == 1 else f"gateway {place}"
        return await start_gateway(self._children, name, msgspec.structs.replace(self._spec, port=port))

    async def watch(self) -> None:
        await gather_all(map(self._watch, range(len(self.own))))

    async def _watch(self, place: int) -> NoReturn:
        """One that dies is started again on its port, for as long as another lives."""
        while True:
            await self._until_dead(dead := self.own[place])
            if not any(each.alive for each in self.own):
                raise dead.service.failure()
            log.warning(f"The {dead.service.name} died, and is being started again. See {dead.service.log}.")
            try:
                self.own[place] = await self._start(place, dead.port)
            except (InputError, RunError) as error:
                log.warning(str(error))
                await asyncio.sleep(10)

    async def _until_dead(self, gateway: GatewayProcess) -> None:
        """Silence is counted in questions and not by the clock, which also runs while the machine sleeps."""
        unanswered = 0
        while not (await asyncio.wait([gateway.service.process.exit], timeout=PROBE_SECONDS))[0]:
            unanswered = 0 if await self._ask(gateway.url, "GET", "load", Load, PROBE_SECONDS) else unanswered + 1
            if unanswered == PROBES:
                await gateway.service.stop_as_hung(
                    f"gave no answer for {2 * PROBE_SECONDS * PROBES} s, and was stopped"
                )

    async def _ask(self, url: str, method: str, path: str, kind: type[T], seconds: float) -> T | None:
        headers, timeout = {"x-api-key": self._key}, aiohttp.ClientTimeout(seconds, sock_connect=5)
        try:
            async with self._session.request(method, f"{url}/control/{path}", headers=headers, timeout=timeout) as got:
                got.raise_for_status()
                return msgspec.json.decode(await got.read(), type=kind)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            log.debug(f"{url} gave no answer to {method} /control/{path}: {type(error).__name__}")
            return None

    async def ask(self, gateway: GatewayProcess, method: str, path: str, kind: type[T]) -> T | None:
        """None if it has died while another lives."""
        reply = await self._ask(gateway.url, method, path, kind, 300) if gateway.alive else None
        if reply is not None and gateway.alive:
            return reply
        await asyncio.wait([gateway.service.process.exit], timeout=2)
        if gateway.alive:
            raise RunError(f"The {gateway.service.name} does not answer. See {gateway.service.log}.")
        if not any(each.alive for each in self.own):
            raise gateway.service.failure()
        return None

    async def _ask_joined(self, url: str, method: str, path: str, kind: type[T]) -> T | None:
        """Another machine's loopback address may be one of our own gateways, so a load must bear the right id."""
        reply, state = await self._ask(url, method, path, kind, 30), self._store.state
        if reply is not None and not (isinstance(reply, Load) and reply.id != state.joined_gateways.get(url)):
            return reply
        advice = "If it still runs, give it a --host or public_host that this machine can reach."
        log.warning(f"The gateway that joined as {url} does not answer there. {advice}", extra=once(url))
        with self._store.transaction():  # one that lives names itself again
            state.joined_gateways = {each: id for each, id in state.joined_gateways.items() if each != url}
        return None

    async def _ask_all(self, method: str, path: str, kind: type[T]) -> list[T]:
        asking = [self.ask(each, method, path, kind) for each in self.own]
        asking += [self._ask_joined(url, method, path, kind) for url in self._store.state.joined_gateways]
        return [reply for reply in await gather_all(asking) if reply is not None]

    async def load(self) -> Load:
        loads = await self._ask_all("GET", "load", Load)
        return Load(
            calls=sum(load.calls for load in loads),
            versions=[version for load in loads for version in load.versions],
            cost=sum(load.cost for load in loads),
            exhausted=any(load.exhausted for load in loads),
            refusal=next((load.refusal for load in loads if load.refusal), None),
            silent=[url for load in loads for url in load.silent],
        )

    async def write(self, messages: list[Json]) -> str:
        """The reply of the model that writes instructions."""
        return await self._call_model("write", {"messages": messages})

    async def embed(self, model: str, texts: list[str]) -> list[list[float]]:
        return await self._call_model("embed", {"model": model, "texts": texts})

    async def _call_model(self, path: str, body: Json) -> Any:
        """Through a gateway, which has the providers and keeps to --max-cost. An outage is tried again."""
        headers, timeout = {"x-api-key": self._key}, aiohttp.ClientTimeout(None, sock_connect=5)
        asked = ""  # the seconds that the provider wants us to wait
        for pause in (0, 1, 4):
            await asyncio.sleep(max(pause, min(int(asked), 60) if asked.isdecimal() else 0))
            url = f"{self.choose().url}/control/{path}"
            try:
                async with self._session.post(url, json=body, headers=headers, timeout=timeout) as got:
                    status, reply, asked = got.status, await got.json(), got.headers.get("retry-after", "")
            except aiohttp.ClientError as error:
                status, reply = 503, {"error": {"message": f"The gateway failed: {error}"}}
            if status not in (429, 503):
                break
        if status != 200:
            raise (CostReached if status == 402 else RunError)(reply["error"]["message"])
        return reply

    async def abandon(self, episode_id: str) -> None:
        await self._ask_all("POST", f"episodes/{episode_id}/close", Closed)

    def choose(self) -> "_Link":
        living = [each for each in self.own if each.alive] or self.own
        gateway = living[next(self._turns) % len(living)]
        return _Link(gateway.url, gateway, self, self._store)


@dataclass
class _Link:
    """The gateway that an agent of this machine calls."""

    url: str
    gateway: GatewayProcess
    gateways: Gateways
    store: Store

    async def waited(self, episode_id: str) -> float:
        return await self.gateways.ask(self.gateway, "POST", f"episodes/{episode_id}/waited", float) or 0.0

    async def close(self, episode: Episode) -> tuple[Episode, str | None]:
        """If the last gateway has died this raises, so what the agent did without it is never scored."""
        closed = await self.gateways.ask(self.gateway, "POST", f"episodes/{episode.id}/close", Closed)
        outage = LOST_GATEWAY if closed is None else None if closed.recorded else LOST_CALL
        return self.store.reread(episode, {}), outage
