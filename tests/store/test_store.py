"""One suite for SQLite and PostgreSQL: the store's growth, its transactions and its formats."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from lightning_rl import Call, Episode, InputError
from lightning_rl.ids import shared_prompt
from lightning_rl.records import Phase, Reward, Skip, Span, Status
from lightning_rl.store import Store, erase, leases, live, schema
from lightning_rl.store.writer import Writer

ODD = "a \0, a \uffff0, a ' and a ? $1 %s"


@pytest.fixture
def store(empty_store):
    empty_store.add_episode(Episode(id="e", task_id="t", phase=Phase.TRAIN))
    return empty_store


def count(store, table):
    return store.query(f"SELECT count(*) FROM {table}")[0][0]


def size(store):
    """In pages of the file, or in bytes of the rows."""
    rows = "SELECT (SELECT sum(length(data)) FROM nodes) + (SELECT sum(pg_column_size(calls.*)) FROM calls)"
    return store.query("PRAGMA page_count" if store.db.dialect == "sqlite" else rows)[0][0]


def turn(number):
    """The call of a conversation that has grown by a message of 1,000 letters and 250 tokens each turn."""
    messages = [{"role": "user", "content": f"{place:04}" * 250} for place in range(number + 1)]
    return Call(
        episode_id="e",
        response_id=f"r{number}",
        messages=messages,
        tools=[{"name": "x" * 5000}],
        prompt_ids=list(range(250 * len(messages))),
        response_ids=[7, 2**31 - 1],
        logprobs=[-0.1, -1e-9],
        response={"role": "assistant", "content": "\0 and \u00d7"},
    )


def test_a_conversation_grows_with_its_length_and_reads_back_whole(store):
    calls, sizes = [turn(number) for number in range(120)], []
    for call in calls:
        store.add_calls([call])
        sizes.append(size(store))
    assert sizes[119] - sizes[79] < 1.3 * (sizes[40] - sizes[0])
    assert store.with_details(store.episode("e"), {}).calls == calls


def test_calls_that_are_read_share_their_history_and_need_no_write_lock(store, tmp_path):
    for number in (30, 31):
        store.add_calls([turn(number)])
    with closing(Store(tmp_path)) as writer, writer.transaction():
        first, second = store.with_details(store.episode("e"), {}).calls
    assert first.messages[0] is second.messages[0]
    assert shared_prompt(first).blocks()[0] is shared_prompt(second).blocks()[0]


def test_the_same_prompt_again_stores_nothing_twice(store):
    store.add_calls([turn(9)])
    before = count(store, "nodes")
    store.add_calls([turn(9), turn(9)])
    assert count(store, "nodes") == before


def test_tallies_follow_the_calls_and_only_an_episodes_first_result_counts(store):
    calls = [turn(number) for number in range(3)]
    store.add_calls(calls)
    store.skip_calls([calls[0].id], Skip.HUNG_UP)
    assert store.tallies()["calls"] == {"recorded": 3, "trainable": 2, "skipped": {"client_hung_up": 1}}
    assert store.end_episode("e", Status.OUTAGE) and not store.end_episode("e", Status.COMPLETED)
    assert store.tallies()["calls"] == {"recorded": 3, "trainable": 0, "skipped": {"client_hung_up": 1, "outage": 2}}


def test_a_faulty_write_leaves_nothing_and_spares_those_committed_with_it(store, tmp_path):
    def faulty(own):
        own.state.learnt_live = True
        own.add_calls([Call(episode_id="nobody", response_id="r", messages=[])])

    def add(name):
        return lambda own: own.add_episode(Episode(id=name, task_id="t", phase=Phase.LIVE))

    async def write():
        writer = Writer(tmp_path)
        with store.transaction():  # holds the writer up, so that the jobs share a commit
            jobs = [writer.write(action) for action in (add("a"), faulty, add("b"))]
        return await asyncio.gather(*jobs, return_exceptions=True)

    assert [isinstance(result, Exception) for result in asyncio.run(write())] == [False, True, False]
    assert store.episode("a") and store.episode("b") and not store.state.learnt_live


def test_any_text_and_any_number_reads_back_as_it_was(store):
    episode = Episode(id=ODD, task_id=ODD, phase=Phase.LIVE, seed=2**48 - 1, by_surprise=True, answer=ODD, exit_code=-9)
    store.add_episode(episode)
    store.put_rewards(ODD, [Reward(1, ODD), Reward(0.1, "b")])
    store.put_rewards(ODD, rewards := [Reward(1e100, ODD, reason=ODD, judge="j", shaped=True)])
    store.state.settings = {ODD: 2**62}
    assert (store.episode(ODD), store.state.settings) == (episode, {ODD: 2**62})
    assert sorted(store.rewards(ODD), key=lambda each: each.value) == [Reward(0.1, "b"), *rewards]


def test_live_episodes_are_found_by_mark_time_and_reward(store):
    for number in range(5):
        store.add_episode(Episode(id=f"l{number}", task_id="t", group_id="g", phase=Phase.LIVE, started=number))
        store.add_calls(
            [Call(episode_id=f"l{number}", response_id=f"r{number}", messages=[], ended=number)], [b"m"] * 2
        )
    for number in range(4):
        store.end_episode(f"l{number}", Status.COMPLETED)
        store.put_rewards(f"l{number}", [Reward(number), Reward(10, "style", judge="j" if number == 1 else None)])
    assert (store.marked(b"m"), live.live_versions(store), store.count_awaiting_step()) == (["l4"], {0}, 4)
    assert [[each.id for each in store.running(Phase.LIVE, since)] for since in (4, math.inf)] == [[], ["l4"]]
    assert [each.id for each in live.awaiting_step(store, 2, math.inf)] == ["l2", "l3"]
    assert [[each.id for each in live.awaiting_step(store, 1, math.inf, judged)] for judged in (True, False)] == [
        ["l1"],
        ["l3"],
    ]
    assert sorted(live.outcomes(store, 0, {"style": 0.5}, 0, math.inf, 3)) == [6, 7, 8]
    assert sorted(store.older_than(time.time() + 1, 9)) == ["l0", "l1", "l2", "l3"]
    assert [len(group) for group in store.groups()] == [1, 5] and len(store.group("g", 0)) == 5


def test_deletion_frees_all_that_an_episode_had_and_usage_stays(store, tmp_path):
    calls = [turn(number) for number in range(3)]
    calls[0].input_tokens, calls[0].cost, calls[0].policy_version = 5, 0.25, 3
    store.add_calls(calls[:1], [b"m"])
    store.set_advantages({calls[0].id: -0.5})
    store.add_usage(2, 0.25)
    store.add_usage(2, 0.5)
    store.put_verdict("k", "e", {"score": 1})
    store.put_verdict("k", "e", {"score": 2})
    span = Span(trace_id="t", span_id="s", parent_id=None, name=ODD, started=1, ended=2)
    store.put_spans([span, span], "e")
    store.put_spans([Span(trace_id="lone", span_id="s", parent_id=None, name="", started=1, ended=2)])
    assert (store.verdict("k"), store.spans("t"), store.latest_calls(3, 9)[0].advantage) == ({"score": 2}, [span], -0.5)
    erase(tmp_path, ["e"])
    store.delete_spans_before(time.time() + 1)
    assert not any(count(store, table) for table in ("episodes", "calls", "nodes", "marks", "verdicts", "spans"))
    assert store.status()["usage"] == {"input_tokens": 9, "output_tokens": 0, "cost": 1.0}


def test_writers_at_once_lose_nothing_and_share_prefixes(store, tmp_path):
    def write(_):
        with closing(Store(tmp_path)) as own:
            for number in range(20):
                own.add_calls([turn(number % 5)])
                own.skip_episode("e", Skip.STALE)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert [call.index for call in store.with_details(store.episode("e"), {}).calls] == list(range(80))
    assert store.tallies()["calls"] == {"recorded": 80, "trainable": 0, "skipped": {"stale": 80}}
    store.delete_episodes(["e"])
    assert count(store, "nodes") == 0


def test_a_lease_has_one_holder_and_one_result(store):
    leases.offer(store, "e", b"job")
    ((episode, job, _),) = leases.take(store, "first", 5)
    assert (episode.id, job, leases.take(store, "second", 5), leases.any_offered(store)) == ("e", b"job", [], False)
    assert [leases.renew(store, *asked) for asked in [("first", ["e"]), ("first", []), ("second", ["e"])]] == [
        [],
        [],
        ["e"],
    ]
    assert leases.beats(store) == {"e": ("first", 1)}
    tries = [("second", b"0"), ("first", b"1"), ("first", b"2")]
    assert [leases.settle(store, "e", *each) for each in tries] == [False, True, True]
    assert leases.results(store) == {"e": b"1"}
    leases.withdraw(store, ["e"])
    assert not leases.settle(store, "e", "first", b"3")


def test_a_migration_applies_once_and_whole_or_not_at_all(store, tmp_path, monkeypatch):
    released, step = list(schema.MIGRATIONS), "ALTER TABLE episodes ADD COLUMN parent TEXT"
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, [step, "NOT SQL"]])
    with pytest.raises(InputError):
        Store(tmp_path)

    monkeypatch.setattr(schema, "MIGRATIONS", [*released, [step]])
    for _ in range(2):
        Store(tmp_path).close()
    assert list(map(tuple, store.query("SELECT id, parent FROM episodes"))) == [("e", None)]

    monkeypatch.setattr(schema, "MIGRATIONS", released)
    with pytest.raises(InputError, match="newer lightning-rl"):
        Store(tmp_path)


@pytest.mark.parametrize(("name", "told"), [("store.sqlite", "Cannot open"), ("store.json", "Cannot read")])
def test_a_damaged_file_is_refused(project, name, told):
    project.write(f"run/{name}", "not a database " * 100)
    assert told in project.run("status", project.run_dir, code=2).stderr
