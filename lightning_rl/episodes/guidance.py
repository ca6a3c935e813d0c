"""Gets a success for a task from elsewhere. The agent really runs, and the reward really checks the result."""

import re
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from lightning_rl.config import GuidanceSettings
from lightning_rl.episodes.fields import field_name
from lightning_rl.episodes.narration import what_happened
from lightning_rl.episodes.programs import Program
from lightning_rl.episodes.runner import Runner
from lightning_rl.episodes.successes import Successes, own_calls
from lightning_rl.errors import InputError, suggest
from lightning_rl.hooks import Method
from lightning_rl.records import NOT_THE_POLICYS, Episode, Guidance, Phase, Skip, Status, Task
from lightning_rl.store import Store
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.keys import digest
from lightning_rl.system.logs import brief, figure, log, once

Offer = tuple[str, Guidance]
"""Guidance, with the name of its source."""


class GuidanceSources:
    """The run's guide plugins. Only training tasks are ever given to it, so no held-out task can be guided."""

    def __init__(self, settings: GuidanceSettings, tasks: list[Task], adapter: Program | None = None) -> None:
        self._settings, self._adapter = settings, adapter
        self.plugins = [Method("guide", name, settings.methods) for name in settings.guides]
        for name in ("reference", "teacher"):
            if name in (settings.guidance or []) and not getattr(settings, name):
                raise InputError(f"The setting `guidance` names {name}. Give --{name} too, or take it out.")
        if (field := settings.reference) and all(task.fields.get(field) in (None, "") for task in tasks):
            hint = suggest(field, {name for task in tasks for name in task.fields} - {field})
            raise InputError(f"--reference names {field!r}, which no training task has filled in. {hint}")
        by_guidance: dict[bytes, list[Task]] = {}
        for task in tasks:
            if offers := list(self.offers(task, None)):
                by_guidance.setdefault(msgspec.json.encode(offers[0]), []).append(task)
        self.guided_alike = list(by_guidance.values())  # such as the tasks of one class
        self.guided_from_outside = [task for alike in self.guided_alike for task in alike]

    def _reference(self, task: Task) -> Any:
        """A task's own solution is a shell script, which a coding agent is made to run."""
        if not (field := self._settings.reference):
            return None
        given = task.fields.get(field)
        if self._adapter and given and task.environment and task.environment.solution_field == field_name(field):
            return self._adapter.replies_that_run(re.sub(r"\A#!.*", "", given).strip())
        return given

    def offers(self, task: Task, successes: Successes | None) -> Iterator[Offer]:
        """In the order in which to try them. Without `successes`, only those that come from outside the run."""
        for plugin in self.plugins:
            try:
                given = plugin(
                    task=task.fields,
                    reference=self._reference(task),
                    teacher=self._settings.teacher,
                    earlier=successes.of(task.id) if successes and "earlier" in plugin.arguments else None,
                    similar=partial(successes.similar_to, task.id) if successes else lambda count: [],
                )
            except ValueError as error:
                raise InputError(f"The {plugin.name} of task {brief(task.id, 60)} cannot be used: {error}.") from None
            yield from ((plugin.name, guidance) for guidance in given or [])


