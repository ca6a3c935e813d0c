import functools
from collections import Counter
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from safetensors.torch import load_file

from lightning_rl.ids import Ids
from lightning_rl.learning.learner import logprobs
from lightning_rl.learning.learner.attention import cpu
from lightning_rl.learning.learner.packing import pack, rows
from lightning_rl.records import Sample
from support.reference import learner_for, packed, relative_error, unpacked

tokens = st.lists(st.integers(1, 3), min_size=1, max_size=8)


@st.composite
def batches(draw):
    """Calls that go on from any point of earlier ones, so that they share, nest, repeat and branch."""
    samples, histories = [], [[]]
    for place in range(draw(st.integers(1, 7))):
        history = draw(st.sampled_from(histories))
        prompt = history[: draw(st.integers(0, len(history)))]
        prompt += draw(tokens) if not prompt or draw(st.booleans()) else []
        response = draw(tokens)
        histories.append(prompt + response)
        samples.append(
            Sample(
                prompt_ids=prompt,
                response_ids=response,
                logprobs=[draw(st.sampled_from([-4.0, -5.5, -8.0]))] * len(response),
                advantage=draw(st.sampled_from([-1, 1])) * (1 + place**0.5),
                weight=0.1,
                temperature=draw(st.sampled_from([1.0, 0.6])),
            )
        )
    return samples


@given(batches(), st.booleans())
def test_every_sampled_token_is_predicted_once_from_its_own_context(samples, branching):
    trees = [pack(samples)] if branching else list(rows(samples))
    assert sorted(id(sample) for tree in trees for sample in tree.samples) == sorted(map(id, samples))
    for tree in trees:
        for call, nodes in zip(tree.samples, tree.predictors, strict=True):
            seen = [[tree.tokens[a] for a in range(node + 1) if node < tree.ends[a]] for node in nodes]
            assert seen == [call.prompt_ids + call.response_ids[:n] for n in range(len(call.response_ids))]
        assert branching or tree.depths.tolist() == list(range(len(tree.tokens)))


@given(batches(), st.integers(1, 40), st.sampled_from([0, 120, 250]))
def test_each_distinct_prefix_is_in_one_pass_and_no_pass_is_over_the_budget(samples, budget, lead):
    samples = [replace(each, prompt_ids=Ids.of([7] * lead + each.prompt_ids.tolist())) for each in samples]
    contexts, tree = [sample.prompt_ids + sample.response_ids[:-1] for sample in samples], pack(samples)
    distinct, cuts = {tuple(own[:n]) for own in contexts for n in range(1, len(own) + 1)}, list(tree.cuts(budget))
    assert [node for nodes in cuts for node in nodes] == list(range(len(distinct)))
    assert max(map(len, cuts)) <= budget
    assert [call for nodes in cuts for call in tree.samples[tree.ending_in(nodes)]] == tree.samples


@pytest.fixture(scope="module")
def learners(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return functools.cache(lambda family, weights: learner_for(tiny_model(family), folder, weights=weights))


@pytest.mark.parametrize(
    ("family", "weights"),
    [*((family, "lora") for family in ("llama", "qwen", "sliding", "mixed", "linear", "hybrid")), ("llama", "full")],
)
@settings(max_examples=20)
@given(batches(), st.integers(1, 30), st.sampled_from([3, 128]), st.sampled_from([1000, 2**26]), st.booleans())
def test_packed_and_unpacked_give_the_same_loss_and_gradient(
    learners, family, weights, samples, budget, block, tile, checkpointing
):
    learner = learners(family, weights)
    assert (
        (learner.describe()["unpacked_reason"] is None) == (family != "hybrid") == (learner.policy.kernel is cpu.kernel)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learner, "_budget", budget)
        patch.setattr(
            learner, "_settings", learner._settings.model_copy(update={"gradient_checkpointing": checkpointing})
        )
        patch.setattr(cpu, "BLOCK_QUERIES", block)
        patch.setattr(cpu, "FEWEST_UNMASKED", 2)
        patch.setattr(logprobs, "TILE_LOGITS", tile)
        figures, gradient = packed(learner, samples)
    loss, expected = unpacked(learner, samples)
    assert figures.loss == pytest.approx(loss, abs=1e-4)
    assert relative_error(gradient, expected) < 1e-4


def siblings(prompt, count):
    """Calls with one prompt, and replies of eight tokens that differ from the first on."""
    return [
        Sample(prompt_ids=prompt, response_ids=[n + 1] * 8, logprobs=[-5.0] * 8, advantage=n - 0.7, weight=0.1)
        for n in range(count)
    ]


def tokens_computed(learner, samples):
    """With gradient and without, as the model itself counts them, and the gradient."""
    counts = Counter()
    hook = learner.policy.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: counts.update({torch.is_grad_enabled(): ids[0].numel()})
    )
    _, gradient = packed(learner, samples)
    hook.remove()
    return counts[True], counts[False], gradient


