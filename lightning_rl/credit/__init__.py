"""From episodes to samples, by calling the hooks."""

import math
from dataclasses import dataclass, field

import msgspec

from lightning_rl.config import Settings
from lightning_rl.errors import RunError
from lightning_rl.hooks import Method
from lightning_rl.records import Advantages, Batch, Call, Episode, Json, Sample, Skip, Totals


@dataclass
class Credited:
    """A batch after credit: every trainable call has an advantage, or a new reason to be skipped."""

    episodes: list[Episode] = field(default_factory=list)  # those that count in the loss, with their trainable calls
    advantages: Advantages = field(default_factory=dict)
    skips: dict[int, Skip] = field(default_factory=dict)
    ignored_call_rewards: int = 0


class Credit:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._selectors = [Method("select", name, settings.methods) for name in settings.selection]
        self.method = Method("credit", settings.credit, settings.methods)
        loss = Method("loss", settings.loss, settings.methods)
        self._needs_all_calls = bool(settings.learner.kl) or loss.declares("NEEDS_ALL_CALLS")

    def assign(self, groups: list[list[Episode]], state: Json) -> Credited:
        """`state` holds each plugin's own, and is changed in place."""
        result = Credited()
        everything = [episode for group in groups for episode in group]
        trainable = {call.id: call for episode in everything for call in episode.calls if call.skipped is None}
        result.skips = dict.fromkeys(trainable, Skip.NO_REWARD)

        # Where rewards name agents, each agent is credited in a batch of its own.
        named = {each.agent for episode in everything for each in episode.rewards if not each.response_id} - {None}
        for agent in [None, *sorted(map(str, named))]:
            batch = self._view(groups, agent, named)
            result.skips |= {call.id: Skip.NOT_SELECTED for episode in batch.episodes for call in episode.calls}
            for select in self._selectors:
                batch = select(batch=batch, state=state.setdefault(f"select/{select.name}", {}))
            given = self.method(batch=batch, state=state.setdefault(f"credit/{self.method.name}", {})) or {}
            for call in (call for episode in batch.episodes for call in episode.calls):
                if not math.isfinite(given.get(call.id, math.nan)):
                    raise RunError(f"The credit method {self.method.name!r} gave no finite advantage for a call.")
                result.advantages[call.id] = float(given[call.id])
                del result.skips[call.id]

        for episode in everything:
            if calls := [call for call in episode.calls if call.id in result.advantages]:
                result.episodes.append(msgspec.structs.replace(episode, calls=calls))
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
            own = [call for call in episode.calls if (call.agent == agent if agent else call.agent not in named)]
            reward = episode.total(self._settings.reward_weights, agent)
            return msgspec.structs.replace(episode, reward=reward, calls=[call for call in own if call.skipped is None])

        # An episode that never called the model says nothing about the policy, so it has no vote.
        views = [[view(episode) for episode in group if episode.turns] for group in groups]
        scored = [[episode for episode in group if episode.reward is not None] for group in views]
        return Batch([group for group in scored if group])

    def samples(self, credited: Credited, version: int) -> tuple[list[Sample], Totals]:
        """The calls that the learner must compute, which are none if the batch has no signal."""
        samples, tokens = [], 0
        for place, episode in enumerate(credited.episodes):
            own = [self.sample(call, version) for call in episode.calls]
            chosen = sum(sum(sample.loss_mask) for sample in own)
            tokens += chosen
            for call, sample in zip(episode.calls, own, strict=True):
                sample.episode, sample.advantage = place, credited.advantages[call.id]
                sample.weight = 1 / (max(chosen, 1) * len(credited.episodes))
            samples += [
                sample for sample in own if (sample.advantage or self._needs_all_calls) and any(sample.loss_mask)
            ]
        return samples, Totals(len(credited.episodes), len(credited.advantages), tokens)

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
