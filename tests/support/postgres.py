"""A real PostgreSQL server on loopback, which wants a password."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support import require
from support.command import eventually, free_port

PASSWORD = "a p@ss/word"
POOL_MODES = ("session", "transaction", "statement")


class Server:
    def __init__(self):
        path = os.pathsep.join([*os.get_exec_path(), *map(str, Path("/usr/lib/postgresql").glob("*/bin"))])
        require(initdb := shutil.which("initdb", path=path), "PostgreSQL's initdb")
        self._programs, self._schemas = Path(initdb).resolve().parent, itertools.count()
        self._folder, self.port = Path(tempfile.mkdtemp(prefix="postgres-")), free_port()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run(
            "initdb", "-U", "tester", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--locale=C", "-N"
        )
        self.start()

    def _run(self, program, *arguments):
        argv = [self._programs / program, "-D", "data", *arguments]
        subprocess.run(argv, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self._run("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {self.port} -k ''")

    def crash(self):
        self._run("pg_ctl", "stop", "-m", "immediate")

    def url(self):
        """Of a new store, without the password."""
        return f"postgresql://tester@127.0.0.1:{self.port}/postgres?schema=run_{next(self._schemas)}"

    @contextmanager
    def pooled(self, *settings):
        """A real PgBouncer. Gives a function from a pool mode to the URL of one new store through such a pool."""
        path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
        require(program := shutil.which("pgbouncer", path=path), "PgBouncer")
        port, query = free_port(), self.url().partition("?")[2]
        server = f"host=127.0.0.1 port={self.port} dbname=postgres"
        lines = [
            *("[databases]", *(f"{mode} = {server} pool_mode={mode}" for mode in POOL_MODES)),
            *("[pgbouncer]", "listen_addr = 127.0.0.1", f"listen_port = {port}", "unix_socket_dir ="),
            *("auth_type = scram-sha-256", "auth_file = users", *settings),
        ]
        (self._folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        (self._folder / "users").write_text(f'"tester" "{PASSWORD}"\n')

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        with subprocess.Popen([program, "-q", "pgbouncer.ini"], cwd=self._folder, user=self._user) as process:
            try:
                eventually(listens)
                yield lambda mode: f"postgresql://tester@127.0.0.1:{port}/{mode}?{query}"
            finally:
                process.kill()

    def load(self, dump):
        """Runs a file that pg_dump wrote. Returns the URL of the database."""
        url = self.url().partition("?")[0]
        argv = [self._programs / "psql", "--quiet", "--no-psqlrc", "--set=ON_ERROR_STOP=1", f"--file={dump}", url]
        subprocess.run(argv, env=os.environ | {"PGPASSWORD": PASSWORD}, check=True, stdout=subprocess.DEVNULL)
        return url

    def close(self):
        self.crash()
        shutil.rmtree(self._folder)
