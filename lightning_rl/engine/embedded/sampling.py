"""Draws the next token of each sequence, and reports its log-probability as vLLM's processed mode does."""

import random
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_rl.engine.embedded.grammar import Constraint


@dataclass
class Sampler:
    rng: random.Random
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    top_logprobs: int = 0
    constraint: Constraint | None = None

    @property
    def plain(self) -> bool:
        """Whether the distribution depends on nothing but the context and the temperature."""
        penalised = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        truncated = self.top_p < 1 or self.top_k > 0 or self.min_p > 0
        return not (penalised or truncated or self.logit_bias or self.constraint)

    def adjust(self, logits: Tensor, tokens: list[int], prompt_length: int) -> None:
        """Applies, in place, everything that comes before the softmax."""
        if self.constraint:
            logits.masked_fill_(self.constraint.forbidden().to(logits.device), -torch.inf)
        for token, bias in self.logit_bias.items():
            logits[token] += bias
        if self.repetition_penalty != 1:
            seen = list(set(tokens))
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / self.repetition_penalty, values * self.repetition_penalty)
        if self.presence_penalty or self.frequency_penalty:
            for token, count in Counter(tokens[prompt_length:]).items():
                logits[token] -= self.presence_penalty + count * self.frequency_penalty
        if not self.temperature:
            return
        if self.temperature != 1:
            logits /= self.temperature
        floor = logits.new_tensor(-torch.inf)
        if self.min_p > 0:
            floor = logits.max() + logits.new_tensor(self.min_p).log()
        if self.top_k > 0:
            floor = floor.maximum(logits.topk(min(self.top_k, len(logits))).values[-1])
        if self.top_p < 1:
            ranked = logits[logits >= floor].sort(descending=True).values
            kept = int((ranked.softmax(0).cumsum(0) < self.top_p).sum())
            floor = ranked[min(kept, len(ranked) - 1)]
        if not self.plain:
            logits.masked_fill_(logits < floor, -torch.inf)


@dataclass
class Draw:
    token: int
    logprob: float
    alternatives: list[tuple[int, float]]


def draw(logits: Tensor, samplers: list[Sampler]) -> list[Draw]:
    """One token for each of the samplers that share these adjusted logits [vocabulary]. Nothing is sorted."""
    logprobs = logits.log_softmax(0)
    if samplers[0].temperature:
        cumulative = logprobs.exp().cumsum(0)
        # In (0, total], so that the search can never land on a token of no probability.
        points = cumulative.new_tensor([1 - sampler.rng.random() for sampler in samplers]) * cumulative[-1]
        tokens = torch.searchsorted(cumulative, points).tolist()
    else:
        tokens = [int(logits.max(0).indices)] * len(samplers)
    most = max(sampler.top_logprobs for sampler in samplers)
    best = logprobs.clamp(min=-9999.0).topk(min(most, len(logprobs))) if most else None
    alternatives = list(zip(best.indices.tolist(), best.values.tolist(), strict=True)) if best else []
    return [
        Draw(token, logprob, alternatives[: sampler.top_logprobs])
        for token, logprob, sampler in zip(tokens, logprobs[tokens].tolist(), samplers, strict=True)
    ]
