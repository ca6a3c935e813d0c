"""Turns a finished episode into rewards, with a plugin or the user's own function."""

import asyncio
import contextlib
import copy
import inspect
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from lightning_rl.config import AgentSettings, RewardSettings
from lightning_rl.episodes.reward_pool import RewardPool
from lightning_rl.episodes.reward_worker import CutShort, Unscorable, as_rewards, why_unscored
from lightning_rl.errors import InputError, suggest
from lightning_rl.hooks import Cache, Method
from lightning_rl.records import Episode, Json, Reward, Span, Task
from lightning_rl.store import Store
from lightning_rl.system.logs import log, once
from lightning_rl.text import read_text, without_keys

SERVER_VARIABLE = "LIGHTNING_RL_REWARD_SERVER"
"""The socket of a fork server that already holds the reward function."""
FAILURE = "failure"
"""The name of the failure reward."""


@dataclass
class RewardCache:
    """The cache that reward plugins are given."""

    store: Store
    episodes: list[Episode]
    redact: Callable[[Json], Json] = dict

    def get(self, key: str) -> Json | None:
        return self.store.verdict(key)

    def put(self, key: str, value: Json) -> None:
        for episode in self.episodes:
            self.store.put_verdict(key, episode.id, self.redact(value))


class RewardNames:
    """Notices a name in `reward_weights` that no reward has, whose weight would do nothing."""

    def __init__(self, settings: RewardSettings) -> None:
        self._weighted = settings.reward_weights.keys() - {FAILURE, *(Path(name).stem for name in settings.shaping)}
        self._seen: set[str] = set()

    def note(self, episodes: Iterable[Episode]) -> None:
        self._seen |= {reward.name for episode in episodes for reward in episode.rewards} - {FAILURE}

    def warn_of_unused_weights(self) -> None:
        for name in sorted(self._weighted - self._seen) if self._seen else []:
            message = f"reward_weights.{name} has no effect, since no reward so far has that name."
            log.warning(f"{message} {suggest(name, self._seen)}", extra=once(message))


