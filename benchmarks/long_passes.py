"""What the benchmark of long episodes asks of the model. Each public function runs in a process of its own."""

import os
import re
from collections import Counter
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import Any

import peft
import torch

from benchmarks.passes import seconds_on
from lightning_rl.config import Settings
from lightning_rl.engines.modeling.loading import choose_dtype, load_model
from lightning_rl.learning.learner.imitation import imitated
from lightning_rl.learning.learner.learner import Learner
from lightning_rl.learning.learner.policy import lora_config
from lightning_rl.records import Phase, PolicyVersion, Sample
from lightning_rl.store import Store

TIMED_ROWS = 25


def _samples(run_dir: str) -> list[Sample]:
    with closing(Store(Path(run_dir))) as store:
        episodes = [each for group in store.groups_with_details() for each in group if each.phase == Phase.TRAIN]
    return [Sample(prompt_ids=c.prompt_ids, response_ids=c.response_ids) for each in episodes for c in each.calls]


def _learner(model: str, device: str) -> Learner:
    return Learner(Settings(model=model, learner={"device": device}), Path(model), PolicyVersion(0))


def _as_rows(model: str, device: str) -> Any:
    """A function that trains one call as a row: SDPA's causal kernel, and logits only where a token was sampled."""
    base = load_model(model, torch.device(device), choose_dtype("auto", torch.device(device)))
    adapted = peft.get_peft_model(base, lora_config(Settings(), base))

    def backward(sample: Sample) -> None:
        ids, sampled = torch.tensor([sample.prompt_ids + sample.response_ids], device=device), len(sample.response_ids)
        logits = adapted(input_ids=ids[:, :-1], logits_to_keep=sampled, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[0].float(), ids[0, -sampled:]).backward()

    return backward


def tokens(model: str, device: str, run_dir: str) -> dict[str, int]:
    """As the model's first layer counts them. The distinct ones are counted without the learner's packing."""
    samples, learner, counts = _samples(run_dir), _learner(model, device), Counter[bool]()
    learner.policy.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: counts.update({torch.is_grad_enabled(): ids[0].numel()})
    )
    learner.accumulate(*imitated(samples))
    texts = sorted("".join(map(chr, each.prompt_ids + each.response_ids[:-1])) for each in samples)
    return {
        "calls": len(samples),
        "tokens in the longest call": max(each.length for each in samples),
        "tokens as rows": sum(map(len, texts)),
        "distinct tokens": sum(len(b) - len(os.path.commonprefix([a, b])) for a, b in pairwise(["", *texts])),  # noqa: RUF071
        "tokens with gradient": counts[True],
        "tokens computed first without gradient": counts[False],
    }


def sampled_rows(model: str, device: str, run_dir: str) -> dict[str, float]:
    """The calls are put in order of length and cut into equal parts. The middle one of each stands for its part."""
    samples, backward = sorted(_samples(run_dir), key=lambda each: each.length), _as_rows(model, device)
    chosen = [samples[(2 * part + 1) * len(samples) // (2 * TIMED_ROWS)] for part in range(TIMED_ROWS)]
    backward(samples[0])
    return {"seconds as rows": seconds_on(device, lambda: list(map(backward, chosen))) * len(samples) / TIMED_ROWS}


def one_call(model: str, device: str, way: str, length: int) -> float:
    """Megabytes at the peak of its forward and backward pass, above what is held after a short call."""

    def held(figure: str) -> float:
        return int(re.search(rf"{figure}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    learner = _learner(model, device) if way == "ours" else None
    backward = (lambda sample: learner.accumulate(*imitated([sample]))) if learner else _as_rows(model, device)
    ids = Random(0).choices(range(256), k=length)
    backward(Sample(prompt_ids=ids[:8], response_ids=ids[-32:]))
    idle = torch.cuda.memory_allocated() / 2**20 if device == "cuda" else held("VmRSS")
    backward(Sample(prompt_ids=ids[:-32], response_ids=ids[-32:]))
    return (torch.cuda.max_memory_allocated() / 2**20 if device == "cuda" else held("VmHWM")) - idle
