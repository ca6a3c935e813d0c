"""The store's growth, its transactions and its formats."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from lightning_rl import Call, Episode, InputError
from lightning_rl.records import Phase, Skip, Status
from lightning_rl.store import Store, schema
from lightning_rl.store.writer import Writer


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path, create=True)) as made:
        made.add_episode(Episode(id="e", task_id="t", phase=Phase.TRAIN))
        yield made


def query(folder, statement):
    with closing(sqlite3.connect(folder / "store.sqlite")) as db:
        return db.execute(statement).fetchall()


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


def test_a_conversation_grows_with_its_length_and_reads_back_whole(store, tmp_path):
    calls, sizes = [turn(number) for number in range(120)], []
    for call in calls:
        store.add_calls([call])
        sizes.append(query(tmp_path, "PRAGMA page_count")[0][0])
    assert sizes[119] - sizes[79] < 1.3 * (sizes[40] - sizes[0])
    assert store.whole(store.episode("e"), {}).calls == calls


def test_the_same_prompt_again_stores_nothing_twice(store, tmp_path):
    store.add_calls([turn(9)])
    before = query(tmp_path, "SELECT count(*) FROM nodes")
    store.add_calls([turn(9), turn(9)])
    assert query(tmp_path, "SELECT count(*) FROM nodes") == before


def test_tallies_follow_the_calls_and_only_an_episodes_first_result_counts(store):
    calls = [turn(number) for number in range(3)]
    store.add_calls(calls)
    store.skip_calls([calls[0].id], Skip.HUNG_UP)
    assert store.tallies()["calls"] == {"recorded": 3, "trainable": 2, "skipped": {"client_hung_up": 1}}
    assert store.end_episode("e", Status.OUTAGE) and not store.end_episode("e", Status.COMPLETED)
    assert store.tallies()["calls"] == {"recorded": 3, "trainable": 0, "skipped": {"client_hung_up": 1, "outage": 2}}


def test_a_faulty_write_leaves_nothing_and_spares_those_committed_with_it(store, tmp_path):
    def faulty(own):
        own.put("faulty", 1)
        own.add_calls([Call(episode_id="nobody", response_id="r", messages=[])])

    async def write():
        writer = Writer(tmp_path)
        with store.transaction():  # holds the writer up, so that the jobs share a commit
            jobs = [writer.write(action) for action in (lambda s: s.put("a", 1), faulty, lambda s: s.put("b", 2))]
        return await asyncio.gather(*jobs, return_exceptions=True)

    assert [isinstance(result, Exception) for result in asyncio.run(write())] == [False, True, False]
    assert [store.get(key) for key in ("a", "faulty", "b")] == [1, None, 2]


def test_a_migration_applies_once_and_whole_or_not_at_all(store, tmp_path, monkeypatch):
    released, step = list(schema.MIGRATIONS), "ALTER TABLE episodes ADD COLUMN parent TEXT"
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, [step, "NOT SQL"]])
    with pytest.raises(InputError):
        Store(tmp_path)
    assert query(tmp_path, "PRAGMA user_version") == [(len(released),)]

    monkeypatch.setattr(schema, "MIGRATIONS", [*released, [step]])
    for _ in range(2):
        Store(tmp_path).close()
    assert query(tmp_path, "SELECT id, parent FROM episodes") == [("e", None)]


def test_a_newer_format_and_a_damaged_file_are_refused(project):
    project.run_dir.mkdir()
    query(project.run_dir, "PRAGMA user_version = 999")
    assert "newer lightning-rl" in project.run("status", project.run_dir, code=2).stderr
    (project.run_dir / "store.sqlite").write_text("not a database " * 100)
    assert "Cannot open" in project.run("status", project.run_dir, code=2).stderr
