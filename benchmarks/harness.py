"""What the benchmarks share: their options, the form of a result, processes, and the peers' environments."""

import contextlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import psutil

from lightning_rl.system.processes import DEFAULT_ENVIRONMENT
from lightning_rl.system.torchrun import free_port

T = TypeVar("T")
ROOT = Path(__file__).parents[1]
DEMO = ROOT / "examples/text_to_sql"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_TELEMETRY": "False",
}
ALLOCATOR = {name: value for name, value in DEFAULT_ENVIRONMENT.items() if name.startswith("MALLOC_")}
"""The peers get the memory settings that our own processes have, and keep their faster, spinning threads."""
NOISE = "import random\ndef score(episode): return random.Random(episode.seed).random()"
"""A reward with which every group has signal, while the policy's replies stay as they are."""


@dataclass(frozen=True)
class Options:
    scratch: Path  # removed afterwards
    out: Path
    device: str
    model: str
    peers: bool
    quick: bool
    repeats: int

    def size(self, real: T, quick: T) -> T:
        return quick if self.quick else real


@dataclass
class Target:
    name: str
    ratio: float
    goal: float
    at_most: bool = False

    @property
    def attainment(self) -> float:
        """1 or more where the goal is met."""
        return self.goal / max(self.ratio, 1e-9) if self.at_most else self.ratio / self.goal


@dataclass
class Result:
    rounds: dict[str, list[float]] = field(default_factory=dict)  # every timed round, by what was measured
    targets: list[Target] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, *values: float) -> None:
        self.rounds.setdefault(name, []).extend(values)

    def median(self, name: str) -> float:
        return median(self.rounds[name])

    def compare(self, name: str, top: str, bottom: str, goal: float, at_most: bool = False) -> None:
        """Holds the ratio of two medians to a goal, if both were measured."""
        if top in self.rounds and bottom in self.rounds:
            self.targets.append(Target(name, self.median(top) / self.median(bottom), goal, at_most))

    def as_json(self) -> dict[str, Any]:
        spreads = {
            name: {"median": median(values), "least": min(values), "most": max(values), "rounds": values}
            for name, values in self.rounds.items()
        }
        return {"measured": spreads, "targets": list(map(asdict, self.targets)), "details": self.details}

    def __str__(self) -> str:
        lines = [
            f"  {name:68} {median(values):10.5g}" + f"  ({min(values):.5g} to {max(values):.5g})" * (len(values) > 1)
            for name, values in self.rounds.items()
        ]
        for target in self.targets:
            goal = f"{'at most' if target.at_most else 'at least'} {target.goal:.3g}"
            lines.append(
                f"  {'met' if target.attainment >= 1 else 'MISSED':6} {target.name}: {target.ratio:.3g}, {goal}"
            )
        return "\n".join(lines)


def hardware(device: str) -> dict[str, Any]:
    cpus = Path("/proc/cpuinfo").read_text()
    named = re.search(r"model name\s*: (.*)", cpus)
    found = {
        "processor": named[1] if named else platform.machine(),
        "extensions": [name for name in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if f" {name} " in cpus],
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "python": platform.python_version(),
    }
    if device == "cuda":
        found["gpus"] = subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True).splitlines()
    return found


