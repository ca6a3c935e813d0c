"""Runs whose store is a real PostgreSQL server."""

from urllib.parse import quote

import psycopg
import pytest

from lightning_rl import InputError
from lightning_rl.system.keys import PASSWORD_VARIABLE, without_password
from support.command import eventually, free_port, http
from support.gateway import episode_of
from support.postgres import PASSWORD
from support.scripts import question


@pytest.mark.parametrize(
    ("url", "rest", "password"),
    [
        ("postgresql://me:s%40lt@db:5432/runs?sslmode=require", "postgresql://me@db:5432/runs?sslmode=require", "s@lt"),
        ("postgresql://me@srv:p@ss#@[::1]:5432,db/runs?", "postgresql://me@srv@[::1]:5432,db/runs", "p@ss#"),
        ("postgres://db:5432/my-db?user=me@corp&password=x", "postgres://db:5432/my-db?user=me@corp", "x"),
        ("postgresql:///runs", "postgresql:///runs", ""),
    ],
)
def test_a_password_is_taken_out_however_it_was_written(url, rest, password):
    assert without_password(url) == (rest, password)


@pytest.mark.parametrize("rest", ["me:se/cret@db/runs", "me:12/cret@db", "me:12?cret@db", "db/runs?sslpassword=cret"])
def test_a_url_that_may_hide_a_password_is_refused_and_not_shown(rest):
    with pytest.raises(InputError, match=PASSWORD_VARIABLE) as raised:
        without_password(f"postgresql://{rest}")
    assert "cret" not in str(raised.value)


def test_a_store_that_fails_under_an_agent_is_an_outage(project, engine, database):
    url = database.url()

    def break_the_first_agents_connections(body):
        """The gateway's reading connection is the one that last asked what is served. The trainer's is the oldest."""
        if question(body) == question(engine.requests[0]):
            with psycopg.connect(url.partition("?")[0], password=PASSWORD) as db:
                clients = "FROM pg_stat_activity WHERE backend_type = 'client backend'"
                later = f"{clients} AND backend_start > (SELECT min(backend_start) {clients})"
                reading = f"{later} AND query LIKE 'SELECT value FROM state%' ORDER BY backend_start DESC LIMIT 1"
                db.execute(f"SELECT pg_terminate_backend((SELECT pid {reading}), 5000)")
        return "42"

    engine.script = break_the_first_agents_connections
    flags = ["--engine", engine.url, "--store", url, "--tasks", project.tasks(1), "--reward", "exact", "--json"]
    project.env[PASSWORD_VARIABLE] = PASSWORD
    # Several calls, since the gateway's periodic sweep may be the one to meet a broken connection.
    agent = project.agent("for _ in range(4): print(ask(str(os.getpid())))")
    assert project.run("eval", *flags, *agent).json["reward"] == 1
    assert [each["status"] for each in project.export("episodes")] == ["outage", "completed"]


def test_the_directory_remembers_the_store_and_nothing_keeps_the_password(project, scripted_training, database):
    url, known = database.url(), {PASSWORD_VARIABLE: PASSWORD}
    project.tasks(6)
    agent = project.agent(
        "ask(sys.argv[1]); print(*os.environ.values(), file=sys.stderr); print('42' * (ticket() % 3 > 0))"
    )
    first = project.run(*scripted_training, "--store", url.replace("@", f":{quote(PASSWORD, safe='')}@"), *agent)
    assert PASSWORD_VARIABLE in project.run("status", "run", code=2).stderr

    assert project.run("train", "--steps", 2, "--json", env=known).json["step"] == 2
    episodes = project.run("export", "run", "--format", "episodes", env=known).stdout
    files = b"".join(path.read_bytes() for path in project.run_dir.rglob("*") if path.is_file()).decode("latin-1")
    assert url in files and not (project.run_dir / "store.sqlite").exists()
    assert not any(form in text for form in (PASSWORD, "p%40ss") for text in (files, episodes, first.stderr))

    for flags, told in [
        (["--store", database.url()], "keeps its store in"),
        (["--store", url, "--run-dir", "other"], "?schema=NAME"),
        (["--store", "mysql://me:secret@db/runs"], "postgresql://"),
        (["--store", f"postgresql://me:secret@127.0.0.1:{free_port()}/runs", "--run-dir", "other"], "Cannot open"),
    ]:
        refused = project.run(*scripted_training, *flags, *agent, env=known, code=2).stderr
        assert told in refused and "secret" not in refused
    assert not (project.folder / "other/store.json").exists()


def test_any_gateway_serves_any_episode_and_they_outlive_a_crash_of_the_server(project, engine, database):
    project.env[PASSWORD_VARIABLE] = PASSWORD
    flags = ["--store", database.url()]
    with (
        project.serve(*flags, "--engine", engine.url, "--max-tokens", 7) as first,
        project.serve(*flags, "--run-dir", "joined") as second,
    ):
        begun = first.chat("Hi")
        said = [
            {"role": "user", "content": "Hi"},
            begun.json["choices"][0]["message"],
            {"role": "user", "content": "Go"},
        ]
        assert episode_of(second.chat(messages=said)) == episode_of(begun) and engine.requests[-1]["max_tokens"] == 7
        assert second.post("/v1/rewards", {"response_id": begun.json["id"], "value": 3}).status == 200

        database.crash()
        try:
            assert [each.chat().status for each in (first, second)] == [503, 503]
            assert [http(first.url + path).status for path in ("/health", "/api/overview")] == [503, 503]
        finally:
            database.start()
        for each in (first, second):
            eventually(lambda each=each: each.chat("After", episode_of(begun)).status == 200)
        assert "--learn" in project.run("serve", *flags, "--run-dir", "third", "--learn", code=2).stderr
    with project.serve("--run-dir", "joined") as alone:  # it does not take the store over
        assert "Joined" in alone.process.log.read_text()
    lines = project.export()
    assert [(line["index"], line["reward"]) for line in lines] == [(0, 3), (1, None), (2, None), (3, None)]
    assert project.run("status", "joined", "--json").json["calls"]["recorded"] == 4
