import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from lightning_rl.learning.learner import logprobs, packing
from lightning_rl.learning.learner.packing import pack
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


@given(batches(), st.integers(1, 40), st.booleans())
def test_every_sampled_token_is_predicted_once_from_its_own_context(samples, budget, branching):
    trees = pack(samples, budget, branching)
    assert sorted(id(sample) for tree in trees for sample in tree.samples) == sorted(map(id, samples))
    for tree in trees:
        seen = [[tree.tokens[a] for a in range(node + 1) if node < tree.ends[a]] for node in tree.predictors]
        assert seen == [
            call.prompt_ids + call.response_ids[:n] for call in tree.samples for n in range(len(call.response_ids))
        ]
        is_row = tree.depths == list(range(len(tree.tokens)))
        assert is_row or (branching and len(tree.tokens) <= budget)


@given(batches())
def test_a_tree_holds_each_distinct_prefix_once(samples):
    contexts = [sample.prompt_ids + sample.response_ids[:-1] for sample in samples]
    (tree,) = pack(samples, 10_000)
    assert len(tree.tokens) == len({tuple(context[:n]) for context in contexts for n in range(1, len(context) + 1)})


@pytest.fixture(scope="module")
def learners(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return functools.cache(lambda family, weights: learner_for(tiny_model(family), folder, weights=weights))


@pytest.mark.parametrize(
    ("family", "weights"),
    [*((family, "lora") for family in ("llama", "qwen", "sliding", "mixed", "hybrid")), ("llama", "full")],
)
@settings(max_examples=20)
@given(batches(), st.sampled_from([6, 16, 1000]), st.sampled_from([3, 128]), st.sampled_from([1000, 2**26]))
def test_packed_and_unpacked_give_the_same_loss_and_gradient(learners, family, weights, samples, budget, block, tile):
    learner = learners(family, weights)
    assert (learner.describe()["unpacked_reason"] is None) == (family != "hybrid")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learner, "_budget", budget)  # a call over the budget also switches on gradient checkpointing
        patch.setitem(logprobs.BLOCK_TOKENS, "cpu", block)
        patch.setattr(packing, "MIN_TRUNK", 1)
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


@pytest.mark.parametrize("budget", [40, 70])
def test_a_prompt_is_computed_once_though_its_calls_fill_several_trees(tiny_model, tmp_path, budget):
    learner = learner_for(tiny_model(), tmp_path, token_budget=budget)
    samples = siblings(list(range(60)), 4) + siblings(list(range(100, 160)), 3)
    trees, passes = pack(samples, budget), []
    assert len(trees) == 7
    learner.policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel()))
    _, gradient = packed(learner, samples)
    assert sum(passes) == sum(tree.computed for tree in trees) == 2 * 60 + 7 * 7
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
    model, samples = learners("llama", "full").policy.model, siblings([1, 2, 3], 1)
    (tree,), head = pack(samples, 100), model.get_output_embeddings().weight
    assert logprobs.sampled_logprobs(model, tree, True, with_entropy=False)[1] is None
    entropies = logprobs.sampled_logprobs(model, tree, True, with_entropy=True)[1]
    logits = model.get_output_embeddings()(logprobs._tree_states(model, tree))[2:]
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