def test_a_prompt_within_the_budget_is_computed_once_though_its_calls_fill_several_passes(tiny_model, tmp_path):
    learner = learner_for(tiny_model(), tmp_path, token_budget=70)
    samples = siblings(list(range(60)), 14) + siblings(list(range(100, 160)), 3)
    learning, ahead, gradient = tokens_computed(learner, samples)
    assert (learning, ahead) == (2 * 60 + 17 * 7, 0)
    assert relative_error(gradient, unpacked(learner, samples)[1]) < 1e-4


@pytest.mark.parametrize("family", ["llama", "mixed"])
def test_a_long_rewritten_and_compacted_conversation_is_trained_once_a_token(tiny_model, tmp_path, family):
    learner, random = learner_for(tiny_model(family), tmp_path, token_budget=150), Random(0)
    history, samples = [], []
    for turn in range(16):
        history = (history[:30] if turn == 12 else history) + random.choices(range(256), k=60)
        reply = random.choices(range(256), k=9)
        samples.append(
            Sample(prompt_ids=history, response_ids=reply, logprobs=[-5.0] * 9, advantage=turn - 7.2, weight=1)
        )
        history = history + reply[4:]  # its reasoning is dropped
    learning, ahead, gradient = tokens_computed(learner, samples)
    assert ahead < learning == len(pack(samples).tokens) < 16 * 73
    assert relative_error(gradient, unpacked(learner, samples)[1]) < 1e-4


def test_a_trunk_outlasts_the_base_models_passes_between_its_trees(tiny_model, tmp_path):
    samples = siblings(list(range(60)), 4)
    split, whole = (packed(learner_for(tiny_model(), tmp_path, token_budget=n, kl=0.5), samples) for n in (70, 1000))
    assert relative_error(split[1], whole[1]) < 1e-4


def test_adapters_compute_what_pefts_own_layers_do(tiny_model, tmp_path):
    learner, samples = learner_for(tiny_model(), tmp_path), siblings([1, 2, 3], 2)
    _, gradient = packed(learner, samples)
    for layer in learner.policy.model.modules():
        if hasattr(layer, "lora_A"):
            del layer.forward
    assert relative_error(gradient, unpacked(learner, samples)[1]) < 1e-4


@pytest.mark.parametrize("tile", [1000, 2**26])
def test_entropies_come_only_when_asked_for_and_carry_gradient(learners, monkeypatch, tile):
    monkeypatch.setattr(logprobs, "TILE_LOGITS", tile)
    learner, samples = learners("llama", "full"), siblings([1, 2, 3], 1)
    model, (part,) = learner.policy.model, learner._passes("policy").over(samples)
    head, arguments = model.get_output_embeddings().weight, (model, samples, part.hidden, part.predictors)
    assert logprobs.sampled_logprobs(*arguments)[1] is None
    entropies = logprobs.sampled_logprobs(*arguments, with_entropy=True)[1]
    logits = model.get_output_embeddings()(part.hidden)[2:]
    expected = torch.distributions.Categorical(logits=logits).entropy()
    assert relative_error(*(torch.autograd.grad(each.sum(), head)[0] for each in (entropies, expected))) < 1e-4


def test_each_saved_adapter_holds_the_weights_of_its_moment(tiny_model, tmp_path):
    policy = learner_for(tiny_model(), tmp_path).policy
    for value in (1.0, 2.0):
        for parameter in policy.parameters.values():
            torch.nn.init.constant_(parameter, value)
        policy.save_adapter("policy", tmp_path)
        saved = load_file(tmp_path / "adapter_model.safetensors")
        assert len(saved) == len(policy.parameters) and all((tensor == value).all() for tensor in saved.values())
