"""With `pytest --noconftest` these need only torch, transformers, peft, pydantic, msgspec, orjson and pluggy."""

import pytest
import torch

from lightning_rl.engines.embedded.model import CachedModel, Piece
from lightning_rl.learning.learner.attention import FAST_KERNELS
from lightning_rl.records import Sample
from support.reference import learner_for, packed, relative_error, totals, unpacked
from support.tiny import write_model

# On the CPU too, so that the tests themselves are known to work.
pytestmark = pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
        ),
    ],
)
PROMPT = [place % 251 for place in range(1100)]  # more than one block of attention
GROUP = [
    Sample(prompt_ids=PROMPT, response_ids=[7, n, 9], logprobs=[-5.0] * 3, advantage=n - 1.3, weight=0.1)
    for n in range(3)
]


@pytest.mark.parametrize(("family", "dtype", "tolerance"), [("qwen", "float32", 1e-3), ("sliding", "bfloat16", 0.15)])
def test_the_tree_gives_the_gradient_of_rows(tmp_path, device, family, dtype, tolerance):
    settings = {"device": device, "gradient_checkpointing": True, "token_budget": 400}
    learner = learner_for(write_model(tmp_path, family), tmp_path, dtype, **settings)
    assert learner.policy.kernel is FAST_KERNELS[device]
    assert relative_error(packed(learner, GROUP)[1], unpacked(learner, GROUP)[1]) < tolerance


def test_the_embedded_model_agrees_with_the_learner_after_a_step(tmp_path, device):
    learner = learner_for(write_model(tmp_path), tmp_path, device=device, kl=0.1)
    version, _ = learner.step(GROUP, totals(GROUP))
    model = CachedModel(str(tmp_path), torch.device(device), torch.float32, 2**22)
    tokens = PROMPT + GROUP[0].response_ids[:-1]
    path = list(range(len(tokens)))
    with torch.inference_mode():
        model.run([Piece(model.read_adapter(str(tmp_path / version.adapters["policy"])), tokens, path)])
        logprobs = model.logits(path[-3:]).log_softmax(-1)[range(3), GROUP[0].response_ids]
    assert logprobs.tolist() == pytest.approx(learner.score(GROUP[0], "policy"), abs=1e-3)
