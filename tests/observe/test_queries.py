"""What the pages are told, from a store with known contents."""

import random
from contextlib import closing

import pytest
from tokenizers import Tokenizer, decoders, models

from lightning_rl.errors import InputError
from lightning_rl.observe.dashboard import tokens, views
from lightning_rl.observe.dashboard.site import Site
from lightning_rl.records import Call, Episode, Phase, Reward, Status
from lightning_rl.store import Store, queries


def user(text):
    return {"role": "user", "content": text}


def add(store, id, messages=(), reply="Fine.", agent=None, rewards=(), **facts):
    """Adds a call, and its episode if that is new."""
    store.add_episode(Episode(**{"id": id, "task_id": "t", "phase": Phase.TRAIN, "status": Status.COMPLETED} | facts))
    response = {"role": "assistant", "content": reply}
    store.add_calls([Call(episode_id=id, response_id=id, messages=list(messages), response=response, agent=agent)])
    store.put_rewards(id, rewards)


@pytest.fixture
def store(empty_store):
    made, first = empty_store, [user('Say "100%"\nnow'), user("Größe"), user("\0")]
    made.state.settings = {"reward_weights": {"style": 0.5}}
    made.state.evaluations.append({"step": 1, "policy_version": 7})
    add(made, "#1", first, rewards=[Reward(1), Reward(1, "style")], trained_step=1)
    add(made, "#2", [user("1000 more")], "A zebra", "writer", [Reward(0), Reward(9, response_id="#2")], task_id="u")
    add(made, "#3", phase=Phase.EVAL, policy_version=7, status=Status.FAILED, stderr="KeyError: x")
    return made


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, "321"),
        ({"step": "1"}, "31"),
        ({"step": "1", "phase": "train"}, "1"),
        ({"task": "u"}, "2"),
        ({"agent": "writer"}, "2"),
        ({"skipped": "stale"}, ""),
        ({"status": "failed"}, "3"),
        ({"min": "1.5", "max": "1.5"}, "1"),
        ({"max": "0"}, "2"),  # neither a call's reward nor a missing one counts
        ({"text": '"100%"\nNOW'}, "1"),
        ({"text": "100%"}, "1"),
        ({"text": "größe"}, "1"),
        ({"text": "zebra"}, "2"),
        ({"text": "keyerror"}, "3"),
        ({"text": "content"}, ""),
        ({"text": "assistant"}, ""),
        ({"text": "' OR 1 --"}, ""),
        ({"before": "1e300"}, "321"),
    ],
)
def test_a_filter_finds_exactly_its_episodes(store, query, expected):
    assert "".join(each["id"][1] for each in views.episodes(store, query)["episodes"]) == expected


@pytest.mark.parametrize("query", [{"status": "faild"}, {"step": "nan"}, {"before": "yesterday"}])
def test_a_bad_filter_is_named(store, query):
    with pytest.raises(InputError, match=next(iter(query))):
        views.episodes(store, query)


def test_a_search_that_runs_out_of_time_goes_on_without_a_gap_or_a_repeat(store, monkeypatch):
    monkeypatch.setattr(views, "SEARCH_SECONDS", -1)
    monkeypatch.setattr(views, "PAGE", 2)
    monkeypatch.setattr(queries, "SLICE", 7)
    for place in range(40):
        add(store, f"e{place}", reply="needle" if place % 3 else "hay")
    store.delete_episodes([f"e{place}" for place in range(10, 30)])
    found, query, sizes = [], {"text": "needle"}, set()
    while query.get("before") != "None":
        part = views.episodes(store, query)
        found += [each["id"] for each in part["episodes"]]
        sizes.add(len(part["episodes"]))
        query["before"] = str(part["before"])
    assert found == [f"e{place}" for place in reversed(range(40)) if place % 3 and not 10 <= place < 30]
    assert {0, 2} <= sizes