def timed(action: Callable[[], Any]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def environment(name: str, requirements: list[str], python: str = sys.executable) -> Path:
    """The `bin` folder of `.venv-NAME`, which holds these requirements from PyPI."""
    folder = ROOT / f".venv-{name}"
    stamp, wanted = folder / ".installed", "\n".join(requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {', '.join(requirements)} into {folder.name}", file=sys.stderr)
        if not (folder / "bin/pip").exists():
            if not shutil.which(python):
                sys.exit(f"{name} needs {python}. Put it on PATH, or name it in PEER_PYTHON.")
            subprocess.run([python, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *requirements], check=True)
        stamp.write_text(wanted)
    return folder / "bin"


def fetch(url: str, body: Any = None, headers: dict[str, str] | None = None) -> Any:
    """GET without a body, and POST with one."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as reply:
        text = reply.read()
        return json.loads(text) if "json" in reply.headers.get("Content-Type", "") else text


def family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    """Of a process and all its descendants, living or reaped."""
    total = 0.0
    for process in family(pid):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


@contextlib.contextmanager
def started(
    argv: Sequence[object],
    log: Path,
    health: str | None = None,
    env: dict[str, str] | None = None,
    cores: Collection[int] | None = None,
    **options: Any,
) -> Iterator[subprocess.Popen[bytes]]:
    """A process that runs for as long as the block does. The block begins once the URL `health` answers."""
    with log.open("ab") as file, pinned(cores):
        process = subprocess.Popen(
            list(map(str, argv)), env=os.environ | (env or {}), **{"stdout": file, "stderr": file} | options
        )
    try:
        while health and not _answers(health):
            if process.poll() is not None:
                raise RuntimeError(f"{argv[0]} ended with code {process.returncode}")
            time.sleep(0.1)
        yield process
    except Exception as error:
        error.add_note(f"{log.name} ends with:\n{log.read_text(errors='replace')[-3000:]}")
        raise
    finally:
        members = family(process.pid) if process.poll() is None else []
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        for member in members:
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.wait()


def _answers(url: str) -> bool:
    try:
        fetch(url)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def pinned(cores: Collection[int] | None) -> Iterator[None]:
    """Keeps this thread on these cores for a while. Processes started meanwhile stay on them."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def in_process_of_its_own(function: str, env: dict[str, str], **arguments: Any) -> Any:
    """Calls `module:function` of this package in a new interpreter. Arguments and result travel as JSON."""
    module, name = function.split(":")
    script = (
        "import json, os, sys; out = os.fdopen(os.dup(1), 'w'); os.dup2(2, 1)\n"  # what it prints goes to stderr
        f"from benchmarks.{module} import {name}\n"
        f"json.dump({name}(**json.load(sys.stdin)), out); out.flush()"
    )
    argv, given = [sys.executable, "-c", script], json.dumps(arguments)
    return json.loads(subprocess.check_output(argv, input=given, text=True, cwd=ROOT, env=env | dict(os.environ)))


def write_tiny_model(folder: Path, context: int = 4096) -> None:
    """The tests' random one."""
    write = f"import sys; from support.tiny import write_model; write_model(sys.argv[1], context={context})"
    subprocess.run([sys.executable, "-c", write, folder], cwd=ROOT / "tests", check=True)


def lightning(*arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", "lightning_rl", *map(str, arguments)]


@contextlib.contextmanager
def serving(engine: str, run_dir: Path, **options: Any) -> Iterator[tuple[int, int]]:
    """The port and the process id of `lightning-rl serve` before that engine. `options` are those of `started`."""
    argv = lightning("serve", "--engine", engine, "--port", port := free_port(), "--run-dir", run_dir)
    log, health = run_dir.with_suffix(".log"), f"http://127.0.0.1:{port}/health"
    with started(argv, log, health, cwd=run_dir.parent, **options) as process:
        yield port, process.pid


@contextlib.contextmanager
def embedded_engine(settings: dict[str, Any], template: str, key: str, log: Path) -> Iterator[tuple[str, int]]:
    """Its URL and process id."""
    argv = [sys.executable, "-P", "-m", "lightning_rl.system.service", "lightning_rl.engines.embedded.server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started(argv, log, env=DEFAULT_ENVIRONMENT | dict(os.environ), **pipes) as process:
        process.stdin.write(json.dumps({"settings": settings, "template": template, "key": key}).encode() + b"\n")
        process.stdin.flush()
        yield json.loads(process.stdout.readline())["result"], process.pid


def report_of(options: Options, command: str, run_dir: Path, *arguments: object) -> Any:
    """Runs one of our commands in the scratch folder, and returns what it prints as JSON."""
    argv = lightning(command, "--model", options.model, "--run-dir", run_dir, "--json", *arguments)
    return json.loads(subprocess.check_output(argv, cwd=options.scratch))
