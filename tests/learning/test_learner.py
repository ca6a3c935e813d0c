import json
import math
from unittest.mock import Mock

import msgspec
import pytest
import torch

from lightning_rl import InputError, RunError
from lightning_rl.config import Settings
from lightning_rl.engines.modeling.loading import load_model, output_logits
from lightning_rl.learning.learner import passes, ranks
from lightning_rl.learning.learner.distillation import Teacher
from lightning_rl.learning.learner.imitation import imitated, imitation_batches
from lightning_rl.learning.learner.learner import Learner
from lightning_rl.learning.learner.muon import A_STEP
from lightning_rl.records import PolicyVersion, Sample
from support.reference import cross_entropy, learner_for, packed, relative_error, row_logprobs, totals, unpacked
from support.tiny import TH, VOCABULARY


def call(prompt, response, **more):
    prompt, response = (list(part.encode()) if isinstance(part, str) else part for part in (prompt, response))
    values = {"logprobs": [-5.0] * len(response), "advantage": 1.0, "weight": 0.1} | more
    return Sample(prompt_ids=prompt, response_ids=response, **values)


GROUP = [call("What is 6 x 7?", "42"), call("What is 6 x 7?", "48", advantage=-1.0), call("What is 1 + 1?", "2")]


@pytest.fixture
def learner(tiny_model, tmp_path):
    return learner_for(tiny_model(), tmp_path)


def test_a_step_makes_the_better_reply_likelier_than_it_was_beside_the_worse(learner):
    def margin():
        return sum(learner.score(GROUP[0], "policy")) - sum(learner.score(GROUP[1], "policy"))

    before = margin()
    learner.step(GROUP, totals(GROUP))
    assert margin() > before + 0.01


def test_later_updates_are_clipped_against_the_policy_from_before_the_step(tiny_model, tmp_path, monkeypatch):
    norms, clip = [], ranks.clip_gradients
    monkeypatch.setattr(ranks, "clip_gradients", lambda *given: norms.append(clip(*given)) or norms[-1])
    learner, sample = learner_for(tiny_model(), tmp_path, epochs=8, learning_rate=3e-3), call("Hi", "4")
    sample.logprobs = learner.score(sample, "policy")
    _, figures = learner.step([sample], totals([sample]))
    assert (figures["updates"], figures["tokens_packed"]) == (8, 2) and figures["logprob_gap"] < 1e-5
    assert norms[0] > 0 and norms[-1] == 0


def test_a_word_sampled_as_two_tokens_is_trained_as_the_two(learner):
    two, one = [call("Say:", "th")], [call("Say:", [TH])]
    gradient = packed(learner, two)[1]
    assert relative_error(gradient, unpacked(learner, two)[1]) < 1e-4
    assert relative_error(gradient, unpacked(learner, one)[1]) > 0.5


def test_dropped_thinking_and_interleaved_agents_are_trained_in_their_real_contexts(learner):
    calls = [
        call("A: q1 ", "<think>hm</think>a1"),
        call("B: q1 ", "b1", advantage=-0.5),
        call("A: q1 a1 q2 ", "a2"),
        call("B: q1 b1 q2 ", "b2", advantage=-0.5),
    ]
    figures, gradient = packed(learner, calls)
    assert relative_error(gradient, unpacked(learner, calls)[1]) < 1e-4
    assert figures.tokens_packed == len("A: q1 <think>hm</think>a") + len("a1 q2 a") + len("B: q1 b1 q2 b")


def test_a_constrained_call_has_importance_1_no_gap_and_no_loss_on_forced_tokens(learner):
    figures, gradient = packed(learner, [call("Pick:", "{y}", logprobs=[0.0, -0.7, 0.0], constrained=True)])
    assert figures.gaps == []
    free = call("Pick:{", "y")
    free.logprobs = learner.score(free, "policy")
    assert relative_error(gradient, unpacked(learner, [free])[1]) < 1e-4


def test_stale_calls_count_as_drift_and_not_as_gap(learner):
    fresh = call("a", "bc")
    fresh.logprobs = learner.score(fresh, "policy")
    stale = msgspec.structs.replace(fresh, logprobs=[value - 0.25 for value in fresh.logprobs], fresh=False)
    figures, _ = packed(learner, [fresh, stale])
    assert figures.gaps + figures.drifts == pytest.approx([0, 0, 0.25, 0.25], abs=1e-5)


