"""Draws the next token of each sequence, and reports its log-probability as vLLM's processed mode does."""

import math
import random
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from lightning_rl.engines.embedded.grammar import Constraint


class Options(BaseModel):
    """The request's fields that shape sampling. Others are ignored, as vLLM ignores them."""

    n: int = Field(1, ge=1, le=128)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[int, float] = {}
    top_logprobs: int = Field(0, ge=0, le=20)


@dataclass
class Sampler:
    """How one sequence's tokens are chosen."""

    rng: random.Random
    options: Options
    constraint: Constraint | None = None

    @cached_property
    def is_plain(self) -> bool:
        """Whether the distribution depends on nothing but the context and the temperature."""
        options = self.options
        penalised = options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        truncated = options.top_p < 1 or options.top_k > 0 or options.min_p > 0
        return not (penalised or truncated or options.logit_bias or self.constraint)

    def adjust(self, logits: Tensor, tokens: list[int], prompt_length: int) -> None:
        """Applies, in place, everything that comes before the softmax."""
        options = self.options
        if self.constraint:
            logits.masked_fill_(self.constraint.forbidden().to(logits.device), -torch.inf)
        for token, bias in options.logit_bias.items():
            logits[token] += bias
        if (penalty := options.repetition_penalty) != 1:
            seen = list(set(tokens))
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if options.presence_penalty or options.frequency_penalty:
            for token, count in Counter(tokens[prompt_length:]).items():
                logits[token] -= options.presence_penalty + count * options.frequency_penalty
        if options.temperature not in (0, 1):
            logits /= options.temperature
        if self.is_plain or not options.temperature:
            return
        floor = logits.new_tensor(-torch.inf)
        if options.min_p > 0:
            floor = logits.max() + logits.new_tensor(options.min_p).log()
        if options.top_k > 0:
            floor = floor.maximum(logits.topk(min(options.top_k, len(logits))).values[-1])
        if options.top_p < 1:
            ranked = logits[logits >= floor].sort(descending=True).values
            kept = int((ranked.softmax(0).cumsum(0) < options.top_p).sum())
            floor = ranked[min(kept, len(ranked) - 1)]
        logits.masked_fill_(logits < floor, -torch.inf)


@dataclass
class Draw:
    """A sampled token, with the likeliest tokens and their log-probabilities if those were asked for."""

    token: int
    logprob: float
    alternatives: list[tuple[int, float]]


def draw(logits: Tensor, groups: list[list[Sampler]]) -> list[list[Draw]]:
    """One token for each sampler of the group that shares each row of adjusted logits. Nothing is sorted."""
    logprobs = logits.log_softmax(1)
    tokens = _chosen(logprobs, groups)
    most = min(max(sampler.options.top_logprobs for group in groups for sampler in group), logits.shape[1])
    alternatives: list[list[tuple[int, float]]] = [[] for _ in groups]
    if most:
        best = logprobs.clamp(min=-9999.0).topk(most)
        ranked = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        alternatives = [list(zip(*row, strict=True)) for row in ranked]
    rows = zip(groups, tokens.tolist(), logprobs.gather(1, tokens).tolist(), alternatives, strict=True)
    return [
        [Draw(ids[place], values[place], top[: sampler.options.top_logprobs]) for place, sampler in enumerate(group)]
        for group, ids, values, top in rows
    ]


def _chosen(logprobs: Tensor, groups: list[list[Sampler]]) -> Tensor:
    """[rows, the size of the largest group]. A smaller group's row is padded."""
    width, greedy = max(map(len, groups)), [not group[0].options.temperature for group in groups]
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
