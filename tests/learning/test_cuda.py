"""What a GPU computes differently. `make gpu-check` has the gradients in bfloat16, at real widths."""

from functools import cache, partial

import pytest
import torch
from torch.nn.attention import flex_attention

from lightning_rl.engines.embedded.model import CachedModel, Piece
from lightning_rl.engines.modeling import frozen_head
from lightning_rl.learning.learner.attention import FAST_KERNELS, flex, portable
from lightning_rl.learning.learner.attention.mask import TreeMask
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


def test_the_tree_gives_the_gradient_of_rows(tmp_path, device):
    settings = {"device": device, "gradient_checkpointing": True, "token_budget": 400}
    learner = learner_for(write_model(tmp_path, "qwen"), tmp_path, **settings)
    assert learner.policy.kernel is FAST_KERNELS[device]
    assert relative_error(packed(learner, GROUP)[1], unpacked(learner, GROUP)[1]) < 1e-3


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


def test_rounding_kernels_give_a_frozen_heads_logits_in_full_and_are_then_switched_off(device):
    torch.manual_seed(0)
    hidden, weight, gradient = (torch.randn(size, 256, device=device).bfloat16().float() for size in (64, 256, 64))
    logits = frozen_head.Logits.apply(hidden.requires_grad_(), weight)
    logits.backward(gradient)
    assert not torch.backends.cuda.matmul.allow_tf32 and torch.backends.mkldnn.matmul.fp32_precision == "none"
    assert relative_error(logits, hidden @ weight.T) < 1e-5 and relative_error(hidden.grad, gradient @ weight) < 1e-5


def test_one_compiled_flex_attention_takes_any_size_and_layout_forwards_and_backwards(device, monkeypatch):
    """A CPU has no kernel for the backward pass, so there the traced graph runs as it is."""
    if device == "cpu":
        monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(flex, "_compiled", cache(flex._compiled.__wrapped__))
    monkeypatch.setattr(flex, "MOST_KERNELS", 1)  # so a second would raise
    torch.compiler.reset()
    torch.manual_seed(0)
    for queries, keys, window, scale in [(256, 256, None, None), (1, 700, 90, 32**-0.5), (384, 512, None, None)]:
        depths = torch.arange(keys, device=device)
        mask = TreeMask.of(torch.full_like(depths, queries), depths, queries, window)
        shapes = [(4, queries, 32), (2, keys, 32), (2, keys, 32)]
        tensors = [torch.randn(shape, device=device).requires_grad_().transpose(0, 1) for shape in shapes]
        ours, expected = (kernel(mask)(*tensors, scale) for kernel in (flex.kernel, portable.kernel))
        gradients = (torch.autograd.grad(each.square().sum(), tensors) for each in (ours, expected))
        assert all(relative_error(*pair) < 1e-3 for pair in [(ours, expected), *zip(*gradients, strict=True)])
