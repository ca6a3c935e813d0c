import itertools

import pytest

from lightning_rl import Call, Episode, InputError, Reward, RunError
from lightning_rl.config import Settings
from lightning_rl.learning.credit import Credit
from lightning_rl.records import Phase

ids = itertools.count(1)


def episode(reward, calls=1, tokens=2):
    """`reward` may be a list of Rewards, and `calls` a list of agents' names."""
    sampled = {"prompt_ids": [1], "response_ids": [2] * tokens, "logprobs": [-1.0] * tokens}
    agents = [None] * calls if isinstance(calls, int) else calls
    made = [
        Call(id=next(ids), episode_id="e", response_id="r", messages=[], agent=agent, **sampled) for agent in agents
    ]
    rewards = reward if isinstance(reward, list) else [] if reward is None else [Reward(reward)]
    return Episode(task_id="t", phase=Phase.TRAIN, calls=made, turns=len(made), rewards=rewards)


def advantages(group, **settings):
    credited = Credit(Settings(**settings)).assign([group], {})
    return [credited.advantages.get(call.id) for each in group for call in each.calls]


@pytest.mark.parametrize(
    ("method", "group", "expected"),
    [
        ("grpo", [episode(1), episode(0), episode(0), episode(0)], [1.5, -0.5, -0.5, -0.5]),
        ("rloo", [episode(1), episode(0), episode(0), episode(0)], [1, -1 / 3, -1 / 3, -1 / 3]),
        ("lightning", [episode(1, 3), episode(0, 1)], [0.5, 0.5, 0.5, -1.5]),
    ],
)
def test_worked_values(method, group, expected):
    assert advantages(group, credit=method) == pytest.approx(expected, abs=1e-5)


def test_the_baseline_counts_episodes_and_not_calls():
    group = [episode(1, 1), episode(0, 9)]
    assert advantages(group) == pytest.approx([0.7071] + [-0.7071] * 9, abs=1e-4)
    credit = Credit(Settings())
    samples, _ = credit.samples(credit.assign([group], {}), 0)
    assert [sample.weight for sample in samples] == pytest.approx([1 / 4] + [1 / 36] * 9)


@pytest.mark.parametrize("method", ["grpo", "lightning", "rloo"])
def test_nearly_equal_equal_and_lone_rewards(method):
    for other in (0.35 + 1e-12, 0.4, 1e100):
        values = advantages([episode(0.35) for _ in range(7)] + [episode(other)], credit=method)
        assert max(map(abs, values)) <= (other if method == "rloo" else 7 / 8**0.5 + 1e-9)
    assert advantages([episode(0.35) for _ in range(8)], credit=method) == [0.0] * 8
    assert advantages([episode(0.35, 2)], credit=method) == [0.0, 0.0]


def test_a_group_without_signal_costs_nothing_unless_another_term_needs_it():
    groups = [[episode(1), episode(0)], [episode(1), episode(1)]]
    for kl, computed in ((0, 2), (0.1, 4)):
        credit = Credit(Settings(learner={"kl": kl}))
        samples, totals = credit.samples(credit.assign(groups, {}), 0)
        assert (len(samples), totals.episodes, {sample.weight for sample in samples}) == (computed, 4, {1 / 8})


def test_selection_names_what_it_left_out():
    groups = [[episode(1), episode(0)], [episode(1), episode(1)]]
    credited = Credit(Settings(selection="informative")).assign(groups, {})
    assert (len(credited.episodes), list(credited.skips.values())) == (2, ["not_selected"] * 2)


def test_a_reward_that_names_an_agent_moves_only_that_agent():
    group = [episode([Reward(1), Reward(style, "style", agent="b")], ["a", "b"]) for style in (1, 0)]
    assert advantages(group, credit="rloo", reward_weights={"style": 0.5}) == [0, 0.5, 0, -0.5]


def plugin(tmp_path, function):
    path = tmp_path / "mine.py"
    path.write_text(f"from lightning_rl import hookimpl\n@hookimpl(specname='credit')\n{function}")
    return str(path)


def test_a_plugin_from_a_file_keeps_state(tmp_path):
    source = "def f(batch, state):\n state['n'] = state.get('n', 0) + 1\n"
    source += " return {c.id: state['n'] for e in batch.episodes for c in e.calls}"
    credit, state, group = Credit(Settings(credit=plugin(tmp_path, source))), {}, [episode(1)]
    assert [list(credit.assign([group], state).advantages.values()) for _ in range(2)] == [[1], [2]]


def test_a_bad_plugin_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"(?s)'mine'.*episodes"):
        Credit(Settings(credit=plugin(tmp_path, "def f(episodes): ...")))
    with pytest.raises(RunError, match="'mine' gave no finite advantage"):
        advantages([episode(1)], credit=plugin(tmp_path, "def f(batch): return {}"))
    with pytest.raises(InputError, match="Did you mean 'grpo'"):
        Credit(Settings(credit="gpro"))
