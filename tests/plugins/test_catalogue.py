"""Each method on worked values."""

import itertools
import math
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
import torch
from msgspec.structs import replace

from lightning_rl import Batch, Call, Episode, InputError, Plan, Reward, Tokens
from lightning_rl.config import Settings
from lightning_rl.hooks import Method, installed
from lightning_rl.learning.credit import Credit
from lightning_rl.loop.figures import of_batch
from lightning_rl.records import Phase, Skip, Task, Totals
from lightning_rl_plugins.credit import critic

ids = itertools.count(1)


def episode(reward, own=(None,), tokens=1, seen=None, agents=None, **more):
    """`own` has each call's own reward, and `seen` what each was last told."""
    calls = [
        Call(
            id=(number := next(ids)),
            index=index,
            episode_id="e",
            response_id=f"r{number}",
            messages=[
                {"role": "assistant", "content": str(number)},
                {"role": "user", "content": seen[index] if seen else ""},
            ],
            agent=agents[index] if agents else None,
            reward=value,
            prompt_ids=[1],
            response_ids=[2] * tokens,
            logprobs=[-1.0] * tokens,
        )
        for index, value in enumerate(own)
    ]
    rewards = [] if reward is None else [Reward(reward)]
    return Episode(
        **{"task_id": "t"} | more, phase=Phase.TRAIN, calls=calls, turns=len(calls), rewards=rewards, reward=reward
    )


def group(*rewards):
    return list(map(episode, rewards))


def advantages(groups, name, **own):
    given = Credit(Settings(credit=name, methods={name: own})).assign(groups, {}).advantages
    return [given.get(call.id) for each in itertools.chain(*groups) for call in each.calls]


LOCAL = [episode(team, [local]) for team, local in [(1, 0.5), (0, 0.5), (0, 0), (0, 0)]]
WORKED = [
    ("dr-grpo", {}, [group(1, 0, 0, 0)], [0.75, -0.25, -0.25, -0.25]),
    ("lite-ppo", {}, [group(1, 0), group(1, 1)], [1, -1, 0, 0]),
    ("reinforce++", {}, [[episode(1)], [episode(0, tokens=3)]], [1.5, -0.5]),
    ("reinforce++", {"baseline": True}, [group(1, 0), group(5, 5)], [1.2247, -1.2247, 0, 0]),
    ("discounted", {}, [[episode(1, [0, 0, 0])]], [value - 2.8525 / 3 for value in (0.9025, 0.95, 1)]),
    ("gigpo", {}, [[episode(1, [0, 0], seen="ab"), episode(0, [0, 0], seen="ac")]], [0.975, 0.5, -0.975, -0.5]),
    ("per-agent", {}, [LOCAL], [1.414, 0, -0.707, -0.707]),
    ("per-agent", {}, [[episode(0, [1, 9], agents="ab"), episode(0, [9, 0], agents="ba")]], [0.707, 0, 0, -0.707]),
    ("mars", {}, [[episode(0, [1, 2]), episode(0, [0, 0])]], [1.75, 0.75, -1.25, -1.25]),
    ("per-family", {}, [[episode(1, tokens=3), episode(0)]], [0.5, -1.5]),
]


@pytest.mark.parametrize(("name", "own", "groups", "expected"), WORKED, ids=[case[0] for case in WORKED])
def test_credit(name, own, groups, expected):
    assert advantages(groups, name, **own) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", sorted(set(installed()["credit"]) - {"critic"}))
def test_equal_rewards_give_exactly_nothing(name):
    assert advantages([group(0.35, 0.35, 0.35)], name) == [0, 0, 0]


def test_families_are_standardised_apart_and_must_be_named():
    settings = Settings(credit="per-family")
    groups = [[episode(1, tokens=3), episode(0)], [episode(1, task_id="u"), episode(0, task_id="u")]]
    credit = Credit(settings, [Task("t", {"family": "sql"}), Task("u", {"family": "maths"})])
    assert list(credit.assign(groups, {}).advantages.values()) == pytest.approx([0.5, -1.5, 0.707, -0.707], abs=1e-3)
    with pytest.raises(InputError, match="Task u has no field 'family'"):
        Credit(settings, [Task("u", {})]).assign(groups, {})


def test_feedback_on_one_reply_credits_the_calls_up_to_it():
    rewarded_late = episode(None, [None, 1, None])
    rewarded_late.calls[1].skipped = Skip.HOSTED
    groups = [[episode(None, [0, None]), rewarded_late]]
    assert advantages(groups, "discounted") == [-0.5, None, 0.5, None, None]
    assert advantages(groups, "grpo") == [None] * 5


def with_choices(made, count):
    """Its last request gets this many choices, each of which the store gives the request's reward."""
    last = made.calls[-1]
    made.calls += [replace(last, id=next(ids), index=last.index + n, choice=n) for n in range(1, count)]
    return made