class Guide:
    """Runs each piece of guidance once. The store keeps its episode for later steps, and for a resumed run."""

    def __init__(
        self,
        sources: GuidanceSources,
        successes: Successes,
        store: Store,
        runner: Runner,
        is_out_of_money: Callable[[], Awaitable[bool]],
    ) -> None:
        self.sources, self.successes, self._store, self._runner = sources, successes, store, runner
        self._is_out_of_money = is_out_of_money
        self.hopeless: set[str] = set()  # the tasks whose guidance from outside cannot succeed

    async def solve(self, tasks: list[Task], from_outside: bool = False) -> list[Episode]:
        """A successful episode for each of the tasks that can be guided to one."""
        offers = {task.id: self._offers(task, from_outside) for task in tasks}
        found: dict[str, Episode] = {}
        may_yet_succeed: set[str] = set()
        while turn := [
            (task, offer) for task in tasks if task.id not in found and (offer := next(offers[task.id], None))
        ]:
            episodes = [each for each in await gather_all(self._play(*pair) for pair in turn) if each]
            self.successes.note(episodes)
            for episode in episodes:
                if self.successes.has_passed(episode):
                    found[episode.task_id] = self._accepted(episode)
                elif episode.status == Status.OUTAGE or not self._reject(episode):
                    may_yet_succeed.add(episode.task_id)
        if from_outside:
            self.hopeless |= offers.keys() - found.keys() - may_yet_succeed
        return [found[task.id] for task in tasks if task.id in found]

    def _offers(self, task: Task, from_outside: bool) -> Iterator[Offer]:
        """What a teacher said under other conditions is tried before it is paid again."""
        for source, guidance in self.sources.offers(task, None if from_outside else self.successes):
            last = self._last_episode(task, (source, guidance)) if guidance.teacher else None
            is_outdated = last and last.started < self.successes.since
            if last and is_outdated and (replies := [call.response for call in own_calls(last) if call.response]):
                yield source, Guidance(replies)
            yield source, guidance

    def _last_episode(self, task: Task, offer: Offer) -> Episode | None:
        """Of those that came to an end."""
        group = self._store.group(_group_id(task, offer))
        ended = [each for each in group if each.status not in (Status.OUTAGE, Status.INTERRUPTED)]
        return self._store.with_details(ended[-1], {}) if ended else None

    async def _play(self, task: Task, offer: Offer) -> Episode | None:
        """A failure in which the policy had a part is tried again once the policy has changed."""
        source, guidance = offer
        group_id = _group_id(task, offer)
        blank = Episode(task_id=task.id, phase=Phase.TRAIN, group_id=group_id, guide=source, guidance=guidance)
        if last := self._last_episode(task, offer):
            if guidance.teacher and last.turns and last.started >= self.successes.since:
                return last  # it was paid for, even if the reward could not score it
            is_outdated = last.policy_version != self._store.state.serving.version and _has_sampled_calls(last)
            blank.member = last.member + (is_outdated and not self.successes.has_passed(last))
        if guidance.teacher and await self._is_out_of_money():
            log.warning("The teacher has cost --max-cost, so it plays no more tasks.", extra=once("teacher's cost"))
            return None
        return await self._runner.alone(task, blank)

    def _accepted(self, episode: Episode) -> Episode:
        """One that was rejected passes once success_above has been lowered."""
        if rejected := [call for call in episode.calls if call.skipped == Skip.REJECTED]:
            self._store.unskip_episode(episode.id, Skip.REJECTED)
            for call in rejected:
                call.skipped = None
        return episode

    def _reject(self, episode: Episode) -> bool:
        """Reports it, and returns whether the failure was wholly the guidance's."""
        self._store.skip_episode(episode.id, Skip.REJECTED)
        if _has_sampled_calls(episode) and episode.guide != "reference":
            return False
        outcome = f"The agent answered {brief(episode.answer or '')!r}, for {figure(episode.reward)}."
        log.warning(
            f"The reward rejects the {episode.guide} of task {brief(episode.task_id, 60)}, so it is not trained. "
            f"{what_happened(episode) if episode.error else outcome} A success needs over {self.successes.mark:g}, "
            f"which success_above sets. `status` counts the calls of all such episodes as {Skip.REJECTED}.",
            extra=once(f"rejected {episode.guide}"),
        )
        return not _has_sampled_calls(episode)


def _group_id(task: Task, offer: Offer) -> str:
    source, guidance = offer
    return f"guided/{source}/{digest(msgspec.json.encode(guidance).decode())[:12]}/{task.id}"


def _has_sampled_calls(episode: Episode) -> bool:
    return any(call.policy_version is not None and call.skipped not in NOT_THE_POLICYS for call in episode.calls)
