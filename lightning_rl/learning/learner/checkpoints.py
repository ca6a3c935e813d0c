"""Checkpoints that are whole or absent, and that hold only tensors and JSON, so loading one runs no code."""

import json
import os
import shutil
from pathlib import Path

from safetensors.torch import load_file
from torch.optim import Optimizer

from lightning_rl.errors import InputError
from lightning_rl.learning.learner import ranks
from lightning_rl.learning.learner.muon import MOMENTUM, Muon
from lightning_rl.learning.learner.policy import Policy, save_tensors
from lightning_rl.records import PolicyVersion

FORMAT = 1


def save(policy: Policy, optimisers: list[Optimizer], run_dir: Path, number: int) -> PolicyVersion:
    """Writes a version, which counts only once the loop has committed it to the store."""
    moments = {
        f"{name}/{kind}": tensor
        for name, parameter in policy.parameters.items()
        for optimiser in optimisers
        for kind, tensor in optimiser.state.get(parameter, {}).items()
    }
    moments = ranks.assembled(moments)  # so the files are the same for any number of ranks
    weights = None if policy.adapters else ranks.assembled(policy.model.state_dict())
    subfolders = {role: f"adapter{place or ''}" for place, role in enumerate(policy.adapters)}
    place = f"versions/{number}"
    if ranks.index() == 0:
        final, draft = run_dir / place, run_dir / f"{place}.draft"
        for leftover in (final, draft):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir(parents=True)
        for role, subfolder in subfolders.items():
            policy.save_adapter(role, draft / subfolder)
        if weights:
            policy.model.save_pretrained(draft / "weights", state_dict=weights)
        save_tensors(moments, draft / "optimiser.safetensors")
        (draft / "checkpoint.json").write_text(json.dumps({"format": FORMAT, "version": number}))
        for path in [*draft.rglob("*"), draft]:
            _flush(path)
        draft.rename(final)
        _flush(final.parent)
    ranks.gathered(None)
    adapters = {role: f"{place}/{subfolder}" for role, subfolder in subfolders.items()}
    return PolicyVersion(number, adapters, None if adapters else f"{place}/weights")


def put_in_memory(policy: Policy, folder: Path, number: int) -> PolicyVersion:
    """Full weights for the engines, in the dtype that they compute in. Those of the version before are dropped."""
    state, place = policy.model.state_dict(), f"versions/{number}/weights"
    never_rounded = policy.model._keep_in_fp32_modules_strict or ()  # such as GLM's router
    exact = {name: state.pop(name) for name in list(state) if any(part in name for part in never_rounded)}
    weights = ranks.assembled(state, policy.dtype) | ranks.assembled(exact)
    if ranks.index() == 0:
        shutil.rmtree(folder / "versions", ignore_errors=True)
        policy.model.save_pretrained(folder / place, state_dict=weights)
    return PolicyVersion(number, weights=place)


def restore_optimisers(policy: Policy, optimisers: list[Optimizer], run_dir: Path, number: int) -> None:
    folder = run_dir / "versions" / str(number)
    if json.loads((folder / "checkpoint.json").read_text())["format"] > FORMAT:
        raise InputError(f"{folder} was written by a newer lightning-rl. Upgrade to resume this run.")
    if not (folder / "optimiser.safetensors").exists():  # an older version that the user put back into service
        return
    for key, tensor in load_file(folder / "optimiser.safetensors").items():
        name, kind = key.rsplit("/", 1)
        parameter = policy.parameters[name]  # the fused optimiser keeps even its count of steps on that device
        for optimiser in optimisers:
            if (kind == MOMENTUM) == isinstance(optimiser, Muon):
                optimiser.state[parameter][kind] = ranks.divided_like(parameter, tensor.to(parameter.device, copy=True))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
