"""Turns a batch of samples into the next version, by one update or several."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor

from lightning_rl.config import Settings
from lightning_rl.errors import RunError
from lightning_rl.hooks import Method
from lightning_rl.learning.learner import checkpoints, ranks
from lightning_rl.learning.learner.logprobs import sampled_logprobs
from lightning_rl.learning.learner.packing import Tree, pack, shares
from lightning_rl.learning.learner.policy import Policy
from lightning_rl.records import Json, PolicyVersion, Sample, Tokens, Totals

T = TypeVar("T")
_MEANS = ("logprob_gap", "drift", "kl")
_IDLE = [Sample(prompt_ids=[0], response_ids=[0], logprobs=[0.0])]
"""What a rank computes, for no gradient, while the others need its shards."""


def default_learning_rate(weights: str, width: int) -> float:
    """Adam moves every weight by about the rate, so a layer's output moves in proportion to its width."""
    return (4e-4 if weights == "lora" else 2e-5) * min(1.0, 576 / width)


class Learner:
    def __init__(self, settings: Settings, run_dir: Path, version: PolicyVersion) -> None:
        self._settings, self._run_dir, self._version = settings.learner, run_dir, version
        self._loss = Method("loss", settings.loss, settings.methods)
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

    def describe(self) -> Json:
        return {
            "device": self.policy.device.type,
            "dtype": str(self.policy.dtype).removeprefix("torch."),
            "vocabulary": self.policy.model.get_input_embeddings().num_embeddings,
            "learning_rate": self._rate,
            "ranks": ranks.count(),
            "unpacked_reason": self.policy.unpacked_reason,
        }

    def step(self, samples: list[Sample], totals: Totals, number: int | None = None) -> tuple[PolicyVersion, Json]:
        """Trains on the samples and saves the next version, which has this number if one is given."""
        parts = self._minibatches(samples)
        before = self._fitting(samples, lambda: self._fix_old_logprobs(samples)) if len(parts) > 1 else {}
        updates = [self._update(part, len(parts) / self._epochs, totals) for part in parts]
        figures = updates[0] | before
        packed = sum(update["tokens_packed"] for update in updates) // self._epochs
        figures |= {"tokens_packed": packed, "loss": fmean(update["loss"] for update in updates)}
        figures |= {"updates": len(updates), "token_budget": self._budget}
        following = self._version.number + 1
        saved = checkpoints.save(self.policy, self._optimiser, self._run_dir, number or following)
        self._version = saved if saved.number == following else replace(saved, parent=self._version.number)
        return self._version, figures

    @property
    def _epochs(self) -> int:
        return self._settings.epochs or self._loss.declares("EPOCHS") or 1

    def _minibatches(self, samples: list[Sample]) -> list[list[Sample]]:
        """Runs of whole episodes, so that a group's calls still share their prefixes, in a new order each epoch."""
        episodes = sorted({sample.episode for sample in samples})
        count = min(self._settings.minibatches or self._loss.declares("MINIBATCHES") or 1, len(episodes))
        home = {episode: place * count // len(episodes) for place, episode in enumerate(episodes)}
        parts = [[sample for sample in samples if home[sample.episode] == part] for part in range(count)]
        random = Random(self._version.number)
        return [part for _ in range(self._epochs) for part in random.sample(parts, count)]

    def _update(self, samples: list[Sample], scale: float, totals: Totals) -> Json:
        samples = [replace(sample, weight=sample.weight * scale) for sample in samples]
        figures = self._fitting(samples, lambda: self.accumulate(samples, totals))
        ranks.sum_gradients(self._parameters)
        if not math.isfinite(norm := ranks.clip_gradients(self._parameters, self._settings.max_grad_norm)):
            raise RunError("The gradient is not finite, so the step was not applied. Try --dtype float32.")
        self._optimiser.step()
        self._optimiser.zero_grad()
        return figures | {"grad_norm": norm}

    def _fitting(self, samples: list[Sample], work: Callable[[], T]) -> T:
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

    def _trees(self, samples: list[Sample]) -> Iterator[tuple[str, Tree, list[Sample]]]:
        """This rank's share. Under FSDP every rank must make the same passes, one for each tree."""
        sharded = self._settings.sharded
        for role in sorted({sample.role for sample in samples}):
            own = shares([sample for sample in samples if sample.role == role], ranks.count())[ranks.own()]
            trees = pack(own, self._budget, self._branching, trunks=not sharded)
            idle = max(ranks.gathered(len(trees))) - len(trees) if sharded else 0
            yield from ((role, tree, own) for tree in trees)
            yield from ((role, pack(_IDLE, 1)[0], _IDLE) for _ in range(idle))

    @torch.no_grad()
    def _fix_old_logprobs(self, samples: list[Sample]) -> Json:
        """Later updates need the probabilities from before the first. Returns their distance from the engine's."""
        places, found = {id(sample): place for place, sample in enumerate(samples)}, {}
        for role, tree, own in self._trees(samples):
            with self.policy.playing(role):
                values = iter(sampled_logprobs(self.policy.model, tree, own, self._branching)[0].tolist())
            if own is _IDLE:
                continue
            for sample in (own[place] for place in tree.samples):
                found[places[id(sample)]] = [next(values) for _ in sample.response_ids]
        for place, logprobs in (pair for part in ranks.gathered(found) for pair in part.items()):
            samples[place].old_logprobs = logprobs
        seen: dict[str, list[float]] = {"logprob_gap": [], "drift": []}
        for sample in (sample for sample in samples if not sample.constrained):
            pairs = zip(sample.old_logprobs or [], sample.logprobs, strict=True)
            seen["logprob_gap" if sample.fresh else "drift"] += [abs(ours - theirs) for ours, theirs in pairs]
        return {name: fmean(gaps) if gaps else None for name, gaps in seen.items()}

    def accumulate(self, samples: list[Sample], totals: Totals) -> Json:
        """Adds the batch's gradient to the parameters, a tree at a time, and returns what it measured."""
        seen: dict[str, list[float]] = defaultdict(list)
        for role, tree, own in self._trees(samples):
            if own is _IDLE:
                (0 * self._logprobs(role, tree, own)[0].sum()).backward()
                continue
            loss = self._tree_loss(role, tree, own, totals, seen)
            loss.backward()
            seen["loss"].append(loss.item())
            seen["packed"].append(tree.computed)
        parts = ranks.gathered(seen)
        seen = {name: [value for part in parts for value in part[name]] for name in (*_MEANS, "loss", "packed")}
        means = {name: fmean(seen[name]) if seen[name] else None for name in _MEANS}
        return means | {"loss": sum(seen["loss"]), "tokens_packed": sum(seen["packed"])}

    def _logprobs(self, role: str, tree: Tree, samples: list[Sample]) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The policy's, with their entropies and the base model's where the loss needs those."""
        base, wanted = None, self._settings.gradient_checkpointing
        if self._settings.kl:
            with torch.no_grad(), self.policy.playing(None):
                base, _ = sampled_logprobs(self.policy.model, tree, samples, self._branching)
        usual = self._on_gpu or self._settings.sharded or len(tree.tokens) > self._budget
        self.policy.checkpoint_layers(usual if wanted is None else wanted)
        with self.policy.playing(role):
            bonus = bool(self._loss.declares("NEEDS_ENTROPY"))
            return *sampled_logprobs(self.policy.model, tree, samples, self._branching, bonus), base

    def _tree_loss(self, role: str, tree: Tree, samples: list[Sample], totals: Totals, seen: Json) -> Tensor:
        logprobs, entropies, base = self._logprobs(role, tree, samples)
        calls = [samples[place] for place in tree.samples]
        lengths = torch.tensor([len(call.response_ids) for call in calls])

        def per_token(read: Callable[[Sample], Any]) -> Tensor:
            return torch.tensor([read(call) for call in calls]).repeat_interleave(lengths).to(logprobs.device)

        fixed = [value for call in calls for value in call.old_logprobs or []]
        old = logprobs.new_tensor(fixed) if fixed else logprobs.detach()
        recorded = old.new_tensor([value for call in calls for value in call.logprobs])
        free = old.new_tensor([chosen for call in calls for chosen in call.loss_mask])
        constrained, fresh = per_token(lambda call: call.constrained), per_token(lambda call: call.fresh)
        gaps = (old - recorded).abs()
        seen["logprob_gap"] += gaps[~constrained & fresh].tolist()
        seen["drift"] += gaps[~constrained & ~fresh].tolist()

        tokens = Tokens(
            logprobs=logprobs,
            old_logprobs=old,
            # A grammar's mask is in the engine's figures and unknown here, so those calls get no correction.
            sampler_logprobs=torch.where(constrained, old, recorded),
            advantages=per_token(lambda call: call.advantage) * free,
            weights=per_token(lambda call: call.weight) * free,
            calls=torch.arange(len(calls)).repeat_interleave(lengths).to(logprobs.device),
            episodes=per_token(lambda call: call.episode),
            totals=totals,
            entropy=entropies,
        )
        loss = self._loss(tokens=tokens)
        if base is not None:
            difference = (base - logprobs).clamp(max=20)
            divergence = difference.exp() - difference - 1
            seen["kl"] += divergence.tolist()
            loss = loss + self._settings.kl * (divergence * tokens.weights).sum()
        return loss

    @torch.no_grad()
    def score(self, sample: Sample, role: str | None) -> list[float]:
        """The learner's own log-probabilities for one call."""
        with self.policy.playing(role):
            (tree,) = pack([sample], self._budget)
            return sampled_logprobs(self.policy.model, tree, [sample], self._branching)[0].tolist()
