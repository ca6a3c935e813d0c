"""A store that a release wrote is migrated to just what a new store is."""

import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from lightning_rl.store import Store
from lightning_rl.store.connection import point
from lightning_rl.system.keys import PASSWORD_VARIABLE
from support.postgres import PASSWORD

RELEASED = Path(__file__).parents[1] / "compatibility"
SHAPED = """INSERT INTO rewards (episode_id, response_id, agent, name, value)
    VALUES ('old', '', '', 'overlong', -1), ('old', '', '', 'style', 1), ('old', 'r', '', 'tool-errors', 1)"""
LAYOUT = {
    "sqlite": """SELECT t.name, c.name, c.type, c."notnull", c.dflt_value
        FROM sqlite_master AS t, pragma_table_info(t.name) AS c WHERE t.type = 'table'
        UNION ALL SELECT t.name, group_concat(c.name), i."unique", i.partial, NULL
        FROM sqlite_master AS t, pragma_index_list(t.name) AS i, pragma_index_info(i.name) AS c GROUP BY i.name
        UNION ALL SELECT name, sql, NULL, NULL, NULL FROM sqlite_master WHERE type != 'table' AND sql NOT NULL""",
    "postgres": """SELECT concat_ws(' ', table_name, ordinal_position, column_name, data_type, is_nullable)
        FROM information_schema.columns WHERE table_schema = current_schema
        UNION ALL SELECT replace(indexdef, indexname || ' ON ' || schemaname, '')
        FROM pg_indexes WHERE schemaname = current_schema
        UNION ALL SELECT concat_ws(' ', trigger_name, event_manipulation, action_statement)
        FROM information_schema.triggers WHERE trigger_schema = current_schema""",
}


def layout(store):
    return sorted(re.sub(r"\s+", " ", repr(tuple(row))) for row in store.query(LAYOUT[store.db.dialect]))


@pytest.fixture(params=["sqlite-1", "sqlite-5", "postgres-1"])
def old_and_new(request, tmp_path, monkeypatch):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir(), new.mkdir()
    if request.param == "postgres-1":
        database = request.getfixturevalue("database")
        monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
        url = database.url()
        name, dump = url.partition("schema=")[2], tmp_path / "store.sql"
        dump.write_text((RELEASED / "format-1-postgres/store.sql").read_text().replace("format_1", name))
        with psycopg.connect(database.load(dump), password=PASSWORD) as db:
            db.execute(f"SET search_path = {name}; {SHAPED}")
        point(old, url)
        point(new, database.url())
    else:
        if request.param == "sqlite-1":
            shutil.copy(RELEASED / "format-1/run/store.sqlite", old)
        with closing(sqlite3.connect(old / "store.sqlite")) as db:
            if request.param == "sqlite-5":
                db.executescript((RELEASED / "sqlite-format-5.sql").read_text())
            db.executescript(SHAPED)
    with closing(Store(old)) as migrated, closing(Store(new, create=True)) as made:
        yield migrated, made


def test_a_migrated_store_has_the_tables_columns_indexes_and_triggers_of_a_new_one(old_and_new):
    migrated, made = map(layout, old_and_new)
    assert migrated == made and len(made) > 100


def test_a_migrated_store_keeps_its_calls_and_counts_each_change_once(old_and_new):
    store, _ = old_and_new
    episodes = [episode.id for group in store.groups() for episode in group]
    assert store.tallies()["calls"]["recorded"] == store.query("SELECT count(*) FROM calls")[0][0] > 0
    store.delete_episodes(episodes)
    assert store.tallies()["calls"]["recorded"] == 0 and not store.query("SELECT * FROM nodes")


def test_old_rewards_of_the_built_in_shapers_are_marked_as_shaped(old_and_new):
    store, _ = old_and_new
    assert {each.name: each.shaped for each in store.rewards("old")} == {
        "overlong": True,
        "style": False,
        "tool-errors": True,
    }