@pytest.mark.parametrize("name", ["discounted", "mars", "gigpo", "per-agent", "critic"])
def test_the_choices_of_a_request_are_one_turn_and_share_its_advantage(name):
    worse, better = advantages([[episode(None, [1]), episode(None, [1.5])]], name)
    assert worse < better
    assert advantages([[with_choices(episode(None, [1]), 4), episode(None, [1.5])]], name) == [worse] * 4 + [better]


@pytest.mark.parametrize(
    ("skipped", "expected"), [([1], [1, None, 1, 1]), ([1, 2, 3], [1, None, None, None])], ids=["one", "all"]
)
def test_a_reward_counts_once_when_choices_cannot_be_trained(skipped, expected):
    made = with_choices(episode(0, [None, 3]), 3)
    for place in skipped:
        made.calls[place].skipped = Skip.BAD_LOGPROBS
    other = episode(0, [None, 1] if len(skipped) == 1 else [1])
    assert advantages([[made, other]], "mars")[:4] == expected


def test_a_selection_counts_a_requests_reward_once_and_leaves_out_all_its_choices():
    credit = Credit(Settings(credit="discounted", selection="informative"))
    credited = credit.assign([[with_choices(episode(None, [1]), 4), episode(None, [1])]], {})
    assert list(credited.skips.values()) == [Skip.NOT_SELECTED] * 5


def test_generalised_advantage_estimation():
    assert critic.estimates([0, 1], [0.5, 0.6], critic.Settings()) == pytest.approx([0.431, 0.4])


def test_the_critic_learns_which_call_decides_and_never_judges_what_it_was_fitted_to():
    credit = Credit(Settings(credit="critic", methods={"critic": {"trace": 0, "discount": 1}}))
    state, rng = {}, Random(0)
    for _ in range(10):
        wins = [rng.random() < 0.5 for _ in range(32)]
        batch = [episode(float(won), [0, 0, 0], seen=["start", "choose", "won" if won else "lost"]) for won in wins]
        given = credit.assign([batch], state).advantages
    for each, won in zip(batch, wins, strict=True):
        assert [given[call.id] for call in each.calls] == pytest.approx([0, won - 0.5, 0], abs=0.2)
    assert advantages([[episode(1, seen=["unique"])]], "critic") == [1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1 / 60, 1 / 60, 1 / 60, 1 / 10]),
        ({"loss": "gspo"}, [1 / 40, 1 / 40, 1 / 40, 1 / 20]),
        ({"loss": "dapo"}, [1 / 35] * 4),
        ({"credit": "dr-grpo", "max_tokens": 50}, [1 / 100] * 4),
        ({"loss": "dapo", "average": "episode"}, [1 / 60, 1 / 60, 1 / 60, 1 / 10]),
    ],
)
def test_what_weighs_equally(settings, expected):
    credit = Credit(Settings(**settings))
    samples, _ = credit.samples(credit.assign([[episode(1, [None] * 3, 10), episode(0, tokens=5)]], {}), 0)
    assert [sample.weight for sample in samples] == pytest.approx(expected)


def loss(name, changes, advantage=1.0, sampler=0.0, calls=None):
    """The loss of tokens whose log-probability is now -2, and its gradient."""
    now = torch.full([len(changes)], -2.0, requires_grad=True)
    old, ones = now.detach() - torch.tensor(changes), torch.ones(len(changes))
    calls = torch.tensor(calls or [0] * len(changes))
    tokens = Tokens(now, old, old + sampler, advantage * ones, ones / len(ones), calls, calls, Totals(1, 1, 1), -now)
    (value := Method("loss", name, {})(tokens=tokens)).backward()
    return pytest.approx([value.item(), *now.grad.tolist()], abs=1e-5)


def test_losses():
    assert loss("clipped", [math.log(1.5)]) == [-1.2, 0]
    assert loss("clipped", [0.0], sampler=-math.log(3)) == [-2, -2]
    assert loss("dapo", [math.log(1.5)]) == [-1.28, 0]
    assert loss("loop", [math.log(1.5)]) == [-1.1, 0]
    assert loss("loop", [0.0], advantage=0.009) == [0, 0]
    assert loss("gspo", [0.2, -0.1]) == [-1.0004, 0, 0]
    assert loss("gspo", [0.2, -0.2, 0.2], calls=[0, 0, 1]) == [-3.0004 / 3, -1 / 3, -1 / 3, 0]
    assert loss("cispo", [math.log(6)]) == [10, -5]
    assert loss("entropy-bonus", [0.0], advantage=0.0) == [-0.002, 0.001]


def selected(name, groups, own=None, **arguments):
    arguments = {"state": {}, "step": 0, "size": 2, "round": 1} | arguments
    return Method("select", name, {name: own or {}})(batch=Batch(groups), **arguments)


