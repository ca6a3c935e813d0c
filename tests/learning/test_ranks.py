"""Two CPU ranks on gloo, under torchrun, against one process."""

import asyncio
import shutil
from random import Random

import pytest
import torch
from safetensors.torch import load_file

from lightning_rl.config import Settings
from lightning_rl.learning.learner.calls import Description, LearnerCalls, LearnerSpec
from lightning_rl.learning.learner.learner import Learner
from lightning_rl.learning.learner.packing import pack, shares
from lightning_rl.records import PolicyVersion, Sample
from lightning_rl.system.processes import Children
from support.reference import relative_error, totals


def batch(seed, roles=("policy",), calls=11):
    """Calls of unequal length under two long prompts. The last role has just one, so a rank has none of its."""
    rng = Random(seed)
    prompts = [rng.choices(range(256), k=60) for _ in range(2)]
    return [
        Sample(
            prompt_ids=prompts[number % 2] + rng.choices(range(256), k=rng.randint(1, 40)),
            response_ids=(reply := rng.choices(range(256), k=rng.randint(1, 9))),
            logprobs=[-5.5] * len(reply),
            advantage=rng.gauss(),
            weight=1 / calls,
            episode=number,
            role=roles[-1 if number == 0 else 0],
        )
        for number in range(calls)
    ]


async def step_on_ranks(settings, run_dir, version, samples):
    children = Children(run_dir)
    try:
        spec = LearnerSpec(settings, run_dir, version)
        learner = await children.service("learner", "lightning_rl.learning.learner.service", spec, ranks=2)
        assert (await learner.receive(Description))["ranks"] == 2
        return await learner.call(None, LearnerCalls.step, samples, totals(samples), version.number + 1)
    finally:
        await children.close()


def saved(run_dir, number, pattern):
    files = sorted((run_dir / f"versions/{number}").glob(pattern))
    return torch.cat([tensor.flatten() for file in files for _, tensor in sorted(load_file(file).items())])


@pytest.mark.parametrize(
    ("family", "own"),
    [
        ("llama", {"parallel": "ddp", "minibatches": 2, "adapter_per_agent": True}),
        ("llama", {"parallel": "fsdp", "minibatches": 2, "adapter_per_agent": True, "kl": 0.1}),
        ("tied", {"parallel": "fsdp", "weights": "full", "gradient_checkpointing": False}),
    ],
    ids=["ddp", "fsdp", "fsdp-full"],
)
def test_the_update_is_one_processs_and_checkpoints_resume_on_another_number_of_ranks(
    tiny_model, tmp_path, family, own
):
    """One run goes from one rank to two and back, and the other stays on one."""
    roles = ["writer", "critic"] if own.get("adapter_per_agent") else []
    values = {"model": str(tiny_model(family)), "dtype": "float32", "train_agents": roles}
    alone, both = (Settings(**values, learner=own | {"device": "cpu", "token_budget": 70, "ranks": n}) for n in (1, 2))
    batches, (one, two) = [batch(seed, alone.roles) for seed in range(3)], (tmp_path / "one", tmp_path / "two")
    learner = Learner(alone, one, PolicyVersion(0))
    first, _ = learner.step(batches[0], totals(batches[0]))
    shutil.copytree(one, two)

    second, figures = asyncio.run(step_on_ranks(both, two, first, batches[1]))
    Learner(alone, two, second).step(batches[2], totals(batches[2]))
    _, expected = learner.step(batches[1], totals(batches[1]))
    learner.step(batches[2], totals(batches[2]))

    for name in ("loss", "grad_norm", "logprob_gap"):
        assert figures[name] == pytest.approx(expected[name], rel=1e-4)
    start = saved(one, 1, "*/*.safetensors")
    for number in (2, 3):
        assert relative_error(*(saved(run, number, "*/*.safetensors") - start for run in (two, one))) < 1e-3
        assert relative_error(*(saved(run, number, "optimiser.safetensors") for run in (two, one))) < 1e-5


@pytest.mark.parametrize("count", [2, 3, 8])
def test_ranks_get_every_call_once_and_about_the_same_work(count):
    samples = batch(0, calls=200)
    samples[0].prompt_ids += [1] * 400
    parts = shares(samples, count)
    assert sorted(sample.episode for part in parts for sample in part) == list(range(200))
    work = [len(pack(part).tokens) for part in parts]
    assert max(work) < 1.15 * sum(work) / count and sum(work) <= len(pack(samples).tokens) + 62 * count
    assert sorted(map(len, shares(samples[:1], count))) == [0] * (count - 1) + [1]
