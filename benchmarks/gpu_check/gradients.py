"""The learner's gradient over a tree, in bfloat16, against plain attention on a row per call.

Both are held to the same rows in float32. So the tolerance is what rounding costs plain attention on this device.
"""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.gpu_check import models
from benchmarks.gpu_check.finding import Finding
from benchmarks.passes import group
from lightning_rl.learning.learner.attention import FAST_KERNELS
from lightning_rl.learning.learner.learner import Learner
from support.reference import learner_for, packed, relative_error, unpacked

TIMES_PLAIN_ERROR = 2
CALLS = {"episodes": 3, "turns": 2, "prompt": 600, "sampled": 20, "observed": 40}
BUDGET = 256
"""So the tree has a trunk that is kept, one that is computed again, and a pass with two branches."""
CASES = {
    "Qwen3-8B's layers": ("qwen3", models.QWEN3_8B, {}),
    "Qwen2.5-0.5B's heads with a sliding window": ("mistral", models.QWEN25_HALF_B, {"sliding_window": 150}),
}


def learner_of(case: str, folder: Path, device: str, toy: bool) -> Learner:
    family, shape, extras = CASES[case]
    shape = models.TOY if toy else shape | {"num_hidden_layers": 2, "vocab_size": 256}
    model = models.write(folder, family, shape | extras, device)
    return learner_for(model, folder, "bfloat16", device=device, gradient_checkpointing=True, token_budget=BUDGET)


def compare(case: str, learner: Learner) -> Finding:
    """It leaves the learner in float32."""
    samples = group(**CALLS)
    tree, plain = packed(learner, samples)[1], unpacked(learner, samples)[1]
    learner.policy.model.float()
    learner.policy.dtype = torch.float32
    exact = unpacked(learner, samples)[1]
    errors = {"tree": relative_error(tree, exact), "plain": relative_error(plain, exact)}
    text = f"{case}: the tree is {errors['tree']:.2%} from float32, and plain attention {errors['plain']:.2%}"
    return Finding(text, errors["tree"] < TIMES_PLAIN_ERROR * errors["plain"], errors)


def run(scratch: Path, device: str, toy: bool) -> Iterator[Finding]:
    for number, case in enumerate(CASES):
        learner = learner_of(case, scratch / f"gradients-{number}", device, toy)
        if learner.policy.kernel is not FAST_KERNELS[device]:
            reason = learner.policy.unpacked_reason or "the warning above says why"
            yield Finding(f"{case}: the fast attention kernel is not used: {reason}", False)
        yield compare(case, learner)
