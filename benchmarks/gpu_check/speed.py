"""The learner's forward and backward passes on an 8B-shaped model with LoRA, beside a row per call."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import long_passes, passes
from benchmarks.gpu_check import models
from benchmarks.gpu_check.finding import Finding
from lightning_rl.config import Settings
from lightning_rl.learning.learner.attention import FAST_KERNELS
from lightning_rl.learning.learner.learner import Learner
from lightning_rl.learning.learner.packing import pack
from lightning_rl.records import PolicyVersion, Sample
from support.reference import totals

AIM = 0.4
PEAK_TFLOPS = {
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200": 989,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
}
"""NVIDIA's figures for dense bfloat16. Any other device is held to its own rate on large square products."""
GROUPS = [
    {"episodes": 8, "turns": 8, "prompt": 1000, "sampled": 125, "observed": 250},
    {"episodes": 2, "turns": 30, "prompt": 2000, "sampled": 250, "observed": 750},
]
"""Their last calls have 4,000 and 32,000 tokens."""
TOY_GROUPS = [
    {"episodes": 4, "turns": 4, "prompt": 20, "sampled": 5, "observed": 10},
    {"episodes": 2, "turns": 6, "prompt": 40, "sampled": 25, "observed": 75},
]
WITHOUT_CHECKPOINTS = {"gradient_checkpointing": False, "token_budget": 4096}
"""Nothing is computed twice, for more memory. The long episodes would not fit in 80 GB that way."""
ROUNDS, TIMED_ROWS, DISK_GB = 2, 5, 17


@dataclass
class Work:
    """One group's calls, and what any method must do for them."""

    samples: list[Sample]
    distinct_tokens: int
    flops: float

    @property
    def name(self) -> str:
        return f"{max(sample.length for sample in self.samples):,} tokens"


@dataclass
class Meter:
    model: Path
    device: str
    peak_flops: float

    def learner(self, **settings: Any) -> Learner:
        models.free_memory()
        chosen = Settings(model=str(self.model), learner={"device": self.device, "mask_outliers": False, **settings})
        return Learner(chosen, self.model, PolicyVersion(0))

    def tree(self, way: str, learner: Learner, work: Work) -> Finding:
        """The first round compiles, and finds a token budget that fits. It is not timed."""
        accumulate = partial(learner.accumulate, work.samples, totals(work.samples))
        shortages = self._shortages()
        if (trained := accumulate().tokens_packed) != work.distinct_tokens:
            return Finding(f"{work.name}, {way}: it ran {trained:,} tokens of {work.distinct_tokens:,}", False)
        way += " (short of memory, so with a lower budget)" * (self._shortages() > shortages)
        self._forget_peak()
        return self._finding(way, work, median(passes.seconds_on(self.device, accumulate) for _ in range(ROUNDS)))

    def rows(self, works: list[Work]) -> Iterator[Finding]:
        """With checkpoints, as the learner has them on a GPU. The longest call is run too, for its memory."""
        models.free_memory()
        backward = long_passes.as_rows(str(self.model), self.device, checkpoints=True)
        for work in works:
            self._forget_peak()
            backward(max(work.samples, key=lambda sample: sample.length))
            seconds = long_passes.seconds_as_rows(backward, work.samples, self.device, TIMED_ROWS)
            yield self._finding("a row per call", work, seconds)

    def _finding(self, way: str, work: Work, seconds: float) -> Finding:
        rate, share = work.distinct_tokens / seconds, work.flops / seconds / self.peak_flops
        memory = passes.peak_gigabytes(self.device)
        text = (
            f"{work.name}, {way}: {seconds:.3g} s, {rate:,.0f} tokens a second, {share:.1%} of peak, {memory:.1f} GiB"
        )
        figures = {"seconds": seconds, "tokens_a_second": rate, "share_of_peak": share, "peak_gib": memory}
        return Finding(text, True, figures | {"way": way, "distinct_tokens": work.distinct_tokens})

    def _forget_peak(self) -> None:
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def _shortages(self) -> int:
        return torch.cuda.memory_stats()["num_ooms"] if self.device == "cuda" else 0


def run(folder: Path, device: str, toy: bool) -> Iterator[Finding]:
    if not toy and shutil.disk_usage(folder.parent).free < DISK_GB * 1e9:
        yield Finding(f"the model needs {DISK_GB} GB in {folder.parent}. Name a larger folder in TMPDIR", False)
        return
    measured = median(passes.peak(device, 256 if toy else None)) / 1000
    rated = PEAK_TFLOPS.get(torch.cuda.get_device_name()) if device == "cuda" else None
    text = f"square products reach {measured:.3g} TFLOP/s, and the peak is taken as {rated or measured:.3g}"
    yield Finding(text, True, {"measured_tflops": measured, "rated_tflops": rated})

    model = models.write(folder, "qwen3", models.TOY if toy else models.QWEN3_8B, device)
    meter = Meter(model, device, (rated or measured) * 1e12)
    learner = meter.learner() if device == "cuda" else meter.learner(gradient_checkpointing=True)
    if learner.policy.kernel is not FAST_KERNELS[device]:
        yield Finding("the fast attention kernel is not used", False)
    works = [
        Work(samples, len(pack(samples).tokens), passes.useful_flops(learner.policy.model, samples))
        for samples in (passes.group(**shape) for shape in (TOY_GROUPS if toy else GROUPS))
    ]
    trees = []
    for work in works:
        trees.append(meter.tree("the tree", learner, work))
        yield trees[-1]
    del learner
    for work, tree, rows in zip(works, trees, meter.rows(works), strict=True):
        yield rows
        if tree.passed:
            yield _verdict(work, tree, rows, toy)
    yield meter.tree("the tree without checkpoints", meter.learner(**WITHOUT_CHECKPOINTS), works[0])


def _verdict(work: Work, tree: Finding, rows: Finding, toy: bool) -> Finding:
    """A missed aim is a figure to report, and no failure."""
    speed_up, is_met = rows.figures["seconds"] / tree.figures["seconds"], tree.figures["share_of_peak"] >= AIM
    aim = "" if toy else f", and {'meets' if is_met else 'MISSES'} the aim of {AIM:.0%} of peak"
    return Finding(f"{work.name}: the tree is {speed_up:.1f} times as fast as rows{aim}", True, {"speed_up": speed_up})
