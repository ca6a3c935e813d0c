"""What the pages are told, from a store with known contents."""

import base64
import hashlib
import io
import json
import random
import time

import msgspec
import orjson
import pytest
from PIL import Image
from tokenizers import Tokenizer, decoders, models

from lightning_rl.errors import InputError
from lightning_rl.images import FORMATS, data_url
from lightning_rl.observe import diagnosis
from lightning_rl.observe.dashboard import comparisons, overview, pictures, tokens, views
from lightning_rl.observe.diagnosis import diagnose
from lightning_rl.records import Episode, Fault, Phase, Release, Reward, Status
from lightning_rl.store import prefixes, search
from lightning_rl.store.state import Conditions, Underway
from support.pages import add, step, user
from support.vision import picture, saying


@pytest.fixture
def store(empty_store):
    made, first = empty_store, [user('Say "100%"\nnow'), user("Größe"), user("\0")]
    made.state.settings = {"reward_weights": {"style": 0.5}}
    made.state.evaluations.append({"step": 1, "policy_version": 7, "name": "n_w"})
    add(made, "#1", first, rewards=[Reward(1), Reward(1, "style")], trained_step=1)
    add(made, "#2", [user("1000 more")], "A zebra", "writer", [Reward(0), Reward(9, response_id="#2")], task_id="u")
    add(
        made,
        "#3",
        phase=Phase.EVAL,
        policy_version=7,
        group_id="eval/n_w/t",
        status=Status.FAILED,
        stderr="KeyError: x",
    )
    sent = [user("Caf\u00e9"), user("Cre\u0300me"), {"role": "tool", "content": json.dumps({"to": 'Zürich "HB" 😀'})}]
    add(made, "#4", sent, "ΟΔΟΣΤΡΩΜΑ", phase=Phase.EVAL, policy_version=7, group_id="eval/new/t")
    views.thumb(made, {"id": "#4", "thumb": "down"})
    return made


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, "4321"),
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
        ({"before": "1e300"}, "4321"),
        ({"evaluation": "n_w"}, "3"),
        ({"thumb": "down"}, "4"),
        ({"thumb": "up"}, ""),
        ({"text": "GRÖSSE"}, "1"),
        ({"text": "É"}, "4"),
        ({"text": "CAFE\u0301"}, "4"),
        ({"text": "crème"}, "4"),
        ({"text": 'ZÜRICH "hb" 😀'}, "4"),
        ({"text": "z\\u00fcrich"}, "4"),
        ({"text": "οδος"}, "4"),
        ({"text": "cafe"}, ""),
    ],
)
def test_a_filter_finds_exactly_its_episodes(store, query, expected):
    assert "".join(each["id"][1] for each in views.episodes(store, query)["episodes"]) == expected


@pytest.mark.parametrize("query", [{"status": "faild"}, {"step": "nan"}, {"before": "yesterday"}, {"thumb": "1"}])
def test_a_bad_filter_is_named(store, query):
    with pytest.raises(InputError, match=next(iter(query))):
        views.episodes(store, query)


def test_a_search_that_runs_out_of_time_goes_on_without_a_gap_or_a_repeat(store, monkeypatch):
    monkeypatch.setattr(views, "SEARCH_SECONDS", -1)
    monkeypatch.setattr(views, "PAGE", 2)
    monkeypatch.setattr(search, "SLICE", 7)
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
    assert sizes == {0, 1}


def test_lists_filters_and_comparisons_show_the_episodes_one_reward(store):
    rng, expected = random.Random(0), {}
    store.state.settings = {"reward_weights": (weights := {"style": 0.5, "length": -2, "unused": 0})}
    store.state.evaluations.append({"step": 2, "policy_version": 8, "name": "e"})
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
        add(store, id, rewards=rewards, task_id=id, phase=Phase.EVAL, policy_version=8, group_id=f"eval/e/{id}")
        if own := {"right": 3} if rng.random() < 0.5 else None:  # it was scored under other weights
            store.update_episode(id, weights=json.dumps(own))
        expected[id] = Episode(task_id=id, phase=Phase.EVAL, rewards=rewards).score(own or weights)

    def listed(**bounds):
        return {each["id"]: each["reward"] for each in views.episodes(store, {"step": "2", **bounds})["episodes"]}

    assert listed() == expected and None in expected.values()
    assert listed(min="0", max="1") == {
        id: value for id, value in expected.items() if value is not None and 0 <= value <= 1
    }
    assert {id: views.episode(store, {"id": id})["episode"]["reward"] for id in expected} == expected
    assert {each["id"]: each["after"] for each in comparisons.compare(store, {})["tasks"]} == expected


