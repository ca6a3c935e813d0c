"""The store behind a real PgBouncer."""

from contextlib import ExitStack, closing

import psycopg
import pytest

from lightning_rl import InputError
from lightning_rl.store.postgres import Postgres
from lightning_rl.system.keys import PASSWORD_VARIABLE
from support.postgres import PASSWORD


def test_a_run_works_through_a_pool_of_sessions_and_its_lock_holds(project, engine, database, monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    project.env[PASSWORD_VARIABLE] = PASSWORD
    with database.pooled() as through:
        flags = ["--engine", engine.url, "--tasks", project.tasks(8), "--reward", "exact", "--json"]
        url = through("session")
        assert project.run("eval", "--store", url, *flags, *project.agent()).json["scored"] == 8
        with closing(Postgres(url, False)) as first, closing(Postgres(url, False)) as second:
            assert first.execute("SELECT count(*) FROM calls")[0][0] == 8
            assert (first.claim(), second.claim()) == (True, False)


@pytest.mark.parametrize("mode", ["transaction", "statement"])
@pytest.mark.parametrize(("idle", "in_turn"), [(1, False), (2, True), (3, False), (4, True)])
def test_a_pool_that_shares_sessions_is_refused_and_left_as_it_was(database, monkeypatch, mode, idle, in_turn):
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    with database.pooled(f"server_round_robin = {int(in_turn)}") as through, ExitStack() as stack:
        url = through(mode).partition("?")[0]
        clients = [stack.enter_context(psycopg.connect(url, password=PASSWORD, autocommit=True)) for _ in range(idle)]
        for client in clients:  # at once, so that the pool opens a session for each
            client.pgconn.send_query(b"SELECT pg_sleep(0.1)")
        for client in clients:
            while client.pgconn.get_result():
                pass
        with pytest.raises(InputError, match="pool_mode = session"):
            Postgres(through(mode), create=True)
        assert {clients[0].execute("SHOW search_path").fetchone() for _ in range(idle)} == {('"$user", public',)}
