"""Keeps every replica of the engine healthy and on the current version, and tells the gateway which to use."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import aiohttp
import msgspec

from lightning_rl.config import EngineSettings
from lightning_rl.engines import launch
from lightning_rl.engines.client import EngineClient, EngineDown
from lightning_rl.engines.hosts import EngineJob, Host, ThisMachine
from lightning_rl.engines.nodes.client import Node, NodeLost
from lightning_rl.engines.template import TEACHERS_TEMPLATE_FILE, TEMPLATE_FILE
from lightning_rl.errors import InputError, RunError, StoreError
from lightning_rl.records import Json, PolicyVersion, Serving
from lightning_rl.store import Store
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.keys import digest
from lightning_rl.system.logs import log
from lightning_rl.system.processes import Children, Supervised
from lightning_rl.system.tensor_files import VersionFiles

HEALTH_SECONDS = 1.0
CHECKS_PER_LOOK_FOR_A_HANG = 3
RESTARTS = 3
"""Of an engine that we started, within ten minutes."""


class Load(msgspec.Struct):
    """What gateways have at the engines, and what they have met at hosted providers."""

    calls: int
    versions: list[int | None]  # of those calls
    cost: float
    exhausted: bool  # the cost has reached --max-cost
    refusal: str | None  # why a provider turns every call away
    id: str | None = None  # of the gateway that says so, if it joined from elsewhere
    silent: list[str] = []  # engines that have let a call time out, and have answered no other since it was sent


@dataclass
class Replica:
    """One server, and why it cannot be used just now, if so."""

    client: EngineClient
    host: Host
    gpus: list[str]
    child: Supervised | None = None
    is_cut_off: bool = False  # its node is lost
    refuses: bool = False  # it is up, and will not take the current version
    problem: str | None = "it has not started"
    down_since: float | None = None
    took_weights: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


def base_model(url: str, models: list[Json], wanted: str | None) -> Json:
    """The server's entry for the model that the run is about."""
    bases = [model for model in models if not model.get("parent")] or models
    named = [model for model in models if model["id"] == wanted]
    named += [model for model in bases if wanted and model.get("root") == wanted]
    if not named and wanted and len({model.get("root") or model["id"] for model in bases}) > 1:
        served = ", ".join(model["id"] for model in models)
        raise InputError(f"The engine at {url} does not serve {wanted}. It has: {served}.")
    return (named or bases)[0]


async def _unless_down(request: Awaitable[None]) -> None:
    """A replica that has died is started again by its watcher."""
    with contextlib.suppress(EngineDown):
        await request