def test_lists_filters_and_comparisons_show_the_episodes_one_reward(store):
    rng, expected = random.Random(0), {}
    store.state.settings = {"reward_weights": (weights := {"style": 0.5, "length": -2, "unused": 0})}
    store.state.evaluations.append({"step": 2, "policy_version": 8})
    targets = [
        {},
        {"agent": "writer"},
        {"agent": "critic"},
        {"response_id": "r"},
        {"agent": "writer", "response_id": "r"},
    ]
    kinds = [{"name": name, **target} for name in ("right", *weights) for target in targets]
    for id in map(str, range(30)):
        chosen = rng.sample(kinds, rng.randrange(5))
        rewards = [Reward(rng.randint(-8, 8) / 4, shaped=rng.random() < 0.5, **kind) for kind in chosen]
        add(store, id, rewards=rewards, task_id=id, phase=Phase.EVAL, policy_version=8)
        expected[id] = Episode(task_id=id, phase=Phase.EVAL, rewards=rewards).score(weights)

    def listed(**bounds):
        return {each["id"]: each["reward"] for each in views.episodes(store, {"step": "2", **bounds})["episodes"]}

    assert listed() == expected and None in expected.values()
    assert listed(min="0", max="1") == {
        id: value for id, value in expected.items() if value is not None and 0 <= value <= 1
    }
    assert {id: views.episode(store, {"id": id})["episode"]["reward"] for id in expected} == expected
    assert {each["id"]: each["after"] for each in views.compare(store, {})["tasks"]} == expected | {"#3": None}


def test_interleaved_and_rewritten_conversations_show_only_what_is_new(store):
    def said(text):
        return {"role": "assistant", "content": text}

    add(store, "team", [user("Write")], "Draft")
    add(store, "team", [user("Check"), said("Draft")], "Wrong")
    add(store, "team", [user("Write"), said("Draft "), user("Again")], "Better")
    add(store, "team", [user("Write"), said("A summary"), user("Finish")])
    calls = views.episode(store, {"id": "team"})["episode"]["calls"]
    assert [(call["earlier"], [each["text"] for each in call["messages"]]) for call in calls] == [
        (0, ["Write"]),
        (0, ["Check", "Draft"]),
        (2, ["Again"]),
        (1, ["A summary", "Finish"]),
    ]


def test_a_refused_request_of_any_shape_can_be_read(store):
    odd = {"role": "assistant", "content": [7, {"type": "image_url"}], "tool_calls": [1, {"function": {"name": {}}}]}
    add(store, "odd", [odd, {"role": "user", "content": 5, "tool_calls": "none"}])
    (call,) = views.episode(store, {"id": "odd"})["episode"]["calls"]
    assert [(each["attachments"], each["tool_calls"]) for each in call["messages"]] == [
        (["image_url"], [("{}", "")]),
        ([], []),
    ]


def test_a_late_branch_is_compared_from_where_it_begins(store):
    for _ in range(40):
        add(store, "late", group_id="g", parent_id="#1", branch_point=20)
    (branch,) = views.compare(store, {"episode": "late"})["episodes"]
    assert (branch["calls"][-1]["place"], len(branch["advantages"]), branch["recorded"]) == (31, 40, 40)


def test_held_out_tasks_are_compared_worst_change_first(store):
    store.state.evaluations.clear()
    for version, rewards in enumerate([(1, 0, 1), (1, 1, 0)]):
        store.state.evaluations.append({"step": version, "policy_version": version, "conditions": "c0"})
        for task, reward in zip("abc", rewards, strict=True):
            facts = {"task_id": task, "phase": Phase.EVAL, "policy_version": version, "group_id": f"eval/c0/{task}"}
            add(store, f"{task}{version}", [user(task)], rewards=[Reward(reward)], **facts)
    tasks = views.compare(store, {})["tasks"]
    assert [(each["prompt"], each["before"], each["after"]) for each in tasks] == [
        ("c", 1, 0),
        ("b", 0, 1),
        ("a", 1, 1),
    ]
    assert [each["id"] for each in views.compare(store, {"task": "b"})["episodes"]] == ["b0", "b1"]


def test_tokens_keep_their_spaces_and_join_to_make_a_character():
    tokenizer = Tokenizer(models.BPE({"▁a": 0, "▁caf": 1, "<0xC3>": 2, "<0xA9>": 3}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    pieces = tokens.pieces(tokenizer, [0, 1, 2, 3, 0, 2], [-1, -2, -3, -4, -5, -6])
    assert pieces == [("a", -1), (" caf", -2), ("é", -7), (" a", -5), ("\ufffd", -6)]


def test_a_poll_of_the_overview_brings_only_what_is_new(project):
    project.run_dir.mkdir()
    with closing(Store(project.run_dir, create=True)) as store:
        site = Site([project.run_dir])
        store.state.decisions.append({"action": "promoted", "version": 1})
        held = {"held": site._overview(store, {})["cursor"]}
        store.state.decisions.append(new := {"action": "promoted", "version": 2})
        [run] = site._overview(store, held)["runs"]
        assert (run["kept"]["decisions"], run["decisions"]) == (1, [new])
        store.state.decisions.clear()
        store.state.decisions.append(new)
        [run] = site._overview(store, held)["runs"]
        assert (run["kept"]["decisions"], run["decisions"]) == (0, [new])
