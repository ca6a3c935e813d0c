"""From episodes to samples, by calling the hooks."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from lightning_rl.config import CreditSettings
from lightning_rl.errors import InputError, RunError
from lightning_rl.hooks import Method
from lightning_rl.records import Advantages, Batch, Call, Episode, Json, Sample, Skip, Task, Totals


@dataclass
class Credited:
    """A batch after credit: every trainable call has an advantage, or a new reason to be skipped."""

    episodes: list[Episode] = field(default_factory=list)  # those that count in the loss, with their trainable calls
    advantages: Advantages = field(default_factory=dict)
    skips: dict[int, Skip] = field(default_factory=dict)
    recalled: Advantages = field(default_factory=dict)  # of earlier steps' calls, whose episodes are listed too
    wants_more: bool = False
    ignored_call_rewards: int = 0


class Credit:
    def __init__(
        self,
        settings: CreditSettings,
        tasks: Iterable[Task] = (),
        recall: Callable[[str], Episode | None] = lambda _: None,
    ) -> None:
        """`recall` finds an earlier step's episode, for a selection that trains it again."""
        self._settings, self._recall, self.tasks = settings, recall, {task.id: task.fields for task in tasks}
        self._selectors = [Method("select", name, settings.methods) for name in settings.selection]
        self.method = Method("credit", settings.credit, settings.methods)
        loss = Method("loss", settings.loss, settings.methods)
        self._needs_all_calls = bool(settings.learner.kl or loss.declares("NEEDS_ALL_CALLS"))
        self._average = settings.average or loss.declares("AVERAGE") or self.method.declares("AVERAGE") or "episode"
        for plugin in (self.method, *self._selectors):
            if settings.branches and plugin.declares("WITHOUT_BRANCHES"):
                raise InputError(f"The plugin {plugin.name!r} would misjudge branches. Leave out it, or --branches.")

    def assign(self, groups: list[list[Episode]], state: Json, step: int = 0, round: int = 1) -> Credited:
        """`state` holds each plugin's own, and is changed in place."""
        result = Credited()
        everything = [episode for group in groups for episode in group]
        trainable = {call.id: call for episode in everything for call in episode.calls if call.skipped is None}
        result.skips = dict.fromkeys(trainable, Skip.NO_REWARD)
        earlier: dict[str, Episode] = {}

        # Where rewards name agents, each agent is credited in a batch of its own.
        named = {each.agent for episode in everything for each in episode.rewards if not each.response_id} - {None}
        for agent in [None, *sorted(map(str, named))]:
            batch, whose = self._view(groups, agent, named), f"@{agent}" if agent else ""
            if not any(episode.calls for episode in batch.episodes):
                continue
            result.skips |= {call.id: Skip.NOT_SELECTED for episode in batch.episodes for call in episode.calls}
            for select in self._selectors:
                own = state.setdefault(f"select/{select.name}{whose}", {})
                batch = select(batch=batch, state=own, step=step, size=self._settings.batch_size, round=round)
                if not isinstance(batch, Batch):
                    raise RunError(f"The selection plugin {select.name!r} must return a Batch.")
                result.wants_more |= batch.wants_more
                for episode_id, advantage in batch.recalled.items():
                    if episode := self._recall(episode_id):
                        earlier[episode_id] = episode
                        result.recalled |= {call.id: advantage for call in _own(episode, agent, named)}
                batch = Batch([group for group in batch.groups if group], self.tasks)
            given = self.method(batch=batch, state=state.setdefault(f"credit/{self.method.name}{whose}", {})) or {}
            for call in (call for episode in batch.episodes for call in episode.calls):
                if not math.isfinite(given.get(call.id, math.nan)):
                    raise RunError(f"The credit method {self.method.name!r} gave no finite advantage for a call.")
                result.advantages[call.id] = float(given[call.id])
                del result.skips[call.id]

        for episode in [*everything, *earlier.values()]:
            if calls := [call for call in episode.calls if call.id in result.advantages or call.id in result.recalled]:
                result.episodes.append(replace(episode, calls=calls))
        if not self.method.declares("USES_CALL_REWARDS"):
            # A shaping plugin's rewards are also in the episode's own.
            rewards = (each for episode in everything for each in episode.rewards)
            result.ignored_call_rewards = sum(
                bool(each.response_id) and each.name not in self._settings.shaping for each in rewards
            )
        return result

    def _view(self, groups: list[list[Episode]], agent: str | None, named: set[str | None]) -> Batch:
        """The episodes that have a reward for this agent, with its trainable calls. None is all unnamed agents."""

        def view(episode: Episode) -> Episode:
            reward, calls = episode.total(self._settings.reward_weights, agent), _own(episode, agent, named)
            rewarded = [call for call in episode.calls if call.reward is not None]
            if rewarded and not self.method.declares("USES_CALL_REWARDS"):
                calls = [replace(call, reward=None) for call in calls]
            elif rewarded:
                calls = _passed_back(calls, [call for call in rewarded if call.skipped])
                if reward is None:  # then nothing is known about the calls after the last rewarded one
                    reward, calls = 0.0, [call for call in calls if call.index <= rewarded[-1].index]
            return replace(episode, reward=reward, calls=calls)

        # An episode that never called the model says nothing about the policy, so it has no vote.
        views = [[view(episode) for episode in group if episode.turns] for group in groups]
        scored = [[episode for episode in group if episode.reward is not None] for group in views]
        return Batch([group for group in scored if group], self.tasks)

    def samples(self, credited: Credited, version: int) -> tuple[list[Sample], Totals]:
        """The calls that the learner must compute, which are none if the batch has no signal."""
        advantages = credited.advantages | credited.recalled
        made = [[self.sample(call, version) for call in episode.calls] for episode in credited.episodes]
        lengths = [[sum(sample.loss_mask) for sample in own] for own in made]
        totals = Totals(len(made), len(advantages), sum(map(sum, lengths)))
        for place, (episode, own, sizes) in enumerate(zip(credited.episodes, made, lengths, strict=True)):
            for call, sample, size in zip(episode.calls, own, sizes, strict=True):
                divisors = {
                    "episode": sum(sizes) * totals.episodes,
                    "call": size * totals.calls,
                    "token": totals.tokens,
                    "constant": (self._settings.max_tokens or 1024) * totals.episodes,
                }
                sample.episode, sample.advantage = place, advantages[call.id]
                sample.weight = 1 / max(divisors[self._average], 1)
        needed = (sample for own in made for sample in own if sample.advantage or self._needs_all_calls)
        return [sample for sample in needed if any(sample.loss_mask)], totals

    def sample(self, call: Call, version: int) -> Sample:
        """The call as the learner sees it, without weight in the loss."""
        return Sample(
            prompt_ids=call.prompt_ids,
            response_ids=call.response_ids,
            logprobs=call.logprobs,
            temperature=call.sampling.get("temperature") or 1.0,  # greedy calls report unscaled log-probabilities
            constrained=call.constrained,
            fresh=call.policy_version == version,
            role=self._settings.role(call.agent) or self._settings.roles[0],
        )


def _own(episode: Episode, agent: str | None, named: set[str | None]) -> list[Call]:
    calls = (call for call in episode.calls if (call.agent == agent if agent else call.agent not in named))
    return [call for call in calls if call.skipped is None]


def _passed_back(calls: list[Call], untrained: list[Call]) -> list[Call]:
    """A reward for a call that is not trained goes to the last trained call before it."""
    calls = [replace(call) for call in calls]
    for source in untrained:
        if before := [call for call in calls if call.index < source.index]:
            before[-1].reward = (before[-1].reward or 0.0) + (source.reward or 0.0)
    return calls