def test_interleaved_and_rewritten_conversations_show_only_what_is_new(store):
    def said(text):
        return {"role": "assistant", "content": text}

    add(store, "team", [user("Write")], "Draft")
    add(store, "team", [user("Check"), said("Draft")], "Wrong")
    add(store, "team", [user("Write"), said("Draft "), user("Again")], "Better")
    add(store, "team", [user("Write"), said("A summary"), user("Finish")])
    calls = views.episode(store, {"id": "team"})["episode"]["calls"]
    assert [(call["earlier"], [each["parts"][0] for each in call["messages"]]) for call in calls] == [
        (0, ["Write"]),
        (0, ["Check", "Draft"]),
        (2, ["Again"]),
        (1, ["A summary", "Finish"]),
    ]


def test_a_refused_request_of_any_shape_can_be_read(store):
    odd = {"role": "assistant", "content": [7, {"type": "image_url"}], "tool_calls": [1, {"function": {"name": {}}}]}
    add(store, "odd", [odd, {"role": "user", "content": 5, "tool_calls": "none"}])
    (call,) = views.episode(store, {"id": "odd"})["episode"]["calls"]
    assert [(each["parts"], each["tool_calls"]) for each in call["messages"]] == [
        ([{"kind": "image_url", "address": ""}], [["", ""]]),
        ([], []),
    ]


def bytes_of(url):
    return base64.b64decode(url.partition(",")[2])


def test_pages_and_searches_carry_only_the_hashes_of_images(store, monkeypatch):
    screen, rows, execute = picture(1), [], store.db.execute
    for place in range(30):
        add(store, "same", [user([{"type": "image", "image": screen}]), user(f"Step {place}")], group_id="g")
        add(store, "same", [saying(f"Again {place}", screen)])
    monkeypatch.setattr(store.db, "execute", lambda *asked: rows.extend(found := execute(*asked)) or found)
    listed = views.episodes(store, {"text": "again 29"})
    for shown in (listed, views.episode(store, {"id": "same"}), comparisons.compare(store, {"episode": "same"})):
        sent = msgspec.json.encode(shown).decode()
        assert hashlib.sha256(bytes_of(screen)).hexdigest() in sent and "base64" not in sent
    assert not views.episodes(store, {"text": "image/png"})["episodes"]
    assert not any(bytes_of(screen) in tuple(row) for row in rows)


@pytest.mark.parametrize("kind", FORMATS)
def test_an_image_is_served_as_what_its_bytes_are(empty_store, kind):
    Image.new("RGB", (1280, 720)).save(file := io.BytesIO(), kind)
    add(empty_store, "e", [saying(data_url(file.getvalue(), "svg+xml"))])
    query = {"hash": hashlib.sha256(file.getvalue()).hexdigest()}
    assert pictures.picture(empty_store, query) == (file.getvalue(), f"image/{kind.lower()}")
    assert Image.open(io.BytesIO(pictures.picture(empty_store, query | {"small": "1"})[0])).size == (192, 108)
    empty_store.delete_episodes(["e"])
    with pytest.raises(InputError, match="no such image"):
        pictures.picture(empty_store, query)


def test_an_image_inside_its_message_is_served_by_hash_too(empty_store):
    store, old, wrapped = empty_store, picture(1), picture(2) + "\n"
    with store.transaction():
        prefixes.put(store.db, [orjson.dumps(saying(old))])  # as the first release stored it
        others = [prefixes.put(store.db, [piece]) for piece in (b"\xff\0\0\0", b"[]")]
    add(store, "e", [saying(old), saying(wrapped)])
    (call,) = msgspec.to_builtins(views.episode(store, {"id": "e"})["episode"]["calls"])
    queries = [each["parts"][0]["image"] for each in call["messages"]]
    assert [pictures.picture(store, each)[0] for each in queries] == [bytes_of(old), bytes_of(wrapped)]
    for node in (*others, queries[1]["node"], 1e300):
        with pytest.raises(InputError, match="no such image"):
            pictures.picture(store, queries[0] | {"node": node})


