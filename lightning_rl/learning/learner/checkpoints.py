"""Checkpoints that are whole or absent, and that hold only tensors and JSON, so loading one runs no code."""

import json
import os
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from lightning_rl.errors import InputError
from lightning_rl.learning.learner import ranks
from lightning_rl.learning.learner.policy import Policy
from lightning_rl.records import PolicyVersion

FORMAT = 1
Tensors = dict[str, torch.Tensor]


def save(policy: Policy, optimiser: torch.optim.Optimizer, run_dir: Path, number: int) -> PolicyVersion:
    """Writes a version, which counts only once the trainer has committed it to the store."""
    moments = {
        f"{name}/{kind}": tensor
        for name, parameter in policy.parameters.items()
        for kind, tensor in optimiser.state.get(parameter, {}).items()
    }
    parts = ranks.whole(moments), policy.whole_weights()  # so the files are the same for any number of ranks
    return ranks.gathered(PolicyVersion(number) if ranks.own() else _write(policy, *parts, run_dir, number))[0]


def _write(policy: Policy, moments: Tensors, whole: Tensors | None, run_dir: Path, number: int) -> PolicyVersion:
    place = f"versions/{number}"
    final, draft = run_dir / place, run_dir / f"{place}.draft"
    for leftover in (final, draft):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir(parents=True)
    adapters, weights = policy.save(draft, whole)
    save_file(moments, draft / "optimiser.safetensors")
    (draft / "checkpoint.json").write_text(json.dumps({"format": FORMAT, "version": number}))
    for path in [*draft.rglob("*"), draft]:
        _flush(path)
    draft.rename(final)
    _flush(final.parent)
    return PolicyVersion(
        number, {role: f"{place}/{folder}" for role, folder in adapters.items()}, weights and f"{place}/{weights}"
    )


def restore_optimiser(policy: Policy, optimiser: torch.optim.Optimizer, run_dir: Path, number: int) -> None:
    folder = run_dir / "versions" / str(number)
    if json.loads((folder / "checkpoint.json").read_text())["format"] > FORMAT:
        raise InputError(f"{folder} was written by a newer lightning-rl. Upgrade to resume this run.")
    if not (folder / "optimiser.safetensors").exists():  # an older version that the user put back into service
        return
    places = {each: place for place, each in enumerate(p for group in optimiser.param_groups for p in group["params"])}
    state = optimiser.state_dict()
    for key, tensor in load_file(folder / "optimiser.safetensors").items():
        name, kind = key.rsplit("/", 1)
        parameter = policy.parameters[name]
        state["state"].setdefault(places[parameter], {})[kind] = ranks.like(parameter, tensor.clone())
    optimiser.load_state_dict(state)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
