"""Calls a second, and the delay added, for gateways on one core. The client and the engine share another core."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.canned import PROMPT_TOKENS, SAMPLED_TOKENS
from benchmarks.harness import (
    ROOT,
    Options,
    Result,
    cpu_seconds,
    environment,
    fetch,
    pinned,
    serving,
    started,
)
from benchmarks.load import AUTHORISED, CALLS_PER_EPISODE, KEY, Load
from lightning_rl.store import Store
from lightning_rl.system.torchrun import free_port

FAST_SERVER = ["uvloop==0.24.0", "httptools==0.9.0"]
"""uvicorn uses these when they are there."""
PEER_PYTHON = os.environ.get("PEER_PYTHON", "python3.12")
RATE, CPU, DELAY, FIRST = "calls/s", "CPU ms a call", "ms added", "ms added to the first token"
STREAMED_RATE, LONG_RATE = "streamed calls/s", "calls/s with a 100 kB history"
HISTORY_TOKENS = 24_576
GOALS = [(RATE, max, 7), (STREAMED_RATE, max, 7), (LONG_RATE, max, 5), (DELAY, min, 0.25), (FIRST, min, 0.25)]


@dataclass
class Running:
    pid: int
    load: Load
    streams: bool = True
    settle: Callable[[], object] = lambda: None  # waits for work that the gateway put off


def cores() -> tuple[set[int], set[int]]:
    """The gateway's, and the client's."""
    available = sorted(os.sched_getaffinity(0))
    return {available[-1]}, {available[0]}


@contextlib.contextmanager
def canned_engine(folder: Path, prompt_tokens: int = PROMPT_TOKENS) -> Iterator[int]:
    port = free_port()
    argv = [sys.executable, "-m", "benchmarks.canned", port, 0, prompt_tokens]
    with started(argv, folder / "canned.log", f"http://127.0.0.1:{port}/health", cores=cores()[1], cwd=ROOT):
        yield port


@contextlib.contextmanager
def ours(folder: Path, engine: str, exports: bool = False) -> Iterator[Running]:
    """`lightning-rl serve`, with its supervisor on the same core. Afterwards the store must hold every call, whole."""
    env, run_dir = {"LIGHTNING_RL_API_KEY": KEY, "OTEL_EXPORTER_OTLP_ENDPOINT": engine * exports}, folder / "run"
    with serving(engine, run_dir, env=env, cores=cores()[0]) as (port, pid):
        load = Load(port, "/e/{episode}/v1/chat/completions")
        yield Running(pid, load)
        with contextlib.closing(Store(run_dir)) as store:
            stored, last = store.tallies()["calls"], store.with_details(store.episode("episode-0"), {}).calls[-1]
    is_whole = (len(last.prompt_ids), len(last.logprobs)) == (last.input_tokens, SAMPLED_TOKENS)
    if stored["trainable"] != load.sent or not is_whole:
        raise RuntimeError(f"{load.sent} calls were answered, but the store has {stored}.")


@contextlib.contextmanager
def agent_lightning(folder: Path, engine: str) -> Iterator[Running]:
    programs, port = environment("agentlightning", ["agentlightning==1.0.2", *FAST_SERVER], PEER_PYTHON), free_port()
    url = f"http://127.0.0.1:{port}"
    # As `agl-server` does, but without uvicorn's line of log per call.
    script = (
        "import functools, uvicorn; uvicorn.run = functools.partial(uvicorn.run, access_log=False)\n"
        "import runpy; runpy.run_module('agentlightning.server', run_name='__main__', alter_sys=True)"
    )
    settings = ["host=127.0.0.1", f"port={port}", f"key={KEY}", "default_proxy.model_name=canned"]
    argv = [programs / "python", "-c", script, *settings]
    with started(argv, folder / "log", f"{url}/openapi.json", cores=cores()[0], cwd=folder) as process:
        fetch(f"{url}/api/models", [{"model": "canned", "endpoint": f"{engine}/v1"}], AUTHORISED)
        load = Load(port, "/proxy/rollout/{episode}/attempt/0/mode/train/openai/v1/chat/completions")
        registered = 0

        def register() -> None:
            """Its episodes have to be announced, which is not timed."""
            nonlocal registered
            names = range(registered, registered := load.sent // CALLS_PER_EPISODE + 2000)
            fetch(f"{url}/api/rollouts", [{"rollout_id": f"episode-{n}", "input": {}} for n in names], AUTHORISED)

        register()
        yield Running(process.pid, load, streams=False, settle=register)


@contextlib.contextmanager
def rllm(folder: Path, engine: str) -> Iterator[Running]:
    programs, port = environment("rllm", ["rllm-model-gateway==0.1.0", *FAST_SERVER], PEER_PYTHON), free_port()
    url = f"http://127.0.0.1:{port}"
    argv = [programs / "rllm-model-gateway", "--host", "127.0.0.1", "--port", port, "--worker", f"{engine}/v1"]
    argv += ["--store", "sqlite", "--db-path", folder / "traces.sqlite", "--log-level", "warning"]
    with started(argv, folder / "log", f"{url}/health", cores=cores()[0], cwd=folder) as process:
        load = Load(port, "/sessions/{episode}/v1/chat/completions")
        yield Running(process.pid, load, settle=partial(_until_idle, process.pid))


@contextlib.contextmanager
def litellm(folder: Path, engine: str) -> Iterator[Running]:
    programs, port = environment("litellm", ["litellm[proxy]==1.108.0"], PEER_PYTHON), free_port()
    model = {"model": "hosted_vllm/canned", "api_base": f"{engine}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": "canned", "litellm_params": model}],
        "litellm_settings": {"telemetry": False},
        "general_settings": {"master_key": KEY, "disable_spend_logs": True},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    local = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS", "POLICY_TEMPLATES")
    env = {f"LITELLM_LOCAL_{name}": "True" for name in local} | {"LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION"}
    argv = [programs / "litellm", "--config", "config.yaml", "--host", "127.0.0.1", "--port", port]
    health = f"http://127.0.0.1:{port}/health/liveliness"
    with started(argv, folder / "log", health, env, cores()[0], cwd=folder) as process:
        yield Running(process.pid, Load(port, "/v1/chat/completions"), settle=partial(_until_idle, process.pid))


def _until_idle(pid: int) -> None:
    before, deadline = -1.0, time.monotonic() + 30
    while (now := cpu_seconds(pid)) > before + 0.015 and time.monotonic() < deadline:
        before = now
        time.sleep(0.1)


OURS = {"lightning-rl": ours, "lightning-rl, exporting spans": partial(ours, exports=True)}
PEERS = {"Agent Lightning": agent_lightning, "rllm-model-gateway": rllm, "LiteLLM": litellm}


def calls_a_second(gateway: Running, seconds: float, stream: bool = False) -> tuple[float, float]:
    """With 64 connections, and the gateway's CPU ms for each call."""
    gateway.settle()
    before = cpu_seconds(gateway.pid)
    crowd = gateway.load.run(64, seconds, stream=stream)
    return len(crowd.whole) / crowd.seconds, 1000 * (cpu_seconds(gateway.pid) - before) / len(crowd.whole)


