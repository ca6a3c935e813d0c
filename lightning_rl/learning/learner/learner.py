"""Turns a batch of samples into the next version, by one update or several."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean
from typing import TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.config import WeightSettings
from lightning_rl.engines.modeling.vision import Vision
from lightning_rl.errors import RunError
from lightning_rl.learning.learner import checkpoints, ranks
from lightning_rl.learning.learner.calls import FULL_PACE, Description, Pace, StepFigures
from lightning_rl.learning.learner.distillation import Teacher
from lightning_rl.learning.learner.imitation import (
    IMITATION_RATE_FACTOR,
    SMALLEST_BATCH,
    imitated,
    imitation_batches,
    weighing_as_much,
)
from lightning_rl.learning.learner.loss import Loss, Measured
from lightning_rl.learning.learner.muon import Muon, lora_steps
from lightning_rl.learning.learner.packing import shares
from lightning_rl.learning.learner.passes import Passes
from lightning_rl.learning.learner.policy import Policy
from lightning_rl.records import PolicyVersion, Sample, Totals

T = TypeVar("T")
NO_CPU_MEMORY = re.compile("can't allocate memory|bad_alloc")
HALVINGS = 4
"""Of the token budget. If memory is still short, what fills it is the longest call's keys and values."""


def default_learning_rate(weights: str, width: int) -> float:
    """Adam moves every weight by about the rate, so a layer's output moves in proportion to its width."""
    return (4e-4 if weights == "lora" else 2e-5) * min(1.0, 576 / width)


def _set_rate(optimiser: Optimizer, rate: float) -> None:
    for group in optimiser.param_groups:
        group["lr"] = rate