def test_a_late_branch_is_compared_from_where_it_begins(store):
    for _ in range(40):
        add(store, "late", group_id="g", parent_id="#1", branch_point=20)
    (branch,) = comparisons.compare(store, {"episode": "late"})["episodes"]
    assert (branch["calls"][-1]["place"], len(branch["advantages"]), branch["recorded"]) == (31, 40, 40)


def evaluate(store, name, version, rewards, conditions="same"):
    """`rewards` has a list for each task."""
    store.state.evaluations.append({"step": version, "policy_version": version, "conditions": conditions, "name": name})
    for task, own in rewards.items():
        facts = {"task_id": task, "phase": Phase.EVAL, "policy_version": version, "group_id": f"eval/{name}/{task}"}
        for member, reward in enumerate(own):
            add(store, f"{name}-{task}{member}", [user(task)], rewards=[Reward(reward)], member=member, **facts)


def test_tasks_are_compared_like_with_like_and_counted_whole(store, monkeypatch):
    evaluate(store, "short", 0, dict.fromkeys("abcd", (9,)), conditions="other")
    add(store, "lost", rewards=[Reward(5)], task_id="a", phase=Phase.EVAL, group_id="eval/first/a")
    evaluate(store, "first", 0, {"a": [1], "b": [0], "c": [1], "d": [0]})
    evaluate(store, "served", 1, {"a": [1, 1], "b": [1, 1], "c": [1, 0], "d": [0, 0]})
    evaluate(store, "latest", 2, dict.fromkeys("abcd", (1,)))
    store.state.release = Release(promoted=[1])
    monkeypatch.setattr(comparisons, "TASKS", 3)

    def listed(**query):
        return [(each["id"], each["before"], each["after"]) for each in comparisons.compare(store, query)["tasks"]]

    assert listed() == [("served-c1", 1, 0.5), ("served-b0", 0, 1), ("served-d0", 0, 0)]
    assert listed(first="3") == [("served-a0", 1, 1)]
    assert listed(kind="failing") == [("served-c1", 1, 0.5), ("served-d0", 0, 0)]
    assert listed(kind="better", before="served", after="latest") == [("latest-c0", 0.5, 1), ("latest-d0", 0, 1)]
    assert listed(after="short")[0] == ("short-a0", None, 9)
    assert comparisons.compare(store, {})["counts"] == {"all": 4, "failing": 2, "worse": 1, "better": 1, "same": 2}
    sides = comparisons.compare(store, {"task": "a"})["sides"]
    assert [[each["id"] for each in side["episodes"]] for side in sides] == [["first-a0"], ["served-a0", "served-a1"]]
    with pytest.raises(InputError, match="cannot be compared"):
        listed(before="short", after="latest")


def test_expected_answers_are_withheld_while_the_gates_agents_can_reach_the_pages(store):
    store.update_episode("#3", expected="42")
    store.state.follower, store.state.evaluating = "7", Underway("n", "7", 1, 1, 1)
    add(store, "gate's", phase=Phase.EVAL, status=Status.RUNNING)
    assert views.episode(store, {"id": "#3"})["episode"]["expected"] is None
    store.state.evaluating = None
    assert views.episode(store, {"id": "#3"})["episode"]["expected"] == "42"


def test_a_thumb_is_a_reward_only_until_a_live_episode_is_trained(store):
    def after(id, **thumb):
        views.thumb(store, {"id": id, **thumb})
        shown = views.episode(store, {"id": id})["episode"]
        return shown["thumb"], shown["reward"]

    add(store, "live", phase=Phase.LIVE)
    assert [after("#1", thumb="up"), after("#1")] == [(1, 1.5), (None, 1.5)]
    assert [after("live", thumb="down"), after("live"), after("live", thumb="up")] == [(0, 0), (None, None), (1, 1)]
    store.update_episode("live", trained_step=1)
    assert [after("live", thumb="down"), after("live")] == [(0, 1), (None, 1)]


