"""What the learner's benchmark times. Each public function runs in a process of its own."""

import random
import resource
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch

from benchmarks.harness import timed
from lightning_rl.config import Settings
from lightning_rl.engines.modeling.loading import choose_dtype, load_model
from lightning_rl.learning.learner.learner import Learner
from lightning_rl.learning.learner.packing import pack
from lightning_rl.learning.learner.policy import lora_config
from lightning_rl.records import PolicyVersion, Sample, Totals


def group(episodes: int, turns: int, prompt: int, sampled: int, observed: int) -> list[Sample]:
    """One task's calls. Its episodes share the prompt, and nothing after it. Every one has an advantage."""
    rng, samples = random.Random(0), []
    tokens = partial(rng.choices, range(3, 256))
    shared = tokens(k=prompt)
    for episode in range(episodes):
        history = shared
        for _ in range(turns):
            history, response = history + tokens(k=observed), tokens(k=sampled)
            samples.append(
                Sample(
                    prompt_ids=history,
                    response_ids=response,
                    logprobs=[-10.0] * sampled,
                    advantage=(-1.0) ** episode,
                    weight=1 / (episodes * turns * sampled),
                    episode=episode,
                )
            )
            history = history + response
    return samples


def seconds_on(device: str, action: Callable[[], Any]) -> float:
    def finished() -> None:
        action()
        if device == "cuda":
            torch.cuda.synchronize()

    return timed(finished)


def _gigabytes(device: str) -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (torch.cuda.max_memory_allocated() if device == "cuda" else peak) / 2**30


def useful_flops(model: Any, samples: list[Sample]) -> float:
    """The multiplications that no method can avoid: each distinct prefix once, and nothing masked or recomputed.

    A frozen weight costs 2 forwards and 2 backwards, a trained one 2 more, and a query's pair with a key three
    times its 4 per channel.
    """
    tree, config = pack(samples), model.config.get_text_config()
    head = model.get_output_embeddings()
    linears = [layer for layer in model.modules() if type(layer) is torch.nn.Linear and layer is not head]
    per_token = sum(layer.weight.numel() * (6 if layer.weight.requires_grad else 4) for layer in linears)
    channels = config.num_attention_heads * config.head_dim * config.num_hidden_layers
    pairs, rows = int(tree.depths.sum()) + len(tree.depths), len({node for own in tree.predictors for node in own})
    return per_token * len(tree.tokens) + 4 * head.weight.numel() * rows + 12 * channels * pairs


def packed(model: str, device: str, repeats: int, shape: dict[str, int]) -> dict[str, list[float]]:
    samples = group(**shape)
    totals = Totals(shape["episodes"], len(samples), len(samples) * shape["sampled"])
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(model=model, learner={"device": device})
        learner = Learner(settings, Path(folder), PolicyVersion(0))
    learner.accumulate(samples[:1], totals)
    seconds = [seconds_on(device, lambda: learner.accumulate(samples, totals)) for _ in range(repeats)]
    flops = useful_flops(learner.policy.model, samples)
    return {
        "seconds": seconds,
        "useful GFLOP/s": [flops / each / 1e9 for each in seconds],
        "peak GB": [_gigabytes(device)],
    }


def rows(model: str, device: str, repeats: int, shape: dict[str, int]) -> dict[str, list[float]]:
    """Rows at their best: no padding, SDPA's causal kernel, logits only where a token was sampled, no recomputation.

    Rows do not share work, so on a CPU one episode is timed, and multiplied by the number of episodes. A GPU gets all.
    """
    samples, turns, sampled = group(**shape), shape["turns"], shape["sampled"]
    base = load_model(model, torch.device(device), dtype := choose_dtype("auto", torch.device(device)))
    adapted = peft.get_peft_model(base, lora_config(Settings(), base))
    together = shape["episodes"] if device == "cuda" else 1

    def backward(last: int, trained: range) -> None:
        """A batch with each episode's row as far as the turn `last`, and a loss on the turns `trained`."""
        calls = samples[last::turns][:together]
        ids = torch.tensor([call.prompt_ids + call.response_ids for call in calls], device=device)
        places = [len(samples[turn].prompt_ids) + step for turn in trained for step in range(sampled)]
        kept = torch.tensor(places, device=device)
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            logits = adapted(input_ids=ids[:, :-1], logits_to_keep=kept - 1, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), ids[:, kept].flatten()).backward()

    ways = {
        "call": lambda: [backward(turn, range(turn, turn + 1)) for turn in range(turns)],
        "episode": lambda: backward(turns - 1, range(turns)),
    }
    ways["episode"]()
    scale = shape["episodes"] / together
    seconds = {
        f"seconds, a row per {unit}": [scale * seconds_on(device, way) for _ in range(repeats)]
        for unit, way in ways.items()
    }
    return seconds | {"peak GB": [_gigabytes(device)]}


def peak(device: str) -> list[float]:
    """GFLOP/s of large square products in the learner's dtype, on all cores. Each figure is the best of three."""
    size = 8192 if device == "cuda" else 2048
    a, b, out = torch.randn(3, size, size, device=device, dtype=choose_dtype("auto", torch.device(device)))
    product = partial(torch.mm, a, b, out=out)
    return [2 * size**3 / min(seconds_on(device, product) for _ in range(3)) / 1e9 for _ in range(5)]
