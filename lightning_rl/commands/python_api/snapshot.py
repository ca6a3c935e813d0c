"""Runs a job in a fork of this process, beside two more that start its agents and its reward function.

A notebook's agent cannot be imported, and one with a built client cannot be pickled. A fork has it as it is.
"""

import asyncio
import atexit
import builtins
import codecs
import contextlib
import gc
import json
import os
import signal
import socket
import stat
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from lightning_rl.episodes import reward_worker, scoring
from lightning_rl.episodes.inside import imports, invoke, warming
from lightning_rl.episodes.variables import adapters
from lightning_rl.errors import InputError, RunError
from lightning_rl.records import Json
from lightning_rl.system import forkserver
from lightning_rl.system.launcher import SERVER_VARIABLE


class _Ending(NamedTuple):
    """How the job ended, as the fork reports it to the caller."""

    result: Json
    error: str | None = None
    is_input_error: bool = False


def in_snapshot(job: Callable[[], Json], module: str, names: Json, outcome: Path) -> Json:
    """The job's result. It and its episodes can import `module`, which has the `names`."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            if (child := os.fork()) == 0:
                try:
                    vars(sys.modules.setdefault(module, types.ModuleType(module))).update(names)
                    outcome.write_text(json.dumps(_drive(job, theirs)))
                finally:
                    os._exit(0)
        try:
            _relay(ours)
        except BaseException:
            ours.shutdown(socket.SHUT_WR)  # asks it to stop
            _relay(ours)
            raise
        finally:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, 0)
    if not outcome.exists():
        raise RunError("The run's process was killed.")
    ending = _Ending(*json.loads(outcome.read_text()))
    if ending.error is not None:
        raise (InputError if ending.is_input_error else RunError)(ending.error)
    return ending.result


def _relay(link: socket.socket) -> None:
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    while data := link.recv(2**16):
        print(decode(data), end="", file=sys.stderr, flush=True)


def _drive(job: Callable[[], Json], link: socket.socket) -> _Ending:
    """In the fork: starts the fork servers of the agent and the reward function, then does the job."""

    def stop_when_abandoned() -> None:
        with contextlib.suppress(OSError):
            link.recv(1)
        os.kill(os.getpid(), signal.SIGTERM)

    try:
        _detach(link)
        servers: dict[str, Callable[[socket.socket], None]] = {
            SERVER_VARIABLE: partial(_serve_agents, adapters()),
            scoring.SERVER_VARIABLE: _serve_rewards,
        }
        trainers_sockets = [link.fileno()]
        for variable, serve in servers.items():
            ours, theirs = socket.socketpair()
            trainers_sockets.append(ours.detach())
            if os.fork() == 0:
                try:
                    for descriptor in trainers_sockets:
                        os.close(descriptor)
                    for stream in (1, 2):
                        os.dup2(0, stream)
                    serve(theirs)
                finally:
                    os._exit(0)
            theirs.close()
            os.environ[variable] = str(trainers_sockets[-1])
        threading.Thread(target=stop_when_abandoned, daemon=True).start()
        return _Ending(job())
    except (InputError, RunError, OSError) as error:
        return _Ending({}, str(error), isinstance(error, InputError))
    except BaseException:
        return _Ending({}, traceback.format_exc())


def _serve_rewards(requests: socket.socket) -> None:
    forkserver.serve(requests, lambda arguments: reward_worker.main(*arguments))


def _serve_agents(found: list[tuple[str, str]], requests: socket.socket) -> None:
    imports.install(found)
    warming.warm()
    forkserver.serve(requests, lambda arguments: invoke.main(*arguments[1:]))


def _detach(link: socket.socket) -> None:
    """Lets go of what still belongs to the caller: its terminal's signals, connections, threads and exit handlers."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    atexit._clear()
    vars(builtins).pop("get_ipython", None)  # or libraries would draw through the kernel
    if sys.version_info < (3, 12):  # later versions forget the event loop by themselves
        asyncio.set_event_loop_policy(None)

    # A pooled connection that seems to have been closed is replaced. One that forks shared would mix their replies.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/dev/fd"))} - {0, 1, 2, link.fileno()}:
        with contextlib.suppress(OSError):
            if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFSOCK, 0):
                os.dup2(nothing, descriptor, inheritable=False)
    os.dup2(nothing, 0)
    if not sys.stderr.isatty():
        os.dup2(link.fileno(), 2)
    os.dup2(2, 1)
    vars(sys)["_callers_streams"] = sys.stdout, sys.stderr  # if they were freed, they would write their buffers again
    sys.stdout, sys.stderr = (open(n, "w", 1, "utf-8", "backslashreplace", closefd=False) for n in (1, 2))  # noqa: SIM115

    for item in gc.get_objects():
        if issubclass(type(item), ThreadPoolExecutor):  # it would wait for workers that the fork does not have
            vars(item).update(_threads=set(), _idle_semaphore=threading.Semaphore(0), _work_queue=SimpleQueue())
    gc.freeze()
