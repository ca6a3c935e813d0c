"""The improver that learns in the prompt: plugins make instructions and examples of a batch. It needs no torch."""

import copy
import dataclasses
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec.structs import replace

from lightning_rl.config import CreditSettings
from lightning_rl.episodes.successes import pass_mark, plain_score
from lightning_rl.errors import InputError, RunError
from lightning_rl.gateway.additions import Embed
from lightning_rl.hooks import Method, Play, Write
from lightning_rl.learning.corrections import as_corrected
from lightning_rl.learning.improver import Groups, Improvement, Improver, made_from, own_attempts
from lightning_rl.learning.prompt.examples import BYTES_PER_TOKEN, estimated_tokens, examples_of, size_of
from lightning_rl.learning.prompt.nearest import unit_vector
from lightning_rl.learning.prompt.retrieval import PREFACE
from lightning_rl.records import Additions, Batch, Episode, Json, Phase, PolicyVersion, PromptChange
from lightning_rl.store import Store, examples
from lightning_rl.store.examples import Example
from lightning_rl.store.history import ImproverFigures
from lightning_rl.store.redaction import Redactor
from lightning_rl.store.state import Progress
from lightning_rl.system.logs import log, once

EMBEDDED_AT_ONCE = 64


class TrainingTasks(NamedTuple):
    """Under `train`, what plugins can try their proposals on."""

    fields: dict[str, Json]  # by id
    play: Play


def prompt_plugins(settings: CreditSettings, has_tasks: bool) -> list[Method]:
    """Built before the run directory is touched, so that a wrong one is refused at once."""
    names = settings.prompt.methods if settings.improves_prompt else []
    plugins = [Method("prompt", name, settings.methods) for name in names]
    if not has_tasks and (needy := next((each for each in plugins if "play" in each.arguments), None)):
        raise InputError(f"The plugin {needy.name!r} tries its proposals on tasks, so it needs `train` with --tasks.")
    return plugins


def writes_instructions(plugin: Method) -> bool:
    return "instructions" in plugin.arguments


