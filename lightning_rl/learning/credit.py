"""From episodes to samples, by calling the hooks."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from lightning_rl.config import CreditSettings
from lightning_rl.errors import InputError, RunError
from lightning_rl.hooks import Method
from lightning_rl.ids import shared_prompt
from lightning_rl.images import images_in
from lightning_rl.records import Advantages, Batch, Call, Episode, Json, Reward, Sample, Skip, Task, Totals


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
    """Shows scored episodes to the selection and credit plugins, and makes the learner's samples of their answer."""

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
        self._uses_call_rewards = bool(self.method.declares("USES_CALL_REWARDS"))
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
        result.skips = {call.id: Skip.NO_REWARD for each in everything for call in each.calls if call.skipped is None}
        choices = {turn[0].id: [call.id for call in turn] for episode in everything for turn in self._turns(episode)}
        earlier: dict[str, Episode] = {}

        named = named_agents(everything)
        for agent in [None, *named]:  # each in a batch of its own
            # An episode that never called the model says nothing about the policy, so it has no vote.
            views = [[self._view(episode, agent, named) for episode in group if episode.turns] for group in groups]
            batch = self._batch([episode for episode in group if episode.reward is not None] for group in views)
            if not (shown := [call for episode in batch.episodes for call in episode.calls]):
                continue
            result.skips |= {choice: Skip.NOT_SELECTED for call in shown for choice in choices[call.id]}
            whose = f"@{agent}" if agent else ""
            for select in self._selectors:
                own = state.setdefault(f"select/{select.name}{whose}", {})
                batch = select(batch=batch, state=own, step=step, size=self._settings.batch_size, round=round)
                if not isinstance(batch, Batch):
                    raise RunError(f"The selection plugin {select.name!r} must return a Batch.")
                result.wants_more |= batch.wants_more
                for episode_id, advantage in batch.recalled.items():
                    if episode := self._recall(episode_id):
                        earlier[episode_id] = episode
                        calls = calls_of(episode, agent, named)
                        result.recalled |= {call.id: advantage for call in calls if call.skipped is None}
                batch = self._batch(batch.groups)
            given = self.method(batch=batch, state=state.setdefault(f"credit/{self.method.name}{whose}", {})) or {}
            for call in (call for episode in batch.episodes for call in episode.calls):
                if not math.isfinite(given.get(call.id, math.nan)):
                    raise RunError(f"The credit method {self.method.name!r} gave no finite advantage for a call.")
                for choice in choices[call.id]:
                    result.advantages[choice] = float(given[call.id])
                    del result.skips[choice]

        for episode in [*everything, *earlier.values()]:
            if calls := [call for call in episode.calls if call.id in result.advantages or call.id in result.recalled]:
                result.episodes.append(replace(episode, calls=calls))
        if not self._uses_call_rewards:
            result.ignored_call_rewards = sum(map(_count_unsummed_call_rewards, everything))
        return result

    def _batch(self, groups: Iterable[list[Episode]]) -> Batch:
        return Batch([group for group in groups if group], self.tasks)

    def _turns(self, episode: Episode) -> list[list[Call]]:
        """Each turn's calls. The choices of a request share its reward, so where that counts they are one turn."""
        turns: dict[str | int, list[Call]] = defaultdict(list)
        for call in episode.calls:
            turns[call.response_id if self._uses_call_rewards else call.id].append(call)
        return [[call for call in turn if call.skipped is None] or turn for turn in turns.values()]

    def _view(self, episode: Episode, agent: str | None, named: list[str]) -> Episode:
        """The episode as plugins see it for this agent: its reward, and a trainable call for each of its turns."""
        own = {call.id for call in calls_of(episode, agent, named)}
        calls: list[Call] = []
        rated: int | None = None  # how many of them come no later than the last call with a reward
        for call, *_ in self._turns(episode):
            if call.skipped is None and call.id in own:
                calls.append(replace(call, reward=call.reward if self._uses_call_rewards else None))
            if call.reward is not None and self._uses_call_rewards:
                rated = len(calls)
                if call.skipped and calls:  # its reward goes to the last trained call before it
                    calls[-1].reward = (calls[-1].reward or 0.0) + call.reward
        if rated is None:
            return replace(episode, reward=episode.total(self._settings.reward_weights, agent), calls=calls)
        episode = replace(episode, rewards=[each for each in episode.rewards if not _sums_call_rewards(each, episode)])
        reward = episode.total(self._settings.reward_weights, agent)
        # With no reward for the whole, nothing is known about the calls after the last one that has its own.
        return replace(episode, reward=reward or 0.0, calls=calls[:rated] if reward is None else calls)

    def samples(self, credited: Credited, version: int, distilled: Container[int] = ()) -> tuple[list[Sample], Totals]:
        """The calls that the learner must compute: those with signal, and those of the episodes at `distilled`."""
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
        every = (sample for own in made for sample in own)
        needed = (
            sample for sample in every if sample.advantage or self._needs_all_calls or sample.episode in distilled
        )
        return [sample for sample in needed if any(sample.loss_mask)], totals

    def sample(self, call: Call, version: int) -> Sample:
        """The call as the learner sees it, without weight in the loss."""
        return Sample(
            prompt_ids=shared_prompt(call),
            response_ids=call.response_ids,
            logprobs=call.logprobs,
            temperature=call.sampling.get("temperature") or 1.0,  # greedy calls report unscaled log-probabilities
            constrained=call.constrained,
            fresh=call.policy_version == version,
            role=self._settings.role(call.agent) or self._settings.roles[0],
            images=images_in(call.messages),
        )


def named_agents(episodes: list[Episode]) -> list[str]:
    """Those that have rewards of their own, and so are judged apart from the rest of the team."""
    return sorted(
        {each.agent for episode in episodes for each in episode.rewards if each.agent and not each.response_id}
    )


def calls_of(episode: Episode, agent: str | None, named: list[str]) -> list[Call]:
    """None stands for all the agents that are not named."""
    return [call for call in episode.calls if (call.agent if call.agent in named else None) == agent]


def _count_unsummed_call_rewards(episode: Episode) -> int:
    """Those that no reward for the whole episode repeats."""
    summed = {each.name for each in episode.rewards if _sums_call_rewards(each, episode)}
    return sum(each.name not in summed for each in episode.rewards if each.response_id)


def _sums_call_rewards(reward: Reward, episode: Episode) -> bool:
    """Whether a shaping plugin gave it to repeat what it gave to calls, for the methods that ignore those."""
    parts = (each.value for each in episode.rewards if each.name == reward.name and each.response_id)
    return reward.shaped and not reward.response_id and math.isclose(reward.value, sum(parts), abs_tol=1e-12)
