"""The loss on the calls of one pass, and what is measured along the way."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_rl.config import WeightSettings
from lightning_rl.hooks import Method
from lightning_rl.learning.learner.logprobs import sampled_logprobs
from lightning_rl.learning.learner.passes import Pass
from lightning_rl.records import Sample, Tokens, Totals

USUAL_RATIOS = (0.5, 5.0)
"""Of the learner's probability of a token to the engine's. A token outside them is an outlier."""


@dataclass
class Measured:
    """What the passes of an update have shown. The lists have an entry per sampled token."""

    loss: float = 0.0
    tokens_packed: int = 0
    gaps: list[float] = field(default_factory=list)  # between our log-probabilities and the engine's, on fresh calls
    drifts: list[float] = field(default_factory=list)  # the same, on calls that an older version sampled
    divergences: list[float] = field(default_factory=list)  # from the base model
    outliers: list[bool] = field(default_factory=list)

    def __add__(self, other: "Measured") -> "Measured":
        return Measured(**{name: value + getattr(other, name) for name, value in vars(self).items()})


class Loss:
    """Cross-entropy on the tokens that are imitated, plus the loss plugin and the KL term on those sampled."""

    def __init__(self, settings: WeightSettings) -> None:
        self._settings, self.plugin = settings.learner, Method("loss", settings.loss, settings.methods)

    def of(self, model: Any, part: Pass, totals: Totals, base: dict[int, list[float]], measured: Measured) -> Tensor:
        """For a KL term, `base` has the base model's log-probabilities, by the `id` of each sampled call."""
        calls, with_entropy = part.samples, bool(self.plugin.declares("NEEDS_ENTROPY"))
        logprobs, entropies = sampled_logprobs(model, calls, part.hidden, part.predictors, with_entropy)
        loss = logprobs.new_zeros(())
        for call, own in zip(calls, logprobs.split([len(call.response_ids) for call in calls]), strict=True):
            if call.imitation_weights:
                loss = loss - own @ own.new_tensor(call.imitation_weights)
        if not (sampled := [call for call in calls if call.logprobs]):
            return loss
        kept = _per_token(calls, lambda call: bool(call.logprobs)).to(logprobs.device)
        tokens = _tokens(sampled, logprobs[kept], None if entropies is None else entropies[kept], totals)
        gaps = (tokens.old_logprobs - tokens.sampler_logprobs).abs().cpu()
        measured.gaps += gaps[_per_token(sampled, lambda call: call.fresh and not call.constrained)].tolist()
        measured.drifts += gaps[_per_token(sampled, lambda call: not (call.fresh or call.constrained))].tolist()
        if self._settings.mask_outliers:
            ratios = (tokens.old_logprobs - tokens.sampler_logprobs).exp()
            is_usual = (ratios >= USUAL_RATIOS[0]) & (ratios <= USUAL_RATIOS[1])
            measured.outliers += (~is_usual).tolist()
            tokens = dataclasses.replace(
                tokens, advantages=tokens.advantages * is_usual, weights=tokens.weights * is_usual
            )
        loss = loss + self.plugin(tokens=tokens)
        if base:
            theirs = logprobs.new_tensor([value for call in sampled for value in base[id(call)]])
            difference = (theirs - tokens.logprobs).clamp(max=20)
            divergence = difference.exp() - difference - 1
            measured.divergences += divergence.tolist()
            loss = loss + self._settings.kl * (divergence * tokens.weights).sum()
        return loss


def _per_token(calls: list[Sample], read: Callable[[Sample], Any]) -> Tensor:
    lengths = torch.tensor([len(call.response_ids) for call in calls])
    return torch.tensor([read(call) for call in calls]).repeat_interleave(lengths)


def _tokens(calls: list[Sample], logprobs: Tensor, entropies: Tensor | None, totals: Totals) -> Tokens:
    """What the loss plugin is shown of these sampled calls."""

    def joined(read: Callable[[Sample], list[Any]]) -> Tensor:
        return logprobs.new_tensor([value for call in calls for value in read(call)])

    old = joined(lambda call: call.old_logprobs or []) if calls[0].old_logprobs else logprobs.detach()
    constrained = _per_token(calls, lambda call: call.constrained).to(logprobs.device)
    return Tokens(
        logprobs=logprobs,
        old_logprobs=old,
        # A grammar's mask is in the engine's figures and unknown here, so those calls get no correction.
        sampler_logprobs=torch.where(constrained, old, joined(lambda call: call.logprobs)),
        advantages=joined(lambda call: call.advantages),
        weights=joined(lambda call: call.policy_weights),
        calls=torch.repeat_interleave(torch.tensor([len(call.response_ids) for call in calls])).to(logprobs.device),
        episodes=_per_token(calls, lambda call: call.episode).to(logprobs.device),
        totals=totals,
        entropy=entropies,
    )