class Learner:
    """Holds the policy and its optimiser, and trains them on samples, whether those were sampled or are imitated."""

    def __init__(
        self, settings: WeightSettings, run_dir: Path, version: PolicyVersion, in_memory: Path | None = None
    ) -> None:
        """A step puts full weights into the folder `in_memory`, if it is given, in place of saving a checkpoint."""
        self._in_memory = in_memory
        self._settings, self._run_dir, self._version = settings.learner, run_dir, version
        self._loss = Loss(settings)
        self._epochs: int = self._settings.epochs or self._loss.plugin.declares("EPOCHS") or 1
        self.policy = Policy(settings, run_dir, version)
        self.vision = Vision(self.policy.model, str(settings.model), settings.image_processor_kwargs)
        self._on_gpu = self.policy.device.type == "cuda"
        self._budget = self._settings.budget(self._on_gpu)
        self._least_budget = max(1, self._budget >> HALVINGS)
        self.longest_call: int | None = None  # of the calls that it trains, once memory has run out
        width = self.policy.model.config.get_text_config().hidden_size
        self._rate = self._settings.learning_rate or default_learning_rate(self._settings.weights, width)
        self._parameters: list[Tensor] = list(self.policy.parameters.values())
        groups = [{"params": kind} for kind in ranks.by_kind(self._parameters)]
        self._optimiser = torch.optim.AdamW(groups, self._rate, weight_decay=0.0, fused=True)
        steps = {} if self._settings.learning_rate else lora_steps(self.policy.model, self.policy.weight_size)
        self._muon = Muon(steps) if steps else None
        self._optimisers: list[Optimizer] = [each for each in (self._optimiser, self._muon) if each]
        if version.checkpoint:
            checkpoints.restore_optimisers(self.policy, self._optimisers, run_dir, version.checkpoint)

    def describe(self) -> Description:
        return {
            "device": self.policy.device.type,
            "dtype": str(self.policy.dtype).removeprefix("torch."),
            "vocabulary": self.policy.model.get_input_embeddings().num_embeddings,
            "context": getattr(self.policy.model.config.get_text_config(), "max_position_embeddings", None),
            "learning_rate": self._rate,
            "ranks": ranks.count(),
            "unpacked_reason": self.policy.unpacked_reason,
        }

    def step(
        self, samples: list[Sample], totals: Totals, number: int | None = None, pace: Pace = FULL_PACE
    ) -> tuple[PolicyVersion, StepFigures]:
        """Trains on the sampled calls, then imitates the others. Saves the next version, under `number` if given."""
        sampled = [each for each in samples if each.logprobs]
        to_imitate = [each for each in samples if not each.logprobs]
        parts = self._minibatches(sampled) if sampled else []
        _set_rate(self._optimiser, self._rate * pace.run)
        if len(parts) > 1:
            self._fix_old_logprobs(sampled)
        updates = [self.update(part, totals, len(parts) / self._epochs) for part in parts]
        imitations = [self.imitate(batch, pace) for batch in imitation_batches(to_imitate)]
        packed = sum(measured.tokens_packed for measured, _ in updates) // self._epochs
        packed += sum(measured.tokens_packed for measured, _ in imitations)
        updates += imitations
        (first, grad_norm), overall = updates[0], sum((measured for measured, _ in updates), Measured())
        figures: StepFigures = {
            "logprob_gap": fmean(overall.gaps) if overall.gaps else None,
            "drift": fmean(overall.drifts) if overall.drifts else None,
            "kl": fmean(first.divergences) if first.divergences else None,
            "masked": fmean(overall.outliers) if overall.outliers else None,
            "loss": overall.loss / len(updates),
            "tokens_packed": packed,
            "grad_norm": grad_norm,
            "updates": len(updates),
            "token_budget": self._budget,
        }
        if imitations:
            figures["imitation_loss"] = fmean(measured.loss for measured, _ in imitations)
        number = number or self._version.number + 1
        if self._in_memory:
            return self._become(checkpoints.put_in_memory(self.policy, self._in_memory, number)), figures
        return self.save(number), figures

    def save(self, number: int) -> PolicyVersion:
        return self._become(checkpoints.save(self.policy, self._optimisers, self._run_dir, number))

    def _become(self, version: PolicyVersion) -> PolicyVersion:
        before = self._version.number
        self._version = version if version.number == before + 1 else replace(version, parent=before)
        return self._version

    def checkpoint(self) -> None:
        checkpoints.save(self.policy, self._optimisers, self._run_dir, self._version.checkpoint)

    def move_to(self, device: torch.device) -> None:
        """The weights and the optimisers' state. Each tensor stays the same object, so whatever holds one follows."""
        states = (state for optimiser in self._optimisers for state in optimiser.state.values())
        for tensor in (*self.policy.tensors_to_move(), *(each for state in states for each in state.values())):
            tensor.data = tensor.data.to(device, copy=True)
        torch.cuda.empty_cache()

    def imitate(self, samples: list[Sample], pace: Pace = FULL_PACE) -> tuple[Measured, float]:
        """One update on the mean cross-entropy of the replies' tokens."""
        if self._muon:  # its updates are all of one size, which a few replies should not have
            _set_rate(self._muon, min(pace.run, pace.imitation) * min(1, len(samples) / SMALLEST_BATCH))
            return self.update(*imitated(samples), optimiser=self._muon)
        factor = 1 if self._settings.learning_rate else IMITATION_RATE_FACTOR
        _set_rate(self._optimiser, self._rate * pace.run * factor)
        return self.update(*imitated(samples))

    @torch.no_grad()
    def imitation_loss(self, samples: list[Sample]) -> float:
        return self.accumulate(*imitated(samples)).loss

    def _minibatches(self, samples: list[Sample]) -> list[list[Sample]]:
        """Runs of whole episodes, so that a group's calls still share their prefixes, in a new order each epoch."""
        episodes = sorted({sample.episode for sample in samples})
        count = min(self._settings.minibatches or self._loss.plugin.declares("MINIBATCHES") or 1, len(episodes))
        home = {episode: place * count // len(episodes) for place, episode in enumerate(episodes)}
        parts = [[sample for sample in samples if home[sample.episode] == part] for part in range(count)]
        random = Random(self._version.number)
        return [part for _ in range(self._epochs) for part in random.sample(parts, count)]

    def update(
        self, samples: list[Sample], totals: Totals, scale: float = 1.0, optimiser: Optimizer | None = None
    ) -> tuple[Measured, float]:
        """Moves the weights once, by `scale` times the samples' loss, and saves nothing. Gives the gradient's norm."""
        samples = [
            replace(each, weight=each.weight * scale, imitation_weights=[w * scale for w in each.imitation_weights])
            for each in samples
        ]
        measured = self.accumulate(samples, totals)
        ranks.sum_gradients(self._parameters)
        if not math.isfinite(norm := ranks.clip_gradients(self._parameters, self._settings.max_grad_norm)):
            raise RunError("The gradient is not finite, so the step was not applied. Try --dtype float32.")
        (optimiser or self._optimiser).step()
        self._optimiser.zero_grad()
        return measured, norm

    def _within_memory(self, samples: list[Sample], work: Callable[[list[Sample]], T]) -> list[T]:
        """Every rank's result of the work on the samples that fit. If one runs out of memory, the longest do not."""
        while True:
            fitting = [each for each in samples if not self.longest_call or each.length <= self.longest_call]
            budget_before = self._budget
            results = ranks.gathered(self._with_smaller_budgets(partial(work, fitting)))
            if None not in results:
                return [result for result in results if result is not None]
            self._budget = budget_before
            longest = max(sample.length for sample in fitting)
            if longest <= self._least_budget:
                raise RunError(
                    f"The learner ran out of memory on calls of only {longest:,} tokens. "
                    "Use a smaller model, --dtype bfloat16, or more GPUs."
                )
            self.longest_call = longest * 3 // 4

    def _with_smaller_budgets(self, work: Callable[[], T]) -> T | None:
        """Does the work, with half the token budget each time that it runs out of memory."""
        while True:
            self._optimiser.zero_grad()
            try:
                return work()
            except (RuntimeError, MemoryError) as error:  # leaving the handler frees what its traceback holds
                if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or NO_CPU_MEMORY.search(str(error))):
                    raise
            if self._settings.sharded:  # the other ranks are in the middle of a pass with this one
                raise RunError(
                    "The learner ran out of memory. Lower learner.token_budget or learner.max_call_tokens, "
                    "or give it more ranks."
                )
            torch.cuda.empty_cache()
            if self._budget <= self._least_budget:
                return None
            self._budget //= 2

    def _own_share(self, samples: list[Sample]) -> Iterator[tuple[str, list[Sample]]]:
        """This rank's calls, by role."""
        for role in sorted({sample.role for sample in samples}):
            yield role, shares([sample for sample in samples if sample.role == role], ranks.count())[ranks.index()]

    def _passes(self, role: str | None) -> Passes:
        acting = partial(self.policy.acting_as, role)
        return Passes(self.policy.model, self.policy.kernel, self._budget, acting, self._settings.sharded, self.vision)

    def _fix_old_logprobs(self, samples: list[Sample]) -> None:
        """Later updates need the probabilities from before the first."""
        places = {id(sample): place for place, sample in enumerate(samples)}

        def own_part(fitting: list[Sample]) -> dict[int, list[float]]:
            return {
                places[id(sample)]: logprobs
                for role, own in self._own_share(fitting)
                for sample, logprobs in zip(own, self._passes(role).logprobs(own), strict=True)
            }

        for found in self._within_memory(samples, own_part):
            for place, logprobs in found.items():
                samples[place].old_logprobs = logprobs

    def accumulate(self, samples: list[Sample], totals: Totals) -> Measured:
        """The batch's loss. Where gradient is enabled, the parameters get the batch's."""

        def own_part(fitting: list[Sample]) -> Measured:
            return self._accumulate_own(totals, weighing_as_much(fitting, samples))

        return sum(self._within_memory(samples, own_part), Measured())

    def read_by(self, teacher: Teacher, samples: list[Sample]) -> list[list[float]]:
        """Its log-probabilities. A call that does not fit has none, and is then not trained either."""
        places = {id(sample): place for place, sample in enumerate(samples)}

        def read(fitting: list[Sample]) -> dict[int, list[float]]:
            return dict(
                zip((places[id(each)] for each in fitting), teacher.logprobs(fitting, self._budget), strict=True)
            )

        found = self._within_memory(samples, read)[0]
        return [found.get(place, []) for place in range(len(samples))]

    def _accumulate_own(self, totals: Totals, samples: list[Sample]) -> Measured:
        measured, stated = Measured(), self._settings.gradient_checkpointing
        for role, own in self._own_share(samples):
            base = {}
            if self._settings.kl:
                sampled = [sample for sample in own if sample.logprobs]
                with self.policy.at_the_start(role) as reference:
                    base = dict(zip(map(id, sampled), self._passes(reference).logprobs(sampled), strict=True))
            has_long_row = not self.policy.kernel and any(sample.length > self._budget for sample in own)
            by_default = self._on_gpu or self._settings.sharded or has_long_row
            self.policy.checkpoint_layers(by_default if stated is None else stated)
            for part in self._passes(role).over(own):
                loss = self._loss.of(self.policy.model, part, totals, base, measured)
                if torch.is_grad_enabled():
                    part.backward(loss)
                measured.loss += loss.item()
                measured.tokens_packed += part.size
                del part, loss  # before the next pass takes its memory
        return measured

    def score(self, sample: Sample, role: str | None) -> list[float]:
        """The learner's own log-probabilities for one call."""
        return self._passes(role).logprobs([sample])[0]
