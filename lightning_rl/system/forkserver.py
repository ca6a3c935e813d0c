"""Starts processes on request, and sees that none outlives its episode or the trainer.

Each request brings four descriptors: a control socket, stdin, stdout and stderr. The server forks a keeper, which
forks the process itself. The keeper adopts the process's orphans, and kills them all when the process exits, when it
is told to stop, or when the control socket closes because the trainer died.

A Python agent is not executed afresh. It runs in the fork, where its libraries are already imported.
A request may name a sandbox, which the keeper enters before it forks. Whoever holds that open ends the orphans there.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import ctypes
import functools
import gc
import importlib
import importlib.machinery
import importlib.util
import io
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

PRELOADABLE = {
    *("openai", "anthropic", "litellm", "httpx", "httpx2", "httpcore", "httpcore2", "h11", "anyio", "jiter", "certifi"),
    *("pydantic", "requests", "aiohttp", "numpy", "tiktoken", "asyncio", "sqlite3", "ssl", "urllib", "truststore"),
    *("langchain", "langchain_core", "langchain_openai", "langchain_anthropic", "langgraph", "langsmith"),
    *("autogen_core", "autogen_agentchat", "autogen_ext", "agents", "pydantic_ai", "smolagents", "dspy", "crewai"),
    *("encodings", "concurrent", "json", "dotenv", "jinja2", "jsonschema", "rich", "yaml", "genai_prices", "sniffio"),
    *("typer", "click", "prompt_toolkit", "pygments", "markdown_it", "tenacity"),
}
_INSIDE_PACKAGES = ("_lightning_rl", "lightning_rl.episodes.inside")
"""The names that our code inside an agent's process has: under the agent's own interpreter, and under ours."""
Main = Callable[[list[str]], None]
FROZEN_SECONDS = 10
"""For which a process may be stopped by a signal, before its keeper takes it for dead."""
_PDEATHSIG, _SUBREAPER = 1, 36
_FOLDER = os.path.dirname(os.path.realpath(__file__))
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


class Request(NamedTuple):
    """A process to start. It is sent as the first line on the control socket, a JSON array."""

    argv: list[str]  # empty if the server is only to preload
    env: dict[str, str]
    cwd: str
    grace: float  # seconds from SIGTERM to SIGKILL
    python_arguments: list[str]  # what follows `python` in `argv`, if it is to run in a fork
    preload: Sequence[str]  # modules that the server imports first
    folders: Sequence[str]  # where the user's own modules are, which may have the names of libraries
    entry: Sequence[Any] | None = None  # a `confinement.Entry`


def _report(control: socket.socket, **news: Any) -> None:
    """Tells the trainer, on a new line in case a dying process left one unfinished."""
    with contextlib.suppress(OSError):
        control.sendall(f"\n{json.dumps(news)}\n".encode())


def _prctl(option: int, value: int) -> None:
    if _libc:
        _libc.prctl(option, value, 0, 0, 0)


@functools.cache
def _confinement() -> Any:
    """Our neighbour, which is not on the agent's path."""
    spec: Any = importlib.util.spec_from_file_location("confinement", os.path.join(_FOLDER, "confinement.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    if sys.platform == "linux":
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
                state, parent = file.read().rpartition(b")")[2].split()[:2]
                if state != b"Z":
                    children.setdefault(int(parent), []).append(int(name))
    else:
        with subprocess.Popen(["ps", "-A", "-o", "pid=,ppid="], stdout=subprocess.PIPE) as ps:
            for pid, parent_id in (map(int, line.split()) for line in ps.communicate()[0].splitlines()):
                if pid != ps.pid:
                    children.setdefault(parent_id, []).append(pid)
    found = list(children.get(os.getpid(), []))
    for pid in found:
        found += children.get(pid, [])
    return found


def _kill_descendants() -> None:
    """Repeats until no child is left, since one may fork while it is being killed."""
    with contextlib.suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for pid in _descendants():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            select.select([], [], [], 0.002)


def _is_library(name: str, folders: Sequence[str]) -> bool:
    """Whether the module is a known library, and not a file of the user's with the same name."""
    top = name.partition(".")[0]
    shadowed = any(os.path.exists(os.path.join(folder, top + end)) for folder in folders for end in ("", ".py"))
    return top in PRELOADABLE and not shadowed and not name.endswith("__main__")


def _preload(names: Sequence[str], folders: Sequence[str]) -> None:
    for name in names:
        if name not in sys.modules and _is_library(name, folders):
            with contextlib.suppress(Exception, SystemExit):  # the agent's own import will show the error
                importlib.import_module(name)
    if package := next(filter(sys.modules.__contains__, _INSIDE_PACKAGES), None):
        importlib.import_module(f"{package}.warming").warm()
    gc.collect()
    gc.freeze()  # or the first collection in each fork would copy every page


def _first_on_path(arguments: list[str]) -> str:
    return os.getcwd() if arguments[0] == "-m" else os.path.dirname(os.path.realpath(arguments[0]))


def _is_shadowed(request: Request) -> bool:
    """Whether plain Python would find a file of the user's under a name that we have already imported."""
    for folder in {*request.folders, _first_on_path(request.python_arguments)}:
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder):
                name = entry.removesuffix(".py")
                path = os.path.join(folder, entry, "__init__.py") if name == entry else os.path.join(folder, entry)
                ours = name != "__main__" and getattr(sys.modules.get(name), "__file__", None)
                if ours and os.path.isfile(path) and not os.path.samefile(path, ours):
                    return True
    return False


def _python(arguments: list[str]) -> None:
    """Does what `python ARGUMENTS` would."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    vars(sys)["orig_argv"] = [sys.executable, *arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, _first_on_path(arguments))
    if arguments[0] == "-m":
        sys.argv = ["-m", *arguments[2:]]
        runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]
    else:
        sys.argv, path = list(arguments), os.path.abspath(arguments[0])
        vars(main).update(__file__=path, __cached__=None)
        vars(main)["__loader__"] = importlib.machinery.SourceFileLoader("__main__", path)
        with open(path, "rb") as file:
            source = file.read()
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _run_in_fork(main: Main, arguments: list[str], control: socket.socket) -> NoReturn:
    """Runs and ends as an interpreter does, and tells the trainer which libraries were worth preloading."""
    before = set(sys.modules)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    code: Any = 0
    try:
        main(arguments)
    except SystemExit as error:
        code = 0 if error.code is None else error.code
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        code = 1
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1

    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _report(control, imported=[name for name in list(sys.modules) if name not in before and _is_library(name, [])])
    # The interpreter's own teardown would touch, and so copy, every preloaded page. Only the agent's objects need it.
    for stream in [*(item for item in gc.get_objects() if issubclass(type(item), io.IOBase)), sys.stdout, sys.stderr]:
        with contextlib.suppress(Exception):
            stream.flush()
    if main is _python:
        vars(sys.modules["__main__"]).clear()
    gc.collect()
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)  # what C code has printed
    os._exit(code & 0xFF)


def _refuse(request: Request, error: Exception) -> None:
    os.write(2, f"Cannot start {request.argv[0]}: {error}\n".encode(errors="replace"))


def _run_request(
    request: Request, control: socket.socket, main: Main | None, side_effects: dict[str, str], cgroups: list[int]
) -> NoReturn:
    _prctl(_PDEATHSIG, signal.SIGKILL)
    os.setpgid(0, 0)
    try:
        if request.entry:
            _confinement().restrict(request.entry, cgroups)
            if "tempfile" in sys.modules:
                vars(sys.modules["tempfile"])["tempdir"] = None  # the folder that it found may be out of sight
        os.chdir(request.cwd)
        if not (main and request.python_arguments) or (main is _python and _is_shadowed(request)):
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a program would inherit that
                signal.signal(number, signal.SIG_DFL)
            os.execvpe(request.argv[0], request.argv, request.env)
    except (OSError, ValueError) as error:
        _refuse(request, error)
        os._exit(127)
    known, wanted = (env.get("PYTHONPATH", "").split(os.pathsep) for env in (os.environ, request.env))
    sys.path[:0] = [folder for folder in wanted if folder and folder not in known]
    os.environ.clear()
    os.environ.update({**side_effects, **request.env})
    _run_in_fork(main, request.python_arguments, control)


def _run_keeper(request: Request, descriptors: list[int], main: Main | None, side_effects: dict[str, str]) -> NoReturn:
    control = socket.socket(fileno=descriptors[0])
    control.set_inheritable(False)
    for target, descriptor in enumerate(descriptors[1:4]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.setsid()
    _prctl(_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        cgroups = _confinement().enter(request.entry, next(iter(descriptors[4:]), None)) if request.entry else []
        child = os.fork()
    except OSError as error:
        _refuse(request, error)
        _report(control, exit=127)
        os._exit(0)
    if child == 0:
        _run_request(request, control, main, side_effects, cgroups)

    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    _report(control, pid=child, keeper=os.getpid())
    status, patience, stopped = None, None, False
    with contextlib.suppress(OSError):
        while status is None:
            pid, result = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if pid == child:
                stopped = os.WIFSTOPPED(result)
                status = None if stopped or os.WIFCONTINUED(result) else result
            if pid:
                continue
            frozen = stopped and patience is None
            ready = select.select([woken, control.fileno()], [], [], FROZEN_SECONDS if frozen else patience)[0]
            if woken in ready:
                os.read(woken, 4096)
            elif ready and control.recv(16):
                os.kill(child, signal.SIGTERM)
                patience = request.grace
            else:
                _report(control, frozen=frozen and not ready)
                break
    if not request.entry:
        _kill_descendants()
    elif status is None:  # here /proc lists the sandbox's own ids, which are not ours
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)  # where there are no subreapers, orphans can only be found by their group
    _report(control, exit=-signal.SIGKILL if status is None else os.waitstatus_to_exitcode(status))
    os._exit(0)


def serve(requests: socket.socket, main: Main = _python) -> None:
    """`main` is given what follows `python` in the command. Any but our own has no interpreter to fall back on."""
    _prctl(_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    environment = dict(os.environ)
    while descriptors := socket.recv_fds(requests, 1, 5)[1]:
        with open(descriptors[0], "rb", closefd=False) as reader:
            line = reader.readline()
        if line.endswith(b"\n"):
            request = Request(*json.loads(line))
            if request.entry:
                _confinement()
            if request.preload:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a library may run a program as it is imported
                _preload(request.preload, request.folders)
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            # Some libraries load a .env file as they are imported. The agent must see that as it would have.
            side_effects = {k: value for k, value in os.environ.items() if environment.get(k) != value}
            sys.stdout.flush()
            forkable = threading.active_count() == 1 or main is not _python
            if request.argv and os.fork() == 0:
                requests.close()
                try:
                    _run_keeper(request, descriptors, main if forkable else None, side_effects)
                finally:
                    os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
    _kill_descendants()


if __name__ == "__main__":
    if os.path.realpath(sys.path[0]) == _FOLDER:
        del sys.path[0]
    _this_module = sys.modules["__main__"]  # a fork replaces it, and these functions still need their globals
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
