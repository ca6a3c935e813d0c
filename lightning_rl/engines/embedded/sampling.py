"""Draws the next token of each sequence, and reports its log-probability as vLLM's processed mode does."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_rl.engines.embedded.grammar import Constraint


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
        if self.plain:
            return
        floor = logits.new_tensor(-torch.inf)
        if self.min_p > 0:
            floor = logits.max() + logits.new_tensor(self.min_p).log()
        if self.top_k > 0:
            floor = floor.maximum(logits.topk(min(self.top_k, len(logits))).values[-1])
        if self.top_p < 1:
            ranked = logits[logits >= floor].sort(descending=True).values
            kept = int((ranked.softmax(0).cumsum(0) < self.top_p).sum())
            floor = ranked[min(kept, len(ranked) - 1)]
        logits.masked_fill_(logits < floor, -torch.inf)


@dataclass
class Draw:
    token: int
    logprob: float
    alternatives: list[tuple[int, float]]


def draw(logits: Tensor, groups: list[list[Sampler]]) -> list[list[Draw]]:
    """One token for each sampler of the group that shares each row of adjusted logits. Nothing is sorted."""
    logprobs = logits.log_softmax(1)
    tokens = _chosen(logprobs, groups)
    most = min(max(sampler.top_logprobs for group in groups for sampler in group), logits.shape[1])
    alternatives: list[list[tuple[int, float]]] = [[] for _ in groups]
    if most:
        best = logprobs.clamp(min=-9999.0).topk(most)
        ranked = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        alternatives = [list(zip(*row, strict=True)) for row in ranked]
    rows = zip(groups, tokens.tolist(), logprobs.gather(1, tokens).tolist(), alternatives, strict=True)
    return [
        [Draw(ids[place], values[place], top[: sampler.top_logprobs]) for place, sampler in enumerate(group)]
        for group, ids, values, top in rows
    ]


def _chosen(logprobs: Tensor, groups: list[list[Sampler]]) -> Tensor:
    """[rows, the size of the largest group]. A smaller group's row is padded."""
    width, greedy = max(map(len, groups)), [not group[0].temperature for group in groups]
    if all(greedy):
        return logprobs.max(1, keepdim=True).indices.expand(-1, width)
    # Whole numbers add up exactly in any order. A GPU's running sum of floats can rise at a token of no probability.
    cumulative = logprobs.exp().mul_(2.0**52).long().cumsum_(1)
    totals = cumulative[:, -1].tolist()
    if min(totals) <= 0:
        raise FloatingPointError("The model's output is not finite. Try --dtype float32.")
    points = [
        [math.ceil(total * (1 - sampler.rng.random())) for sampler in group] + [1] * (width - len(group))
        for total, group in zip(totals, groups, strict=True)
    ]
    tokens = torch.searchsorted(cumulative, cumulative.new_tensor(points))
    if any(greedy):
        tokens[greedy] = logprobs[greedy].max(1, keepdim=True).indices
    return tokens