class Scorer:
    """All of the run's rewards. An episode is scored only if each of them can score it."""

    def __init__(self, settings: AgentSettings, live: bool = False) -> None:
        """With `live`, only the plugins that can score an episode without a task."""
        self._settings, self.several = settings, len(settings.rewards) > 1
        self._shapers = [Method("shape", name, settings.methods) for name in settings.shaping if not live]
        self.functions = [target for target in settings.rewards if ".py:" in target and not live]
        self._pools: dict[str, RewardPool] = {}  # by function
        self.plugins: list[Method] = []
        self.source, self.gives_rewards = "", bool(settings.reward)
        for target in settings.rewards:
            file = target.rpartition(":")[0] or target
            self.source += (source := read_text(Path(file)) if file.endswith(".py") else "")
            if target.endswith(".py") and "hookimpl" not in source:
                raise InputError(f"Name the function too: --reward {Path(file).name}:FUNCTION")
            if ".py:" not in target:
                plugin = Method("reward", target, settings.methods)
                self.plugins += [plugin] if not live or plugin.declares("SCORES_LIVE") else []
        self.scores_crashes = any(plugin.declares("SCORES_CRASHES") for plugin in self.plugins)
        for plugin in self.plugins:
            if settings.runner.remote and "workdir" in plugin.arguments:
                raise InputError(
                    f"The reward plugin {plugin.name!r} takes `workdir`, which is on a worker's machine. "
                    "Make it a FILE.py:FUNCTION, since those run there."
                )

    @property
    def fields(self) -> list[str]:
        """The task fields that it cannot do without."""
        return [self._settings.expected_field] if any("expected" in each.arguments for each in self.plugins) else []

    def check(self, tasks: list[Task]) -> None:
        if not self._settings.reward and any(task.has_verifier for task in tasks):
            self.gives_rewards = True
            if lacking := next((task for task in tasks if not task.has_verifier), None):
                raise InputError(f"Task {lacking.id} has no verifier, as the others do. Give it one, or give --reward.")
        for plugin in (plugin for plugin in self.plugins if plugin.declares("CHECKS_EXPECTED")):
            for task in tasks:
                expected = task.fields[self._settings.expected_field]
                try:
                    plugin(
                        task=task.fields, answer="", expected=expected, episode=None, workdir=None, spans=[], cache=None
                    )
                except ValueError as error:
                    raise InputError(f"Task {task.id} cannot be scored: {error}.") from None

    @contextlib.asynccontextmanager
    async def started(self) -> AsyncIterator[None]:
        with contextlib.ExitStack() as stack:
            called_here = [] if self._settings.runner.remote else self.functions
            for target in called_here:
                fork_server = os.environ.pop(SERVER_VARIABLE, None)
                pool = RewardPool(target, self._settings.timeout, int(fork_server) if fork_server else None)
                self._pools[target] = stack.enter_context(contextlib.closing(pool))
                await pool.add()
            yield

    def _offered(self, task: Task, episode: Episode, workdir: Path | None) -> Json:
        return {"task": copy.deepcopy(task.fields), "answer": episode.answer, "episode": episode, "workdir": workdir}

    async def call_functions(self, task: Task, episode: Episode, workdir: Path | None) -> list[Reward]:
        """The part of `score` that happens where the agent ran. Raises Unscorable."""
        rewards = list[Reward]()
        with self._failures():
            for target, pool in self._pools.items():
                scored = await pool.score(self._offered(task, episode, workdir))
                rewards += self._named(scored, target.rpartition(":")[2])
        return rewards

    async def score(
        self,
        task: Task,
        episode: Episode,
        workdir: Path | None,
        spans: list[Span],
        cache: Cache | None = None,
        given: list[Reward] | None = None,
        verified: Sequence[Reward] = (),
    ) -> list[Reward]:
        """`given` is what a worker had from `call_functions`, and `verified` is the verifier's. Raises Unscorable."""
        if not (self.functions or self.plugins or verified):
            return []
        rewards = await self.call_functions(task, episode, workdir) if given is None else list(given)
        for each in verified:
            rewards.append(replace(each, name="verifier") if self._settings.reward and each.name == "reward" else each)
        offered, expected = self._offered(task, episode, workdir), task.fields.get(self._settings.expected_field)
        with self._failures():
            for plugin in self.plugins:  # in the trainer's own loop, so a plugin is quick or async
                result = await self._awaited(plugin(**offered, expected=expected, spans=spans, cache=cache))
                rewards += self._named(as_rewards(result), plugin.name)
            if rewards and not {each.agent for each in rewards} & {None, *(call.agent for call in episode.calls)}:
                raise Unscorable(f"the reward is only for the agent {rewards[0].agent!r}, which made no call")
            if len({(each.name, each.agent, each.response_id) for each in rewards}) < len(rewards):
                raise Unscorable("two of its rewards have the same name")
            for shaper in self._shapers:
                for each in shaper(episode=episode, spans=spans) or []:
                    rewards.append(replace(each, shaped=True, name=shaper.name if each.name == "reward" else each.name))
            return rewards

    async def rank(self, group: list[Episode], cache: Cache) -> list[dict[str, Reward]]:
        """The rewards that compare a group's episodes, by episode id. Raises Unscorable."""
        with self._failures():
            return [
                await self._awaited(plugin.call_optional_hook("rank", group=group, cache=cache)) or {}
                for plugin in self.plugins
            ]

    def _named(self, rewards: list[Reward], source: str) -> list[Reward]:
        """Among several, a plain number is named after what gave it, for `reward_weights`."""
        return [replace(each, name=source) if self.several and each.name == "reward" else each for each in rewards]

    async def _awaited(self, result: Any) -> Any:
        async with asyncio.timeout(self._settings.timeout):
            return await result if inspect.isawaitable(result) else result

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise CutShort(f"the reward function gave nothing within {self._settings.timeout:g} s") from None
        except Exception as error:
            raise Unscorable(without_keys(why_unscored(error))) from None
