"""Makes a service's new process the stand-in for a fork of its template."""

import os
import sys


def stand_in(address):
    """Returns only if the template declines, and the process then starts as usual."""
    import contextlib
    import json
    import signal
    import socket

    with socket.socket(socket.AF_UNIX) as template, template.makefile("rw") as lines:
        template.connect(address)
        socket.send_fds(template, [b"+"], [0, 1, 2])
        order = {"argv": sys.orig_argv, "env": dict(os.environ), "cwd": os.getcwd(), "pid": os.getpid()}
        print(json.dumps(order), file=lines, flush=True)
        if not (fork := lines.readline()):
            return

        def pass_on(number, _):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(fork), number)

        signal.signal(signal.SIGTERM, pass_on)
        if (code := int(lines.readline())) < 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        os._exit(code)


def template_name():
    match sys.orig_argv[1:]:
        case ["-X", "quick_start", "-P", "-m", name, *_] | ["-P", "-m", "lightning_rl.system.service", name, *_]:
            return name
        case [program, "serve", *_]:
            return os.path.basename(program)


if (folder := os.environ.get("TEST_TEMPLATES")) and (name := template_name()) in os.listdir(folder):
    stand_in(f"{folder}/{name}")