def test_the_kl_term_is_against_the_model_with_its_adapter_off(tiny_model, tmp_path):
    learner = learner_for(tiny_model(), tmp_path, kl=0.5)
    sample = call("abc", "def", advantage=0.0)
    with torch.no_grad(), learner.policy.acting_as(None):
        base = row_logprobs(learner.policy.model, sample.prompt_ids, sample.response_ids)
    difference = base - torch.tensor(learner.score(sample, "policy"))
    expected = difference.exp() - difference - 1
    figures, gradient = packed(learner, [sample])
    assert figures.divergences == pytest.approx(expected.tolist(), rel=1e-3, abs=1e-6)
    assert figures.loss == pytest.approx(0.5 * 0.1 * expected.sum().item(), rel=1e-3)
    assert gradient.norm() > 0


SYSTEM = "Answer with one query on the tables of states, cities and rivers. "
DEMONSTRATIONS = [
    call(SYSTEM + question, reply, logprobs=[])
    for question, reply in [("Largest state?", "SELECT a"), ("Largest state?", "SELECT bc"), ("Longest river?", "d")]
]


@pytest.mark.parametrize("budget", [90, 1000], ids=["two trees on one trunk", "one tree"])
def test_imitation_is_cross_entropy_row_by_row_with_shared_tokens_computed_once(tiny_model, tmp_path, budget):
    learner = learner_for(tiny_model(), tmp_path, token_budget=budget)
    figures, gradient = packed(learner, imitated(DEMONSTRATIONS)[0])
    loss, expected = cross_entropy(learner, DEMONSTRATIONS)
    assert figures.loss == pytest.approx(loss, rel=1e-5)
    assert relative_error(gradient, expected) < 1e-4
    assert figures.tokens_packed == len(SYSTEM + "Largest state?SELECT b" + "ongest river?")


def test_imitated_tokens_add_their_term_and_are_hidden_from_the_loss_plugin_and_the_gap(tiny_model, tmp_path):
    learner = learner_for(tiny_model(), tmp_path, kl=0.5)
    references, _ = imitated([call("What is 6 x 7?", "45", logprobs=[]), *DEMONSTRATIONS])
    (sampled, ours), (copied, theirs) = packed(learner, GROUP), packed(learner, references)
    shown, plugin = [], learner._loss.plugin
    learner._loss.plugin = Mock(wraps=plugin, side_effect=lambda tokens: shown.append(tokens) or plugin(tokens=tokens))
    both, gradient = packed(learner, GROUP + references)
    assert relative_error(gradient, ours + theirs) < 1e-4
    assert both.loss == pytest.approx(sampled.loss + copied.loss, rel=1e-5)
    assert both.gaps + both.divergences == pytest.approx(sampled.gaps + sampled.divergences, abs=1e-4)
    assert [tokens.calls.tolist() for tokens in shown] == [[0, 1, 1, 2, 2]]


def test_tokens_on_which_engine_and_learner_differ_widely_are_masked_and_counted(tiny_model, tmp_path):
    learner, sample = learner_for(tiny_model(), tmp_path, mask_outliers=True), call("Hi", "abcd")
    ratios = [0.49, 0.51, 4.9, 5.1]
    sample.logprobs = [
        own - math.log(ratio) for own, ratio in zip(learner.score(sample, "policy"), ratios, strict=True)
    ]
    figures, gradient = packed(learner, [sample])
    assert figures.outliers == [True, False, False, True]
    middle = call("Hia", "bc", logprobs=sample.logprobs[1:3])
    assert relative_error(gradient, unpacked(learner, [middle])[1]) < 1e-4


def test_distillation_moves_the_policys_own_samples_towards_the_teacher(tiny_model, learner):
    teacher = Teacher(str(tiny_model(seed=1)), torch.device("cpu"), torch.float32)
    samples = [call("Say:", reply, advantage=0.0) for reply in ("ab", "ac", "xyz")]
    rows = [
        row_logprobs(load_model(tiny_model(seed=1), "cpu", torch.float32), s.prompt_ids, s.response_ids)
        for s in samples
    ]
    wanted = teacher.logprobs(samples, 1000)
    assert [pytest.approx(row.tolist(), abs=1e-4) for row in rows] == wanted

    def differences():
        return [
            torch.tensor(theirs) - torch.tensor(learner.score(s, "policy"))
            for s, theirs in zip(samples, wanted, strict=True)
        ]

    for sample, difference in zip(samples, before := differences(), strict=True):
        sample.logprobs, sample.token_advantages = learner.score(sample, "policy"), difference.tolist()
    learner.step(samples, totals(samples))
    assert torch.cat(differences()).norm() < torch.cat(before).norm() - 0.01