class Fleet:
    """The run's engines. It alone loads and unloads versions, and it says in the store which may be used."""

    def __init__(
        self,
        settings: EngineSettings,
        run_dir: Path,
        store: Store,
        children: Children,
        session: aiohttp.ClientSession,
        placement: launch.Placement,
        key: str | None,
        gateway_load: Callable[[], Awaitable[Load]],
        serves: Literal["policy", "teacher"] = "policy",
        nodes: Sequence[Node] = (),
    ) -> None:
        self._is_teacher, self._name = serves == "teacher", "teacher" if serves == "teacher" else "engine"
        self._settings, self._run_dir, self._store = settings, run_dir, store
        self._placement, self._key, self._gateway_load = placement, key, gateway_load
        urls = settings.engine if placement.kind == "attached" else []
        here = ThisMachine(children, session, settings.adapter_dir if urls else None)
        self.replicas = [Replica(EngineClient(session, url, key), here, []) for url in urls]
        places: list[tuple[Host, list[str]]] = [(here, gpus) for gpus in placement.replicas]
        places += [(node, gpus) for node, share in zip(nodes, placement.nodes, strict=True) for gpus in share.replicas]
        self.replicas += [Replica(EngineClient(session, "", key), host, gpus) for host, gpus in places]
        # Servers cache by name, so a copy of a run directory must not share its original's names.
        own_name = digest(f"{store.state.run_id} {run_dir}")[:10]
        self.prefix = f"{'teacher' if self._is_teacher else 'lightning'}-{own_name}"
        self.files = VersionFiles(run_dir, self.prefix)
        self.base = ""
        self._listing: Json = {}
        self._wanted: dict[int, PolicyVersion] = {}
        self._hidden: set[int] = set()  # being loaded, or waiting to be unloaded
        self._served = PolicyVersion(0)
        self._candidate: int | None = None
        self._holding = False
        self._announced: Serving | None = None

    async def start(self, version: PolicyVersion) -> None:
        self._wanted, self._served = {version.number: version}, version
        await gather_all(self._launch(replica) for replica in self.replicas if not replica.client.url)
        await gather_all(map(self._align, self.replicas))
        if self.replicas and not self.ready:
            raise RunError(f"{self.replicas[0].problem} Check that it is running, and the URL after --{self._name}.")
        for replica in self.replicas:
            if replica.problem:
                log.warning(f"{replica.problem} It will be used once it is up.")

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.problem is None]

    @property
    def loaded(self) -> set[int]:
        return set(self._wanted)

    @property
    def description(self) -> str:
        is_changed = self._served.adapters or self._served.weights or self._served.prompt
        state = f"version {self._served.number}" if is_changed else "untrained"
        return f"{self.base or 'hosted routes'} ({state})" if self.base or is_changed else "hosted routes"

    def announce(self) -> None:
        full = self._settings.learner.weights == "full"
        loaded = {} if full else {n: self._names(each) for n, each in self._wanted.items() if n not in self._hidden}
        weights_change = self._served.weights or any(each.took_weights for each in self.replicas)
        standby = [each.client.url for each in self.replicas if each.problem and self.base and not weights_change]
        urls = [each.client.url for each in self.ready]
        serving = Serving(self.base, self._served.number, self._candidate, loaded, urls, standby, self._holding)
        serving.max_context = self._listing.get("max_model_len")
        # Batching keeps vLLM from repeating anyway, and on a CPU it dies when a seeded prompt is prefilled in chunks.
        serving.seeded = self._listing.get("owned_by") != "vllm"
        if serving != self._announced:
            if self._is_teacher:
                self._store.state.teacher = serving
            else:
                self._store.state.serving = serving
            self._announced = serving
            log.debug(f"Gateways may now use version {serving.version}, on {len(serving.replicas)} engines")

    async def wait_until_ready(self) -> None:
        """An engine that we started is waited for as long as it takes: if it cannot start, the run ends anyway."""
        deadline = time.monotonic() + self._settings.engine_wait
        while self.replicas and not self.ready:
            is_beyond_us = self._settings.attached or all(each.is_cut_off or each.refuses for each in self.replicas)
            if is_beyond_us and time.monotonic() > deadline:
                raise RunError(f"{self.replicas[0].problem} When it is back, the same command resumes the run.")
            await asyncio.sleep(0.1)

    async def publish(self, version: PolicyVersion, candidate: int | None = None) -> None:
        """Returns once new episodes get this version, or for a share of them the candidate, which must be loaded."""
        self._candidate = candidate
        if version == self._served:
            return self.announce()
        if version.weights:
            await self._hold_calls()
            self._wanted = {}
        try:
            await self.load(version)
            self._served = version
            if version.weights:
                await self._forget([version])
        except RunError as error:
            if version.weights:  # some may have taken them, so none answers until it has the old ones again
                self._wanted = {self._served.number: self._served}
                for replica in self.replicas:
                    replica.problem = str(error)
            raise
        finally:
            self._holding = False
            self.announce()

    async def _hold_calls(self) -> None:
        """Returns once the gateways let new calls wait, and have none left at an engine."""
        self._holding = True
        self.announce()
        while (await self._gateway_load()).calls:
            await asyncio.sleep(0.05)

    @contextlib.asynccontextmanager
    async def asleep(self) -> AsyncIterator[None]:
        """The engines give up their GPUs for a while. Calls wait, and no engine is started or given a version."""
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self.announce)
            stack.callback(setattr, self, "_holding", False)
            await self._hold_calls()
            for replica in self.replicas:
                await stack.enter_async_context(replica.lock)
            await gather_all(_unless_down(replica.client.sleep()) for replica in self.replicas)
            yield  # after a failure the learner may still hold the memory, and the run ends
            await gather_all(_unless_down(replica.client.wake()) for replica in self.replicas)

    async def load(self, version: PolicyVersion) -> None:
        """Returns once episodes that name this version get it."""
        if version.number not in self._wanted:
            self._hidden.add(version.number)
            self._wanted[version.number] = version
        try:
            await gather_all(map(self._align, self.ready))
        except RunError:  # or the replicas would count as broken for lacking it
            if version.number != self._served.number:
                self._wanted.pop(version.number, None)
            raise
        finally:
            self._hidden.discard(version.number)
        self.announce()

    async def retire(self, in_use: Collection[int | None]) -> None:
        """Unloads the versions that are neither being served nor in use."""
        if unused := self._wanted.keys() - {self._served.number, self._candidate, *in_use}:
            self._hidden |= unused
            self.announce()
            unused -= set((await self._gateway_load()).versions)  # those that still answer a call go next time
            unused &= self._hidden
            retired = [self._wanted[number] for number in unused & self._wanted.keys()]
            self._wanted = {number: version for number, version in self._wanted.items() if number not in unused}
            self._hidden -= unused
            await gather_all(map(self._align, self.ready))
            still_held = {version.checkpoint for version in self._wanted.values()}
            await self._forget([version for version in retired if version.checkpoint not in still_held])

    async def _forget(self, versions: list[PolicyVersion]) -> None:
        """Frees the copies of their files that nodes have."""
        paths = [path for version in versions for path in (*version.adapters.values(), version.weights) if path]
        for host in {replica.host for replica in self.ready}:
            for path in paths:
                await _unless_down(host.forget(self.files.find(path)))

    async def watch(self) -> None:
        await gather_all(map(self._watch, self.replicas))

    async def _watch(self, replica: Replica) -> None:
        deaths: list[float] = []
        for check in itertools.count(1):
            await asyncio.sleep(HEALTH_SECONDS)
            if replica.child and check % CHECKS_PER_LOOK_FOR_A_HANG == 0 and await self._hangs(replica):
                sign = f"answered nothing for {self._settings.engine_timeout:g} s (engine_timeout), and was stopped"
                await replica.child.stop_as_hung(sign)
            if replica.child and replica.child.has_ended:
                dead = replica.child
                if not isinstance(dead.failure(), NodeLost):
                    deaths = [moment for moment in deaths if moment > time.monotonic() - 600] + [time.monotonic()]
                if len(deaths) > RESTARTS:
                    raise dead.failure()
                await self._start_again(replica, dead)
            before = replica.problem
            await self._align(replica, lenient=True)
            if bool(before) != bool(replica.problem):
                log.warning(replica.problem or f"The engine at {replica.client.url} is up, on the current version.")
            with contextlib.suppress(StoreError):  # the next round tries again
                self.announce()

    async def _start_again(self, replica: Replica, dead: Supervised) -> None:
        """For as long as its node is lost, the other replicas do the work."""
        if isinstance(dead.failure(), NodeLost):
            replica.problem = f"The {dead.name} is lost with its node. It is started again if that comes back."
        else:
            replica.problem = f"The {dead.name} died, and is being started again. It {dead.end}. See {dead.log}."
        log.warning(replica.problem)
        with contextlib.suppress(StoreError):
            self.announce()
        while True:
            try:
                await self._launch(replica)
                replica.is_cut_off = False
                return
            except NodeLost:
                replica.is_cut_off = True
                await asyncio.sleep(HEALTH_SECONDS)

    async def _hangs(self, replica: Replica) -> bool:
        if replica.down_since and time.monotonic() - replica.down_since > self._settings.engine_timeout:
            return True
        with contextlib.suppress(RunError):  # a gateway has a watcher of its own
            return replica.client.url in (await self._gateway_load()).silent
        return False

    async def _align(self, replica: Replica, lenient: bool = False) -> None:
        """Makes the replica hold exactly the wanted versions, or notes why it cannot be used."""
        async with replica.lock:
            try:
                aligned = None
                while aligned != self._wanted:  # a version may be published meanwhile
                    aligned = dict(self._wanted)
                    await replica.host.while_reachable(self._load(replica, list(aligned.values())))
                replica.problem, replica.down_since, replica.refuses = None, None, False
            except RunError as error:
                if not (lenient or isinstance(error, EngineDown)):
                    raise
                replica.problem, replica.refuses = str(error), not isinstance(error, EngineDown)
                replica.down_since = None if replica.refuses else replica.down_since or time.monotonic()

    async def _load(self, replica: Replica, versions: list[PolicyVersion]) -> None:
        client = replica.client
        models = await client.models()
        present = {model["id"] for model in models}
        if not self.base:
            base, named = base_model(client.url, models, self._settings.model), self._settings.model
            self.base, self._listing = base["id"], base
            if named and named not in (base["id"], base.get("root")):
                log.warning(f"The model is {named}, but {client.url} serves {base.get('root') or self.base}.")
        if self.base not in present:
            advice = "Give all servers one --served-model-name."
            raise RunError(f"The engine at {client.url} does not serve {self.base}. {advice}")
        wanted = {name: version.adapters[role] for version in versions for role, name in self._names(version).items()}
        for name in present - wanted.keys():
            if name.startswith(f"{self.prefix}-v"):
                await client.unload_adapter(name)
        for name in wanted.keys() - present:
            log.debug(f"Loading {name} at {client.url}")
            await client.load_adapter(name, await self.share(client, wanted[name]))
        if self._settings.learner.weights != "full":
            return
        for version in versions:
            label, held = f"{self.prefix}-v{version.number}", await client.weight_version()
            if not version.weights and held.startswith("lightning-"):
                raise RunError(f"The engine at {client.url} holds trained weights, not the base model. Restart it.")
            if version.weights and held != label:
                if not self._holding:  # it restarted between two checks, and has the base model again
                    replica.problem = f"The engine at {client.url} is loading the current weights."
                    self.announce()
                replica.took_weights = True
                await client.reload_weights(await self.share(client, version.weights), label)

    def _names(self, version: PolicyVersion) -> dict[str, str]:
        return {role: f"{self.prefix}-v{version.number}-{place}" for place, role in enumerate(version.adapters)}

    async def share(self, client: EngineClient, path: str) -> str:
        """Where that server can read a version's folder."""
        host = next(replica.host for replica in self.replicas if replica.client is client)
        return await host.share(self.files.find(path))

    async def _launch(self, replica: Replica) -> None:
        name = self._name if len(self.replicas) == 1 else f"{self._name} {self.replicas.index(replica)}"
        template = self._run_dir / (TEACHERS_TEMPLATE_FILE if self._is_teacher else TEMPLATE_FILE)
        job = EngineJob(name, self._settings, self._placement, replica.gpus, template, str(self._key))
        async with replica.lock:
            replica.down_since, replica.refuses = None, False
            replica.child, replica.client.url = await replica.host.start_engine(job)

    async def release(self) -> None:
        """Takes our adapters off the user's own servers."""
        names = [name for version in self._wanted.values() for name in self._names(version).values()]
        with contextlib.suppress(RunError):
            attached = self.ready if self._settings.attached else []
            await gather_all(replica.client.unload_adapter(name, seconds=2) for replica in attached for name in names)