@pytest.mark.parametrize("earlier", [{}, {"thumb": "down"}])
@pytest.mark.parametrize("posted", [Reward(0, "thumbs"), Reward(0, "thumbs", comment="No", correction="billing")])
def test_a_thumb_leaves_a_posted_reward_of_its_name_alone(empty_store, earlier, posted):
    add(empty_store, "live", phase=Phase.LIVE)
    views.thumb(empty_store, {"id": "live", **earlier})
    empty_store.put_rewards("live", [posted])
    for thumb, mark in (({"thumb": "up"}, 1), ({"thumb": "down"}, 0), ({}, None)):
        views.thumb(empty_store, {"id": "live", **thumb})
        shown = views.episode(empty_store, {"id": "live"})
        assert (shown["episode"]["thumb"], shown["episode"]["rewards"]) == (mark, [posted])
        assert not shown["thumb_teaches"]


def test_failures_are_found_by_their_commonest_cause_until_the_agent_is_mended(empty_store):
    store, crashed = empty_store, {"status": Status.FAILED, "fault": Fault.CRASH, "error": "exited with code 1"}
    endings = ["KeyError: 'a'\nBye.", "KeyError: 'b'", "TypeError: x is undefined\n    at main\nNode.js v20", ""]
    for place, ending in enumerate(endings):
        add(store, f"e{place}", group_id=str(place), stderr=f"Traceback:\n{ending}", **crashed if ending else {})
    (finding,) = diagnose(store)
    assert (finding.name, finding.episode_id) == ("failing_crash", "e1")
    assert str(finding).startswith("Many training episodes fail. KeyError: 'b'. Of the latest 4, 3 crash.")
    assert views.episode(store, {"id": "e2"})["episode"]["cause"] == "TypeError: x is undefined"
    store.state.conditions = Conditions("mended", time.time())
    assert diagnose(store) == []


def test_a_poll_reads_and_sends_only_what_is_new(empty_store, tmp_path, monkeypatch):
    store, rows, execute = empty_store, [], empty_store.db.execute
    monkeypatch.setattr(store.db, "execute", lambda *asked: rows.extend(found := execute(*asked)) or found)
    monkeypatch.setattr(diagnosis, "TREND", 20)
    monkeypatch.setattr(overview, "STRETCH", 2)

    def poll(cursor):
        rows.clear()
        return overview.overview(store, {"held": cursor}, tmp_path), len(rows)

    costs = []
    for start, length in ((1, 50), (51, 200)):
        with store.transaction():
            for number in range(start, length):
                store.state.steps.append(step(number))
                store.state.evaluations.append({"step": number, "policy_version": number, "reward": 1, "name": "e"})
                add(store, str(number), rewards=[Reward(1)], phase=Phase.LIVE)
        whole, _ = poll("")
        idle, idle_rows = poll(whole["cursor"])
        store.state.steps.append(step(length))
        busy, busy_rows = poll(whole["cursor"])
        assert (len(whole["steps"]), whole["traffic"]["is_sample"]) == (length - 1, True)
        assert not any(idle["added"].values()) and not idle.keys() & {"steps", "evals", "findings", "traffic"}
        assert [each["step"] for each in busy["added"]["steps"]] == [length]
        costs.append((idle_rows, busy_rows))
    assert costs[1][0] == costs[0][0] and costs[1][1] <= costs[0][1] + 10

    store.state.steps.clear()  # the run was begun afresh
    store.state.steps.append(step(1))
    assert [each["step"] for each in poll(busy["cursor"])[0]["steps"]] == [1]


def test_tokens_keep_their_spaces_and_join_to_make_a_character():
    tokenizer = Tokenizer(models.BPE({"▁a": 0, "▁caf": 1, "<0xC3>": 2, "<0xA9>": 3}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    pieces = tokens.pieces(tokenizer, [0, 1, 2, 3, 0, 2], [-1, -2, -3, -4, -5, -6])
    assert pieces == [("a", -1), (" caf", -2), ("é", -7), (" a", -5), ("\ufffd", -6)]