@pytest.mark.parametrize("family", ["llama", "tied"])
def test_under_bfloat16_the_heads_product_is_made_in_float32(tiny_model, family):
    model = load_model(tiny_model(family), "cpu", torch.bfloat16)
    hidden = torch.randn(3, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        logits = output_logits(model, hidden)
    assert torch.allclose(logits.double(), hidden.double() @ model.lm_head.weight.double().T, atol=1e-5)
    assert model.get_input_embeddings().weight.dtype == torch.bfloat16


@pytest.mark.parametrize(("shared", "sizes"), [(10, [12] * 4), (160, [16] * 3), (1000, [24] * 2)])
def test_imitations_batches_grow_with_the_prompt_that_they_share(shared, sizes):
    samples = [call([1] * shared + [number] * 5, "reply", episode=number) for number in range(48)]
    assert list(map(len, imitation_batches(samples))) == sizes


def test_imitation_keeps_an_episodes_calls_in_one_batch():
    samples = [call([number] * 5, "reply", episode=number // 20) for number in range(48)]
    assert list(map(len, imitation_batches(samples))) == [20, 20, 8]


def test_bfloat16_with_checkpointing_points_the_same_way_as_float32(tiny_model, tmp_path, learner):
    low = learner_for(tiny_model(), tmp_path, "bfloat16", gradient_checkpointing=True)
    for name, parameter in low.policy.parameters.items():
        assert parameter.dtype == torch.float32
        parameter.data.copy_(learner.policy.parameters[name])
    assert relative_error(packed(low, GROUP)[1], packed(learner, GROUP)[1]) < 0.1


def test_the_head_never_makes_more_logits_than_a_tile(learner, monkeypatch):
    monkeypatch.setattr("lightning_rl.learning.learner.logprobs.TILE_LOGITS", 4 * VOCABULARY)
    rows = []
    learner.policy.model.lm_head.register_forward_hook(lambda _, __, output: rows.append(len(output)))
    packed(learner, [call("a long prompt whose tokens need no logits", "ten tokens")])
    assert rows[:3] == [4, 4, 2]
    assert max(rows) == 4


def short_of_memory(monkeypatch, most_tokens, most_depth=1000):
    real = passes.hidden_states

    def limited(model, tokens, depths, attend):
        if depths.max() > most_depth:
            torch.empty(2**60, dtype=torch.uint8)  # a CPU's way to say so
        if len(tokens) > most_tokens:
            raise torch.OutOfMemoryError
        return real(model, tokens, depths, attend)

    monkeypatch.setattr(passes, "hidden_states", limited)


def test_running_out_of_memory_halves_the_budget_and_gives_the_same_step(tiny_model, tmp_path, monkeypatch):
    _, expected = learner_for(tiny_model(), tmp_path).step(GROUP, totals(GROUP))
    short_of_memory(monkeypatch, 16)
    _, figures = learner_for(tiny_model(), tmp_path, token_budget=64).step(GROUP, totals(GROUP))
    assert figures["token_budget"] == 16
    assert figures["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


def test_a_call_that_fits_at_no_budget_is_left_out_and_the_rest_are_trained(tiny_model, tmp_path, monkeypatch):
    _, expected = learner_for(tiny_model(), tmp_path).step(GROUP, totals(GROUP))
    learner = learner_for(tiny_model(), tmp_path, token_budget=64)
    short_of_memory(monkeypatch, 64, most_depth=100)
    _, figures = learner.step([*GROUP, call("long " * 40, "one")], totals(GROUP))
    assert 100 < learner.longest_call < 203 and figures["token_budget"] == 64
    assert figures["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


def test_the_loss_of_imitation_is_the_mean_over_the_calls_that_fit(tiny_model, tmp_path, monkeypatch):
    shown = [msgspec.structs.replace(each, logprobs=[]) for each in [*GROUP, call("long " * 40, "one")]]
    learner = learner_for(tiny_model(), tmp_path, token_budget=64)
    expected = learner.imitation_loss(shown[:-1])
    short_of_memory(monkeypatch, 64, most_depth=100)
    assert learner.imitation_loss(shown) == pytest.approx(expected, rel=1e-4)


def test_a_teacher_leaves_out_a_call_that_does_not_fit(tiny_model, tmp_path, monkeypatch):
    learner = learner_for(tiny_model(), tmp_path, token_budget=64)
    teacher = Teacher(str(tiny_model(seed=1)), torch.device("cpu"), torch.float32)
    short_of_memory(monkeypatch, 64, most_depth=100)
    read = learner.read_by(teacher, [call("long " * 40, "one"), *GROUP])
    assert list(map(len, read)) == [0, *(len(each.response_ids) for each in GROUP)]


def test_a_model_that_can_train_no_call_says_what_helps(learner, monkeypatch):
    short_of_memory(monkeypatch, 4)
    with pytest.raises(RunError, match="Use a smaller model"):
        learner.step(GROUP, totals(GROUP))


def test_each_role_trains_only_its_own_adapter(tiny_model, tmp_path):
    learner = learner_for(tiny_model(), tmp_path, train_agents=["writer", "a.b/c"], adapter_per_agent=True)
    samples = [msgspec.structs.replace(sample, role="a.b/c") for sample in GROUP]
    before = {role: learner.score(GROUP[0], role) for role in ("writer", "a.b/c", None)}
    version, _ = learner.step(samples, totals(samples))
    assert [role for role, scores in before.items() if learner.score(GROUP[0], role) != scores] == ["a.b/c"]
    assert len(set(version.adapters.values())) == 2


@pytest.mark.parametrize("weights", ["lora", "full"])
def test_a_resumed_learner_takes_the_step_that_a_straight_one_takes(tiny_model, tmp_path, weights):
    settings = Settings(model=str(tiny_model()), dtype="float32", learner={"weights": weights, "device": "cpu"})
    straight = Learner(settings, tmp_path, PolicyVersion(0))
    version, _ = straight.step(GROUP, totals(GROUP))
    resumed = Learner(settings, tmp_path, version)
    for learner in (straight, resumed):
        learner.step(GROUP[1:], totals(GROUP))
    for name, parameter in straight.policy.parameters.items():
        assert torch.allclose(parameter, resumed.policy.parameters[name], atol=1e-7)
    # Nothing in a checkpoint is a pickle.
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".json", ".safetensors"}


def test_a_checkpoint_of_a_newer_format_is_refused(tiny_model, tmp_path, learner):
    version, _ = learner.step(GROUP, totals(GROUP))
    (tmp_path / "versions/1/checkpoint.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        Learner(Settings(model=str(tiny_model())), tmp_path, version)


def test_muon_moves_each_matrix_by_its_step_and_resumes_with_its_momentum(tiny_model, tmp_path):
    samples = [Sample(prompt_ids=[1, 2, n], response_ids=list(range(n, n + 9))) for n in range(3, 15)]
    learner = learner_for(tiny_model(), tmp_path)
    name, matrix = next((name, each) for name, each in learner.policy.parameters.items() if ".lora_A" in name)
    before, width = matrix.detach().clone(), learner.policy.model.config.hidden_size
    first, _ = learner.imitate(samples)
    assert (matrix - before).square().mean().sqrt().item() == pytest.approx(A_STEP / width**0.5, rel=0.35)

    resumed = Learner(Settings(model=str(tiny_model()), dtype="float32"), tmp_path, learner.save(1))
    second, _ = learner.imitate(samples)
    resumed.imitate(samples)
    assert second.loss < first.loss
    assert torch.allclose(resumed.policy.parameters[name], matrix, atol=1e-6)


@pytest.mark.parametrize("weights", ["lora", "full"])
def test_leaving_the_device_between_steps_changes_no_update(tiny_model, tmp_path, weights):
    settings = Settings(model=str(tiny_model("tied")), dtype="float32", learner={"weights": weights, "device": "cpu"})
    samples = [Sample(prompt_ids=[1, 2, 3], response_ids=[4, 5], logprobs=[-5.5] * 2, advantage=1, weight=1)]
    for name in ("stays", "leaves"):
        learner = Learner(settings, tmp_path / name, PolicyVersion(0))
        for _ in range(3):
            learner.step(samples, totals(samples))
            if name == "leaves":
                learner.move_to(torch.device("cpu"))
    for file in (tmp_path / "stays/versions/3").rglob("*.safetensors"):
        assert file.read_bytes() == (tmp_path / "leaves" / file.relative_to(tmp_path / "stays")).read_bytes()