class PromptImprover:
    """With an improver of `weights`, that one goes first, and one version has the changes of both."""

    def __init__(
        self,
        settings: CreditSettings,
        store: Store,
        plugins: list[Method],
        write: Write,
        embed: Embed,
        weights: Improver | None = None,
        tasks: TrainingTasks | None = None,
    ) -> None:
        self._settings, self._store, self._plugins = settings, store, plugins
        self._write, self._embed, self._weights, self._redact = write, embed, weights, Redactor(settings)
        self._head, self._tasks = PolicyVersion(0), tasks

    async def go_on_from(self, version: PolicyVersion) -> None:
        self._head, before, now = version, version.prompt, self._settings.prompt.embedding
        if before and before.examples and before.embedding != now:
            raise InputError(
                f"This run finds its examples by {before.embedding or 'words'}, so prompt.embedding cannot be "
                f"{now or 'left out'}. Put it back, or choose another --run-dir."
            )
        if self._weights:
            await self._weights.go_on_from(version)

    async def improve(self, groups: Groups, progress: Progress, more: Callable[[], Awaitable[Groups]]) -> Improvement:
        if self._weights:
            so_far = await self._weights.improve(groups, progress, more)
        else:
            so_far = self._unchanged(groups, progress)
        began, state, before = time.monotonic(), so_far.plugin_state, self._head.prompt or Additions()
        instructions, solved, new = dict(before.instructions), self._solved(so_far.groups, state), list[Episode]()
        for plugin in self._plugins:
            change = await self._ask(plugin, so_far.groups, solved, instructions, state)
            written = instructions.get(plugin.name, {}) | self._fitting(plugin, change.instructions)
            instructions[plugin.name] = {agent: text for agent, text in written.items() if text}
            new += change.examples
        added = await self._new_examples(new)
        instructions = {name: by_agent for name, by_agent in instructions.items() if by_agent}
        after = Additions(instructions, before.examples + len(added), self._settings.prompt.embedding)
        figures = so_far.figures.copy()
        figures["learner_seconds"] += time.monotonic() - began
        figures["prompt"] = {
            "new_examples": len(added),
            "examples": after.examples,
            "has_new_instructions": instructions != before.instructions,
            "is_alone": not self._weights,
        }
        version = so_far.version
        if added or instructions != before.instructions:
            version = replace(self._next_version() if version == self._head else version, prompt=after)
        return dataclasses.replace(so_far, version=version, figures=figures, examples=added)

    def _unchanged(self, groups: Groups, progress: Progress) -> Improvement:
        figures = ImproverFigures(
            tokens_flat=0, tokens_sent=0, tokens_packed=0, logprob_gap=None, drift=None, gap_alarm=0, learner_seconds=0
        )
        return Improvement(self._head, groups, {}, {}, copy.deepcopy(progress.plugins), figures)

    def _next_version(self) -> PolicyVersion:
        return made_from(self._head, replace(self._head, number=self._store.state.latest_version + 1))

    def _solved(self, groups: Groups, state: Json) -> list[Episode]:
        """For each task, its corrected episodes, or else its best success. Of equals, that with the fewest calls."""
        episodes = [each for group in groups for each in group]
        scores = {each.id: plain_score(each, self._settings.reward_weights) for each in episodes}
        own = state.setdefault("prompt", {})
        own["highest_score"] = max([own.get("highest_score", 0.0), *scores.values()])
        mark = pass_mark(self._settings.success_above, own["highest_score"])
        successes = [each for each in episodes if scores[each.id] > mark]
        successes.sort(key=lambda each: (scores[each.id], -len(each.calls)))
        corrected = [each for episode in episodes if (each := as_corrected(episode))]
        was_corrected = {(each.task_id, each.scope) for each in corrected}
        best = {(each.task_id, each.scope): each for each in successes}
        return [each for task, each in best.items() if task not in was_corrected] + corrected

    async def _ask(
        self,
        plugin: Method,
        groups: Groups,
        solved: list[Episode],
        instructions: dict[str, dict[str, str]],
        state: Json,
    ) -> PromptChange:
        """Instructions reach every scope, so a plugin that writes them sees no episode that has one."""

        def may_see(episode: Episode) -> bool:
            is_allowed = episode.phase != Phase.LIVE or self._settings.prompt.live_examples
            return is_allowed and not (episode.scope and writes_instructions(plugin))

        async def play(proposal: dict[str, str], task_ids: list[str]) -> list[Episode]:
            assert self._tasks
            tried = Additions(instructions | {plugin.name: proposal})
            agents = tried.instructed_agents
            return await self._tasks.play({agent: tried.instructions_for(agent) for agent in agents}, task_ids)

        scored = ([self._learners_part(each) for each in group if may_see(each)] for group in own_attempts(groups))
        attempts = [[each for each in group if each.calls and each.reward is not None] for group in scored]
        change = plugin(
            batch=Batch([group for group in attempts if group], self._tasks.fields if self._tasks else {}),
            solved=[self._learners_part(each) for each in solved if may_see(each)],
            instructions=dict(instructions.get(plugin.name, {})),
            max_bytes=self._room * BYTES_PER_TOKEN,
            write=self._write,
            play=play,
            state=state.setdefault(f"prompt/{plugin.name}", {}),
        )
        if not isinstance(change := await change if inspect.isawaitable(change) else change, PromptChange):
            raise RunError(f"The prompt plugin {plugin.name!r} must return a PromptChange.")
        return change

    def _learners_part(self, episode: Episode) -> Episode:
        calls = [call for call in episode.calls if not call.is_aside and self._settings.role(call.agent)]
        return replace(episode, calls=calls)

    @property
    def _room(self) -> int:
        """Tokens for one plugin's instructions."""
        return self._settings.prompt.max_tokens // len(self._plugins)

    def _fitting(self, plugin: Method, proposed: dict[str, str]) -> dict[str, str]:
        fitting = {agent: text.strip() for agent, text in proposed.items() if estimated_tokens(text) <= self._room}
        if len(fitting) < len(proposed):
            message = f"Instructions from {plugin.name!r} are over its {self._room} tokens, so they are not used."
            log.warning(f"{message} Raise prompt.max_tokens.", extra=once(message))
        return {agent: self._redact(text) for agent, text in fitting.items()}

    async def _new_examples(self, episodes: list[Episode]) -> list[Example]:
        """A question that has an example keeps it, unless a correction says otherwise."""
        new: dict[str, Example] = {}
        versions, room = examples.lineage(self._store, self._head.number), self._settings.prompt.max_tokens
        for episode in episodes:
            if not (made := list(examples_of(episode, self._settings))):
                message = "Some solved episodes make no example: a reply was cut off, or they hold more than text."
                log.warning(message, extra=once(message))
            for example in made:
                example.question, example.turns = self._redact([example.question, example.turns])
                known = examples.turns_under_key(self._store, example, versions)
                if size_of(example.turns) + estimated_tokens(PREFACE) > room:
                    message = f"Some solved episodes are longer than the {room:,} tokens of prompt.max_tokens"
                    log.warning(f"{message}, so they make no example. Raise it, or use `lessons`.", extra=once(message))
                elif known is None or (episode.guide == "correction" and known != example.turns):
                    new[examples.key_of(example)] = example
        added = list(new.values())
        if model := self._settings.prompt.embedding:
            for start in range(0, len(added), EMBEDDED_AT_ONCE):
                part = added[start : start + EMBEDDED_AT_ONCE]
                vectors = await self._embed(model, [each.question or "?" for each in part])
                for example, values in zip(part, vectors, strict=True):
                    example.vector = unit_vector(values).tobytes()
        return added
