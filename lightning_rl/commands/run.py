"""What `train`, `eval` and `serve` share: a run directory, a gateway and engines, started and stopped together."""

import asyncio
import os
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from lightning_rl.config import Settings
from lightning_rl.engines import launch, memory, template
from lightning_rl.engines.client import EngineClient, EngineDown
from lightning_rl.engines.fleet import Fleet, base_model
from lightning_rl.episodes.agent import Agent
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.environments import Backend, Leased, Local
from lightning_rl.episodes.play import Player
from lightning_rl.episodes.remote.worker import describe_work
from lightning_rl.episodes.runner import Runner
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.errors import InputError, RunError
from lightning_rl.gateway.pool import Gateways, GatewaySpec
from lightning_rl.observe.dashboard import PAGES
from lightning_rl.records import Json, PolicyVersion, Task
from lightning_rl.store import Store, directory
from lightning_rl.system.concurrency import watched
from lightning_rl.system.keys import KEY_VARIABLE, users_key
from lightning_rl.system.processes import Children, Service
from lightning_rl.system.report import Report
from lightning_rl.text import parse_json, read_text

T = TypeVar("T")


class CostReached(RunError):
    """Hosted calls have cost --max-cost."""


class Run:
    store: Store
    fleet: Fleet
    gateways: Gateways

    def __init__(self, settings: Settings, report: Report, stack: AsyncExitStack, learns: bool) -> None:
        assert settings.run_dir
        self.settings, self.report, self._stack, self._learns = settings, report, stack, learns
        self.dir = settings.run_dir.absolute()
        self._users_key = users_key(settings.host)
        self._key = self._users_key or secrets.token_hex(24)
        self._gpus = launch.gpus()
        self._watchers: list[Callable[[], Awaitable[Any]]] = []
        self.memory: memory.Estimate | None = None
        if learns or settings.attached or (settings.model and "*" not in settings.route):
            self.placement = launch.place(settings, learns, list(self._gpus))
        elif settings.route:
            self.placement = launch.Placement("none", [], [])
        else:
            raise InputError(
                "Name a model with --model, a running server with --engine URL, or a provider with --route."
            )

    async def _open(self, runs_agents: bool, training: Json | None, remembers: bool) -> None:
        settings, stack, self._runs_agents = self.settings, self._stack, runs_agents
        connector = aiohttp.TCPConnector(force_close=True)  # few requests, and none may meet a stale connection
        self._session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        if self._learns and not settings.model:
            settings = self.settings = settings.model_copy(update={"model": await self._servers_model()})
        self.store = stack.enter_context(directory.opened(self.dir, settings.store))
        if remembers:
            directory.remember(self.store, self.dir, settings, training)
        if self._learns or self.placement.replicas:
            self._prepare_model(str(settings.model))
        self._children = Children(self.dir)
        stack.push_async_callback(self._children.close)

        engine_key = settings.engine_key if settings.attached else secrets.token_hex(24)
        spec = GatewaySpec(
            settings=settings,
            run_dir=self.dir,
            key=self._key,
            private=bool(self._users_key),
            runs_agents=runs_agents,
            engine_key=engine_key,
            pages=PAGES,
        )
        self.gateways = Gateways(spec, self.store, self._children, self._session)
        self.fleet = Fleet(
            settings,
            self.dir,
            self.store,
            self._children,
            self._session,
            self.placement,
            engine_key,
            self.gateways.load,
        )
        stack.push_async_callback(self.fleet.release)
        await self.gateways.start()

    @property
    def url(self) -> str:
        return self.gateways.own[0].url

    @property
    def dashboard(self) -> str:
        """A link that opens it. The user's own key is never printed: the browser asks for that."""
        return f"{self.url}/?key={self._key}" if self._runs_agents and not self._users_key else f"{self.url}/"

    def _spec(self) -> Json:
        return {"settings": self.settings.model_dump(mode="json"), "run_dir": str(self.dir)}

    async def _servers_model(self) -> str:
        failure: Exception = InputError(
            "Name the model to train with --model, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
        if not self.settings.attached:
            raise failure
        for url in self.settings.engine:
            try:
                model = base_model(url, await EngineClient(self._session, url, self.settings.engine_key).models(), None)
                return model.get("root") or model["id"]
            except EngineDown as error:
                failure = error
        raise failure

    def _prepare_model(self, model: str) -> None:
        """Fixes the run's chat template, and refuses a model that cannot fit before its weights are downloaded."""
        file = self.dir / template.TEMPLATE_FILE
        if self.store.state.progress is None or not file.exists():
            file.write_text(template.run_template(model, self.settings.chat_template))
        if config := template.model_file(model, "config.json"):
            self.memory = memory.estimate(
                parse_json(read_text(config)), self.settings, self.placement, self._gpus, self._learns
            )
        if self.memory and not self.memory.fits:
            message = f"{model} may not fit: {self.memory}. "
            message += "Use a smaller model, --dtype bfloat16, a lower learner.token_budget, or more GPUs."
            if max(self.memory.engine, self.memory.learner) > 1.5 * self.memory.device:
                raise InputError(message)
            self.report.warn(message)

    async def runner(self, command: Command, scorer: Scorer, tasks: list[Task]) -> Runner:
        remote = self.settings.runner.remote
        backend = await (self._workers(command, scorer) if remote else self._agent(command, scorer, tasks))
        runner = Runner(self.settings, self.store, backend, scorer, self._ready)
        runner.warn = partial(self.report.warn, once="runner")
        self._stack.callback(runner.exporter.close)
        return runner

    async def _agent(self, command: Command, scorer: Scorer, tasks: list[Task]) -> Backend:
        # Outside the run directory, so that an agent looking upwards finds neither the store nor the project.
        scratch = Path(tempfile.gettempdir(), f"{self.fleet.prefix}-episodes")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(mode=0o700)
        self._stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        agent = Agent(self.settings, command, [self.url], scratch)
        self._stack.callback(agent.close)
        await agent.check(tasks)
        return Local(self.store, Player(self.settings, agent, scorer.scores_crashes), self.gateways.choose)

    async def _workers(self, command: Command, scorer: Scorer) -> Backend:
        urls, settings = [gateway.public_url for gateway in self.gateways.own], self.settings.runner
        self.store.state.work = describe_work(self.settings, command, scorer)
        if settings.backend == "ray":
            spec = self._spec() | {"urls": urls, "key": self._key}
            token = {name: os.environ[name] for name in os.environ.keys() & {"RAY_AUTH_TOKEN"}}
            cluster = await self._children.service("Ray driver", "lightning_rl.episodes.remote.cluster", spec, token)
            self.report.say(f"Episodes run on {settings.workers} Ray workers. Nodes: {await cluster.receive(int)}.")
            self._watchers.append(partial(cluster.receive, int))  # whatever else it says is a failure
            advice = f"Can Ray's nodes reach {urls[0]}, and has one room for a worker? See {cluster.log}."
        elif self._users_key:
            advice = f"On each machine, with the same {KEY_VARIABLE}: lightning-rl worker --url {','.join(urls)}"
            self.report.say(f"Episodes run on workers. {advice}", "bold")
        else:
            raise InputError(f"Workers need a key. Set {KEY_VARIABLE} to a secret, here and where they run.")
        leased = Leased(self.store, settings.lease_seconds, self.gateways.abandon)
        lonely = partial(self.report.warn, f"No worker has taken an episode for a minute. {advice}", once="lonely")
        self._watchers.append(partial(leased.watch, lonely))
        return leased

    async def learner(self, version: PolicyVersion) -> tuple[Service, Json]:
        """The learner's process, and its description of itself."""
        spec, env = self._spec() | {"version": version}, launch.gpu_environment(self.placement.learner)
        service = await self._children.service(
            "learner", "lightning_rl.learning.learner.service", spec, env, self.settings.learner.ranks
        )
        return service, await service.receive(Json)

    async def supervised(self, job: Awaitable[T]) -> T:
        """Does the job while a gateway lives, the engines and workers can be kept up, and the money lasts."""
        self.fleet.announce()
        watchers = [self.gateways.watch, self.fleet.watch, self._watch_cost, *self._watchers]
        return await watched(job, [watch() for watch in watchers])

    async def _ready(self) -> None:
        await self.fleet.wait_until_ready()
        await self._check_cost()
        stops_on_refusal = self.settings.route and not self.settings.learn  # a daemon waits for the provider instead
        if stops_on_refusal and (refusal := (await self.gateways.load()).refusal):
            raise RunError(refusal)

    async def _check_cost(self) -> None:
        if self.settings.max_cost is not None and (load := await self.gateways.load()).exhausted:
            raise CostReached(f"Stopped: hosted calls have cost ${load.cost:.4f}, which reaches --max-cost.")

    async def _watch_cost(self) -> None:
        """Only for `serve`. Where there is a runner it asks before each episode, and so lets the last ones finish."""
        while self.settings.max_cost is not None and not self._runs_agents:
            await asyncio.sleep(1)
            await self._check_cost()


@asynccontextmanager
async def opened(
    settings: Settings,
    report: Report,
    runs_agents: bool,
    learns: bool = False,
    training: Json | None = None,
    remembers: bool = True,
) -> AsyncIterator[Run]:
    """A run whose gateway is listening. Its engines start with `run.fleet.start`."""
    async with AsyncExitStack() as stack:
        run = Run(settings, report, stack, learns)
        await run._open(runs_agents, training, remembers)
        yield run
