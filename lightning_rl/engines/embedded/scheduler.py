"""Continuous batching: every step advances all sequences by a token, and new ones join between steps."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch

from lightning_rl.engines.embedded.cache import PrefixCache
from lightning_rl.engines.embedded.model import Adapter, CachedModel, Piece
from lightning_rl.engines.embedded.sampling import Draw, Sampler, draw
from lightning_rl.engines.modeling.vision import Placed

STEP_TOKENS = 1024
STEP_PAIRS = 2**23
"""Of a new token and a key. Deep in long prompts, a step takes fewer tokens, so that its masks stay small."""
MAX_RUNNING = 256
DRAWN_ROWS = 16
"""Rows of logits that are sampled together: a GPU is waited for seldom, and a CPU's cache still holds them."""


@dataclass(eq=False)
class Sequence:
    """One choice of a request: its prompt, then the tokens sampled so far."""

    tokens: list[int]
    adapter: Adapter | None
    sampler: Sampler
    on_token: Callable[[Draw], bool]  # returns whether to go on
    on_error: Callable[[Exception], None]
    images: list[Placed] = field(default_factory=list)
    path: list[int] = field(default_factory=list)  # the cache's slots for as many of the tokens as have one
    done: bool = False  # also set from outside, to cancel

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.digests = {each.start: each.image.digest for each in self.images}


class Scheduler:
    """Owns the model, on a thread of its own. Each step queues the next, so other work takes its turn between them."""

    def __init__(self, model: CachedModel) -> None:
        self._model = model
        self._cache = PrefixCache(model.capacity)
        self._sequences: list[Sequence] = []  # oldest first
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._step_is_queued = False
        self.computed_tokens = 0

    def submit(self, sequence: Sequence) -> None:
        self._thread.submit(self._admit, sequence)

    def between_steps(self, action: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._thread.submit(action, *arguments)

    def reset_cache(self) -> bool:
        """Forgets every prefix, unless sequences are running. Call it between steps."""
        if any(not sequence.done for sequence in self._sequences):
            return False
        self._sequences, self._cache = [], PrefixCache(self._model.capacity)
        return True

    def _admit(self, sequence: Sequence) -> None:
        self._sequences.append(sequence)
        if not self._step_is_queued:
            self._step_is_queued = True
            self._thread.submit(self._step_and_queue_next)

    def _step_and_queue_next(self) -> None:
        try:
            self._step()
        except Exception as error:
            logging.exception("A step failed")
            for sequence in self._sequences:
                sequence.done = True
                sequence.on_error(error)
            self.reset_cache()
        self._step_is_queued = bool(self._sequences)
        if self._step_is_queued:
            self._thread.submit(self._step_and_queue_next)

    @torch.inference_mode()
    def _step(self) -> None:
        for sequence in [sequence for sequence in self._sequences if sequence.done]:
            self._cache.touch(sequence.path)
            self._sequences.remove(sequence)
        running = self._make_room()
        pieces, budget, pairs = [], STEP_TOKENS, STEP_PAIRS
        for sequence in running:
            root = ("root", sequence.adapter.serial if sequence.adapter else None)
            limit = min(budget, max(1, pairs // len(sequence.tokens)))
            if new := self._cache.extend(root, sequence.path, sequence.tokens, limit, sequence.digests):
                tokens = sequence.tokens[: len(sequence.path)][-new:]
                pieces.append(Piece(sequence.adapter, tokens, sequence.path, sequence.images))
                budget -= new
                pairs -= new * len(sequence.path)
        if pieces:
            self._model.run(pieces)
            self.computed_tokens += STEP_TOKENS - budget
        if ready := [sequence for sequence in running if len(sequence.path) == len(sequence.tokens)]:
            self._sample(ready)

    def _make_room(self) -> list[Sequence]:
        """The oldest sequences that fit the cache together. The rest wait, and may lose their paths."""
        running = self._sequences[:MAX_RUNNING]
        if self._cache.free >= min(STEP_TOKENS, sum(len(s.tokens) - len(s.path) for s in running)):
            return running
        held: set[int] = set()
        missing = 0
        for place, sequence in enumerate(running):
            held.update(sequence.path)
            missing += len(sequence.tokens) - len(sequence.path)
            if len(held) + missing > self._cache.capacity:
                running = running[:place]
                break
        for sequence in self._sequences[len(running) :]:
            self._cache.touch(sequence.path)
            sequence.path = []
        self._cache.evict(max(STEP_TOKENS, self._cache.capacity // 8), [sequence.path for sequence in running])
        return running

    def _sample(self, ready: list[Sequence]) -> None:
        alike: dict[Hashable, list[Sequence]] = defaultdict(list)
        for sequence in ready:
            distribution = (sequence.path[-1], sequence.sampler.options.temperature)
            alike[distribution if sequence.sampler.is_plain else sequence].append(sequence)
        groups = list(alike.values())
        rows = self._model.logits([group[0].path[-1] for group in groups])
        for logits, (first, *_) in zip(rows, groups, strict=True):
            first.sampler.adjust(logits, first.tokens, first.prompt_length)
        draws: list[list[Draw]] = []
        for start in range(0, len(groups), DRAWN_ROWS):
            part = slice(start, start + DRAWN_ROWS)
            draws += draw(rows[part], [[sequence.sampler for sequence in group] for group in groups[part]])
        for sequence, drawn in zip(chain(*groups), chain(*draws), strict=True):
            sequence.tokens.append(drawn.token)
            if sequence.sampler.constraint:
                sequence.sampler.constraint.advance(drawn.token)
            try:
                if not sequence.on_token(drawn):
                    sequence.done = True
            except Exception as error:  # in reading one reply, which is no reason to end the others
                logging.exception("A reply failed")
                sequence.done = True
                sequence.on_error(error)