def measure_short(gateway: Running, direct: Load, seconds: float) -> dict[str, float]:
    load, figures = gateway.load, dict(zip((RATE, CPU), calls_a_second(gateway, seconds), strict=True))
    gateway.settle()
    through, bare = load.run(1, seconds / 4), direct.run(1, seconds / 16)
    figures[DELAY] = 1000 * (median(through.whole) - median(bare.whole))
    if gateway.streams:
        through, bare = load.run(1, seconds / 4, stream=True), direct.run(1, seconds / 16, stream=True)
        figures[FIRST] = 1000 * (median(through.first_token) - median(bare.first_token))
        figures[STREAMED_RATE] = calls_a_second(gateway, seconds, stream=True)[0]
    return figures


def measure_long(gateway: Running, direct: Load, seconds: float) -> dict[str, float]:
    return {LONG_RATE: calls_a_second(gateway, seconds)[0]}


def run(options: Options) -> Result:
    result, seconds = Result(), options.size(4.0, 0.2)
    for history, measure in ((0, measure_short), (HISTORY_TOKENS, measure_long)):
        with canned_engine(options.scratch, PROMPT_TOKENS + history) as port:
            engine, direct = f"http://127.0.0.1:{port}", Load(port, "/v1/chat/completions")
            for place, (name, start) in enumerate((OURS | PEERS if options.peers else OURS).items()):
                (folder := options.scratch / f"{history}-{place}").mkdir()
                spans = fetch(f"{engine}/counts")["spans"]
                with start(folder, engine) as gateway, pinned(cores()[1]):
                    gateway.load.lengthen_history(history)
                    gateway.load.run(64, seconds / 2)
                    for _ in range(options.repeats):
                        for figure, value in measure(gateway, direct, seconds).items():
                            result.add(f"{name}: {figure}", value)
                if exported := fetch(f"{engine}/counts")["spans"] - spans:
                    result.add(f"{name}: share of spans delivered", exported / gateway.load.sent)
            direct.lengthen_history(history)
            with pinned(cores()[1]):
                crowd = direct.run(64, seconds / 4)
            result.add(f"no gateway: {LONG_RATE if history else RATE}", len(crowd.whole) / crowd.seconds)

    for figure, best, goal in GOALS:
        if rivals := [key for name in PEERS if (key := f"{name}: {figure}") in result.rounds]:
            rival = best(rivals, key=result.median)
            result.compare(f"Gateway: {figure} / best peer's", f"lightning-rl: {figure}", rival, goal, best is min)
    return result