def test_variance_filtering():
    groups = [group(1, 1), group(1, 0), group(0.6, 0.4), group(0, 0)]
    assert selected("variance", groups).groups == [groups[1]]


def test_refilling_asks_for_more_until_the_batch_is_full_or_the_rounds_are_spent():
    mixed, flat = group(1, 0), group(1, 1)
    assert selected("refill", [mixed, flat]) == Batch([mixed], wants_more=True)
    assert selected("refill", [mixed, flat], round=10) == Batch([mixed])
    assert selected("refill", [mixed, flat, mixed, mixed], round=2) == Batch([mixed, mixed])


def test_rewards_for_calls_are_signal_and_equal_rewards_are_not():
    credit = Credit(Settings(credit="discounted", selection="informative"))
    assert list(credit.assign([[episode(None, [1]), episode(None, [0])]], {}).advantages.values()) == [0.5, -0.5]
    groups = [[episode(1, [None] * 3), episode(1, [None] * 3)]]
    credited = Credit(Settings(credit="discounted")).assign(groups, {})
    figures = of_batch(groups, credited.advantages, credited.skips)
    assert (figures["groups_with_signal"], figures["all_high"], figures["entropy"]) == (0, 1, 1)


def test_resample_on_correct_keeps_the_ratio_and_the_cleanest():
    episodes = [episode(float(place < 12), answer="yes") for place in range(32)]
    for place, each in enumerate(episodes[:12]):
        each.rewards.append(Reward(-0.1 if place % 2 else 0.1, "tool-errors", "r"))
    assert selected("resample-correct", [episodes]).groups == [episodes[:12:2] + episodes[12:22]]
    (kept,) = selected("resample-correct", [episodes[10:]]).groups
    assert Batch.returns(kept) == [1, 1] + [0] * 9


def test_self_imitation_replays_what_still_beats_the_median():
    state = {"means": [0.2, 0.4], "episodes": [["good", 1.0, 45], ["weak", 0.3, 45], ["old", 1.0, 39]]}
    fresh = group(1.0, 0.8)
    assert selected("self-imitation", [fresh], state=state, step=50).recalled == {
        "good": pytest.approx(0.6 * 0.1464, 1e-3)
    }
    assert [entry[0] for entry in state["episodes"]] == ["good", "weak", fresh[0].id]


def test_recalled_episodes_are_trained_but_keep_their_recorded_advantages():
    first, state = group(1, 0), {}
    credit = Credit(Settings(selection="self-imitation"), recall={each.id: each for each in first}.get)
    credit.assign([first], state, step=199)
    credited = credit.assign([group(0, 0)], state, step=200)
    assert [sample.advantage for sample in credit.samples(credited, 0)[0]] == [0.75]
    assert first[0].calls[0].id not in credited.advantages


@pytest.mark.parametrize(("length", "expected"), [(16384, []), (18432, [-0.5]), (20480, [-1])])
def test_the_overlong_penalty(length, expected):
    long = episode(1, tokens=length)
    long.calls[0].sampling = {"max_tokens": 20480}
    shape = Method("shape", "overlong", {})
    assert [reward.value for reward in shape(episode=long, spans=[])] == pytest.approx(expected)
    long.phase = Phase.EVAL
    assert shape(episode=long, spans=[]) == []


def test_schedules():
    def planned(name, step=0, seed=0):
        scores = {"easy": [1] * 8, "hard": [0] * 8, "even": [0, 1] * 4, "new": []}
        return Method("schedule", name, {})(plan=Plan("easy"), scores=scores, step=step, random=Random(seed))

    assert [planned("scaling-inter", step) for step in (0, 150, 900)] == [Plan("easy", cap) for cap in (10, 20, 30)]
    drawn = [planned("pass-rate", seed=seed).task_id for seed in range(400)]
    shares = [drawn.count(name) / 400 for name in ("easy", "hard", "even", "new")]
    assert shares == pytest.approx([0.01 / 0.54] * 2 + [0.26 / 0.54] * 2, abs=0.05)


def test_plugins_lists_every_method_and_one_from_a_package(project):
    source = Path(__file__).parents[2] / "examples/plugin"
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        project.folder / "site",
        source,
    ]
    subprocess.run(install, check=True)
    env = {"PYTHONPATH": str(project.folder / "site")}
    listed = project.run("plugins", "--json", env=env).json
    assert listed["credit"]["median"]["settings"]["limit"]["default"] == 1
    assert all(plugin["summary"].endswith(".") for own in listed.values() for plugin in own.values())
    assert "discount = 0.95" in project.run("plugins").stdout
    check = "from lightning_rl.hooks import Method; Method('credit', 'median', {'median': {'limit': 2}})"
    subprocess.run([sys.executable, "-c", check], env=project.env | env, check=True)
