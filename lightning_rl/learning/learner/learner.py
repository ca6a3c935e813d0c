"""Turns a batch of samples into the next version, by one update or several."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor

from lightning_rl.config import WeightSettings
from lightning_rl.errors import RunError
from lightning_rl.hooks import Method
from lightning_rl.learning.learner import checkpoints, ranks
from lightning_rl.learning.learner.calls import Description, StepFigures
from lightning_rl.learning.learner.imitation import IMITATION_RATE_FACTOR, imitated, imitation_batches
from lightning_rl.learning.learner.logprobs import sampled_logprobs
from lightning_rl.learning.learner.packing import Tree, pack, shares
from lightning_rl.learning.learner.policy import Policy
from lightning_rl.records import PolicyVersion, Sample, Tokens, Totals

T = TypeVar("T")
USUAL_RATIOS = (0.5, 5.0)
"""Of the learner's probability of a token to the engine's. A token outside them is an outlier."""


def default_learning_rate(weights: str, width: int) -> float:
    """Adam moves every weight by about the rate, so a layer's output moves in proportion to its width."""
    return (4e-4 if weights == "lora" else 2e-5) * min(1.0, 576 / width)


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


class Learner:
    """Holds the policy and its optimiser, and trains them on samples, whether those were sampled or are imitated."""

    def __init__(self, settings: WeightSettings, run_dir: Path, version: PolicyVersion) -> None:
        self._settings, self._run_dir, self._version = settings.learner, run_dir, version
        self._loss = Method("loss", settings.loss, settings.methods)
        self._epochs: int = self._settings.epochs or self._loss.declares("EPOCHS") or 1
        self.policy = Policy(settings, run_dir, version)
        self._branching = self.policy.unpacked_reason is None
        self._on_gpu = self.policy.device.type == "cuda"
        self._budget = self._settings.budget(self._on_gpu)
        width = self.policy.model.config.get_text_config().hidden_size
        self._rate = self._settings.learning_rate or default_learning_rate(self._settings.weights, width)
        self._parameters: list[Tensor] = list(self.policy.parameters.values())
        groups = [{"params": kind} for kind in ranks.by_kind(self._parameters)]
        self._optimiser = torch.optim.AdamW(groups, self._rate, weight_decay=0.0, fused=True)
        if version.number:
            checkpoints.restore_optimiser(self.policy, self._optimiser, run_dir, version.number)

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
        self, samples: list[Sample], totals: Totals, number: int | None = None, pace: float = 1.0
    ) -> tuple[PolicyVersion, StepFigures]:
        """Trains on the sampled calls, then imitates the others. Saves the next version, under `number` if given."""
        samples, shown = ([each for each in samples if bool(each.logprobs) == kind] for kind in (True, False))
        parts = self._minibatches(samples) if samples else []
        self._set_rate(pace)
        if len(parts) > 1:
            self._within_memory(samples, lambda: self._fix_old_logprobs(samples))
        updates = [self.update(part, totals, len(parts) / self._epochs) for part in parts]
        imitations = [self.imitate(batch, pace) for batch in imitation_batches(shown)]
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
        return self.save(number or self._version.number + 1), figures

    def save(self, number: int) -> PolicyVersion:
        saved, before = checkpoints.save(self.policy, self._optimiser, self._run_dir, number), self._version.number
        self._version = saved if number == before + 1 else replace(saved, parent=before)
        return self._version

    def imitate(self, samples: list[Sample], pace: float = 1.0) -> tuple[Measured, float]:
        """One update on the mean cross-entropy of the replies' tokens."""
        self._set_rate(pace * (1 if self._settings.learning_rate else IMITATION_RATE_FACTOR))
        return self.update(*imitated(samples))

    @torch.no_grad()
    def imitation_loss(self, samples: list[Sample]) -> float:
        (weighted, totals), unused = imitated(samples), Measured()
        return sum(ranks.gathered(sum(self._tree_loss(tree, totals, unused).item() for tree in self._trees(weighted))))

    def _set_rate(self, factor: float) -> None:
        for group in self._optimiser.param_groups:
            group["lr"] = self._rate * factor

    def _minibatches(self, samples: list[Sample]) -> list[list[Sample]]:
        """Runs of whole episodes, so that a group's calls still share their prefixes, in a new order each epoch."""
        episodes = sorted({sample.episode for sample in samples})
        count = min(self._settings.minibatches or self._loss.declares("MINIBATCHES") or 1, len(episodes))
        home = {episode: place * count // len(episodes) for place, episode in enumerate(episodes)}
        parts = [[sample for sample in samples if home[sample.episode] == part] for part in range(count)]
        random = Random(self._version.number)
        return [part for _ in range(self._epochs) for part in random.sample(parts, count)]

    def update(self, samples: list[Sample], totals: Totals, scale: float = 1.0) -> tuple[Measured, float]:
        """Moves the weights once, by `scale` times the samples' loss, and saves nothing. Gives the gradient's norm."""
        samples = [
            replace(each, weight=each.weight * scale, imitation_weights=[w * scale for w in each.imitation_weights])
            for each in samples
        ]
        measured = self._within_memory(samples, lambda: self.accumulate(samples, totals))
        ranks.sum_gradients(self._parameters)
        if not math.isfinite(norm := ranks.clip_gradients(self._parameters, self._settings.max_grad_norm)):
            raise RunError("The gradient is not finite, so the step was not applied. Try --dtype float32.")
        self._optimiser.step()
        self._optimiser.zero_grad()
        return measured, norm

    def _within_memory(self, samples: list[Sample], work: Callable[[], T]) -> T:
        """Does the work, with half the token budget each time that it runs out of memory."""
        while True:
            self._optimiser.zero_grad()
            try:
                return work()
            except torch.OutOfMemoryError:
                pass  # leaving the handler frees the tensors that its traceback holds
            longest = max(len(sample.prompt_ids) + len(sample.response_ids) for sample in samples)
            if self._settings.sharded:  # the other ranks are in the middle of a pass with this one
                raise RunError("The learner ran out of memory. Lower learner.token_budget, or give it more ranks.")
            if self._budget < longest:
                raise RunError(
                    f"The learner ran out of memory on a single call of {longest:,} tokens. "
                    "Lower --max-context or --max-tokens, or use a smaller model."
                )
            self._budget //= 2
            torch.cuda.empty_cache()

    def _trees(self, samples: list[Sample]) -> Iterator[Tree]:
        """This rank's share, in trees of one role each."""
        sharded = self._settings.sharded
        for role in sorted({sample.role for sample in samples}):
            own = shares([sample for sample in samples if sample.role == role], ranks.count())[ranks.index()]
            trees = pack(own, self._budget, self._branching, trunks=not sharded)
            # Under FSDP the others need this rank's shards, so it makes as many passes as they, if need be for nothing.
            for _ in range(max(ranks.gathered(len(trees))) - len(trees) if sharded else 0):
                trees += pack([Sample(prompt_ids=[0], response_ids=[0], role=role)], 1)
                trees[-1].computed = 0
            yield from trees

    def _logprobs(self, tree: Tree, role: str | None, with_entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        with self.policy.acting_as(role):
            return sampled_logprobs(self.policy.model, tree, self._branching, with_entropy)

    @torch.no_grad()
    def _fix_old_logprobs(self, samples: list[Sample]) -> None:
        """Later updates need the probabilities from before the first."""
        found: dict[int, list[float]] = {}
        for tree in self._trees(samples):
            values = iter(self._logprobs(tree, tree.samples[0].role)[0].tolist())
            found |= {id(sample): [next(values) for _ in sample.response_ids] for sample in tree.samples}
        for sample, *by_rank in zip(samples, *ranks.gathered([found.get(id(each)) for each in samples]), strict=True):
            sample.old_logprobs = next(filter(None, by_rank), None)

    def accumulate(self, samples: list[Sample], totals: Totals) -> Measured:
        """Adds the batch's gradient to the parameters, a tree at a time."""
        measured = Measured()
        for tree in self._trees(samples):
            loss = self._tree_loss(tree, totals, measured)
            loss.backward()
            measured.loss += loss.item()
            measured.tokens_packed += tree.computed
        return sum(ranks.gathered(measured), Measured())

    def _tree_loss(self, tree: Tree, totals: Totals, measured: Measured) -> Tensor:
        """Cross-entropy on the tokens that are imitated, plus the loss plugin and the KL term on those sampled."""
        calls, wanted = tree.samples, self._settings.gradient_checkpointing
        with torch.no_grad():
            base = self._logprobs(tree, None)[0] if self._settings.kl else None
        usual = self._on_gpu or self._settings.sharded or len(tree.tokens) > self._budget
        self.policy.checkpoint_layers(usual if wanted is None else wanted)
        logprobs, entropies = self._logprobs(tree, calls[0].role, bool(self._loss.declares("NEEDS_ENTROPY")))
        loss = logprobs[:0].sum()  # zero, but with a backward pass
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
        loss = loss + self._loss(tokens=tokens)
        if base is not None:
            difference = (base[kept] - tokens.logprobs).clamp(max=20)
            divergence = difference.exp() - difference - 1
            measured.divergences += divergence.tolist()
            loss = loss + self._settings.kl * (divergence * tokens.weights).sum()
        return loss

    @torch.no_grad()
    def score(self, sample: Sample, role: str | None) -> list[float]:
        """The learner's own log-probabilities for one call."""
        return self._logprobs(pack([sample], self._budget)[0], role)[0].tolist()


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
