"""otel-tui, a trace viewer built on the OpenTelemetry Collector, in a terminal whose screen a test can read."""

import contextlib
import os
import pty
import re
import select
import socket
import subprocess
import termios

from support.command import eventually, free_port

ROWS, COLUMNS = 60, 240
_OUTPUT = re.compile(r"\x1b\[(\d+);(\d+)H|\x1b\[[0-?]*[ -/]*[@-~]|\x1b\].*?(?:\x07|\x1b\\)|\x1b[()]?.|(.)", re.S)


class Viewer:
    def __init__(self, program, folder):
        self.http, self.grpc = free_port(), free_port()
        self._terminal, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (ROWS, COLUMNS))
        flags = ["--host", "127.0.0.1", "--http", self.http, "--grpc", self.grpc, "--disable-internal-metrics"]
        self._process = subprocess.Popen(
            [program, *map(str, flags)],
            env={"TERM": "xterm", "LANG": "C.UTF-8", "HOME": str(folder)},
            preexec_fn=lambda: os.login_tty(theirs),
        )
        os.close(theirs)
        self._written = b""

    def __enter__(self):
        def listening():
            with socket.socket() as probe:
                return self.screen() and probe.connect_ex(("127.0.0.1", self.http)) == 0

        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            eventually(listening)
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._terminal)

    def press(self, keys):
        os.write(self._terminal, keys.encode())

    def screen(self):
        while select.select([self._terminal], [], [], 0.2)[0]:
            self._written += os.read(self._terminal, 2**16)
        cells, row, column = {}, 1, 1
        for new_row, new_column, letter in _OUTPUT.findall(self._written.decode(errors="replace")):
            if new_row:
                row, column = int(new_row), int(new_column)
            elif letter:
                cells[row, column], column = letter, column + 1
        lines = ("".join(cells.get((y + 1, x + 1), " ") for x in range(COLUMNS)) for y in range(ROWS))
        return "\n".join(lines).rstrip()
