"""What every running command begins with: a run directory, gateways and engines, started and stopped together."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from lightning_rl.config import Settings, server_url
from lightning_rl.engines import launch, memory, template
from lightning_rl.engines.client import EngineClient, EngineDown
from lightning_rl.engines.fleet import Fleet, base_model
from lightning_rl.engines.nodes.client import Node, taken_nodes
from lightning_rl.errors import InputError, RunError
from lightning_rl.gateway.pool import CostReached, Gateways, GatewaySpec
from lightning_rl.gateway.providers import is_hosted
from lightning_rl.observe.dashboard import PAGES
from lightning_rl.records import Json
from lightning_rl.store import Store, directory
from lightning_rl.system.concurrency import watched
from lightning_rl.system.keys import users_key
from lightning_rl.system.logs import log
from lightning_rl.system.processes import Children
from lightning_rl.versions.catalogue import Versions

T = TypeVar("T")

PAGE_GONE_SECONDS = 15
"""A page says when it is closed or hidden. One that could not is taken for gone after this long."""


@dataclass(frozen=True)
class Run:
    """The pieces that a command builds the loop's parts from. Only commands see it."""

    settings: Settings
    dir: Path
    store: Store
    versions: Versions
    children: Children
    session: aiohttp.ClientSession
    gateways: Gateways
    gateway_spec: GatewaySpec
    fleet: Fleet
    placement: launch.Placement
    nodes: list[Node]
    memory: memory.Estimate | None
    stack: AsyncExitStack  # what is entered here ends with the run
    watchers: list[Callable[[], Awaitable[Any]]] = field(default_factory=list)  # each may end the run by raising

    @property
    def url(self) -> str:
        return self.gateways.own[0].url

    @property
    def dashboard(self) -> str:
        """A link that opens it. The user's own key is never printed: the browser asks for that."""
        spec = self.gateway_spec
        return f"{self.url}/?key={spec.key}" if spec.runs_agents and not spec.private else f"{self.url}/"

    async def supervised(self, job: Awaitable[T]) -> T:
        """Does the job while a gateway lives, the engines and workers can be kept up, and the money lasts."""
        self.fleet.announce()
        watchers = [self.gateways.watch, self.fleet.watch, self._watch_cost, *self.watchers]
        return await watched(job, [watch() for watch in watchers])

    async def wait_until_ready(self) -> None:
        """Until an episode's calls can be answered. A provider's refusal ends any run but a daemon."""
        await self.fleet.wait_until_ready()
        await self._check_cost()
        may_be_refused = self.settings.route or self.settings.teacher
        if may_be_refused and not self.settings.learn and (refusal := (await self.gateways.load()).refusal):
            raise RunError(refusal)

    async def is_out_of_money(self) -> bool:
        return self.settings.max_cost is not None and (await self.gateways.load()).exhausted

    async def _check_cost(self) -> None:
        """A run can go on without its teacher, but not without its routes."""
        if (self.settings.route or not self.settings.teacher) and await self.is_out_of_money():
            load = await self.gateways.load()
            raise CostReached(f"Stopped: hosted calls have cost ${load.cost:.4f}, which reaches --max-cost.")

    async def _watch_cost(self) -> None:
        """Only for `serve`. Where there is a runner it asks before each episode, and so lets the last ones finish."""
        while self.settings.max_cost is not None and not self.gateway_spec.runs_agents:
            await asyncio.sleep(1)
            await self._check_cost()


@asynccontextmanager
async def opened(
    settings: Settings,
    runs_agents: bool,
    learns: bool = False,
    training: Json | None = None,
    remembers: bool = True,
    needs_model: bool = True,
    must_fit: bool = False,
    longest_call: int = 0,
) -> AsyncIterator[Run]:
    """A run whose gateway is listening. Its engines start with `run.fleet.start`. One that `learns` has a learner.

    Memory is planned for `longest_call` tokens, or else for the run's longest so far.
    """
    assert settings.run_dir
    run_dir, own_key, gpus = settings.run_dir.absolute(), users_key(settings.host), launch.gpus()
    has_model = needs_model and bool(learns or settings.attached or (settings.model and "*" not in settings.route))
    if needs_model and not (has_model or settings.route):
        raise InputError("Name a model with --model, a running server with --engine URL, or a provider with --route.")

    async with AsyncExitStack() as stack:
        connector = aiohttp.TCPConnector(force_close=True)  # few requests, and none may meet a stale connection
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        placement, nodes = launch.Placement("none", [], []), list[Node]()
        if has_model:
            nodes = await taken_nodes(settings, session, stack)
            placement = launch.place(
                settings, learns, list(gpus), [node.machine for node in nodes], _loads_teacher(settings)
            )
        if learns and not settings.model:
            settings = settings.model_copy(update={"model": await _servers_model(settings, session)})
        store, estimate = stack.enter_context(directory.opened(run_dir, settings.store)), None
        if remembers:
            if settings.model and (learns or store.state.model_files):
                directory.recognise_model(store, run_dir, settings.model, template.model_folder(settings.model))
            directory.remember(store, run_dir, settings, training)
        if learns or placement.starts_engines:
            written = partial(template.run_template, str(settings.model), settings.chat_template)
            directory.keep_template(store, run_dir / template.TEMPLATE_FILE, written)
            estimate = memory.checked(settings, placement, gpus, learns, longest_call or store.longest_call(), must_fit)
        stack.push_async_callback((children := Children(run_dir)).close)

        starts_no_engine = settings.attached and not settings.teacher
        spec = GatewaySpec(
            settings=settings,
            run_dir=run_dir,
            key=own_key or secrets.token_hex(24),
            private=bool(own_key),
            runs_agents=runs_agents,
            engine_key=settings.engine_key or (None if starts_no_engine else secrets.token_hex(24)),
            pages=PAGES,
        )
        gateways = Gateways(spec, store, children, session)
        fleet = Fleet(
            settings, run_dir, store, children, session, placement, spec.engine_key, gateways.load, nodes=nodes
        )
        stack.push_async_callback(fleet.release)
        store.state.watched = 0.0  # that page was of an earlier command
        await gateways.start()
        versions = Versions(store, run_dir, fleet.files)
        yield Run(
            settings,
            run_dir,
            store,
            versions,
            children,
            session,
            gateways,
            spec,
            fleet,
            placement,
            nodes,
            estimate,
            stack,
        )
        await _let_page_see_the_end(store)


async def _let_page_see_the_end(store: Store) -> None:
    """The dashboard ends with the command. A page's next request gets the result, and one more shows that it came."""
    if store.state.watched > time.time() - PAGE_GONE_SECONDS:
        log.info("Waiting a few seconds for the open dashboard to fetch the result.")
    for _ in range(2):
        since = time.time()
        while time.time() - PAGE_GONE_SECONDS < store.state.watched < since:
            await asyncio.sleep(0.1)


def _loads_teacher(settings: Settings) -> bool:
    return bool(settings.teacher and not server_url(settings.teacher) and not is_hosted(settings.teacher))


async def _servers_model(settings: Settings, session: aiohttp.ClientSession) -> str:
    failure: Exception = InputError(
        "Name the model to train with --model, such as HuggingFaceTB/SmolLM2-135M-Instruct."
    )
    for url in settings.engine if settings.attached else []:
        try:
            model = base_model(url, await EngineClient(session, url, settings.engine_key).models(), None)
            return model.get("root") or model["id"]
        except EngineDown as error:
            failure = error
    raise failure
