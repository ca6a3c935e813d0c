"""What long episodes cost: a real `train` step on 8 episodes of 200 calls that grow to 32,000 tokens, and a quarter.

The model is the tests' tiny one, whose tokens are bytes. The agent writes each reply out again in words of its own, so
no prompt goes on from what was sampled.
"""

import contextlib
import json
import re
import sys
import time
from pathlib import Path
from random import Random

import psutil

from benchmarks import gateway
from benchmarks.harness import (
    ALLOCATOR,
    NOISE,
    Options,
    Result,
    cpu_seconds,
    fetch,
    in_process_of_its_own,
    lightning,
    serving,
    started,
    timed,
    write_tiny_model,
)
from benchmarks.memory import megabytes
from lightning_rl.store import Store
from lightning_rl.system.processes import DEFAULT_ENVIRONMENT

AGENT = """
import json, os, random, sys, urllib.request

headers, messages = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}, []
text = random.Random(os.environ["OPENAI_BASE_URL"])
for turn in range(int(sys.argv[1])):
    messages.append({"role": "user", "content": text.randbytes(54).hex()})
    body = json.dumps({"messages": messages, "max_tokens": 32}).encode()
    urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
    messages.append({"role": "assistant", "content": text.randbytes(16).hex()[:31]})
"""
"""With the template's own, a turn adds 160 tokens."""


def peak_size(process: psutil.Process) -> int:
    """The most that it has held so far. One that has just ended tells nothing."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def train(options: Options, calls: int) -> tuple[Path, dict[str, float]]:
    """One step. Returns the run's directory, and its processes' peaks."""
    folder = options.scratch
    (folder / "tasks.jsonl").write_text(json.dumps({"calls": calls}) + "\n")
    (folder / "held_out.jsonl").write_text(json.dumps({"calls": 1}) + "\n")
    argv = lightning(
        *("train", "--model", "model", "--engine", "embedded", "--run-dir", f"run-{calls}", "--steps", 1),
        *("--tasks", "tasks.jsonl", "--eval-tasks", "held_out.jsonl", "--reward", "noise.py:score"),
        *("--batch-size", 1, "--group-size", 8, "--max-calls", calls, "--timeout", 3600, "--concurrency", 8),
        *("--set", f"learner.device={options.device}", "--", sys.executable, "agent.py", "{calls}"),
    )
    peaks: dict[str, float] = {}
    with started(argv, folder / f"{calls}.log", cwd=folder) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                sizes = megabytes(process.pid, peak_size)
                peaks |= {name: max(size, peaks.get(name, 0)) for name, size in sizes.items()}
            time.sleep(0.2)
        if process.returncode:
            raise RuntimeError("lightning-rl train failed.")
    return folder / f"run-{calls}", peaks


def gateway_call(options: Options, result: Result) -> None:
    """A conversation of 400 messages and 100,000 tokens, beside the least that an engine does: tokenise it."""
    from transformers import AutoTokenizer

    tokens, calls, random = options.size(100_000, 2000), 50, Random(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    words = [word for word in tokenizer.batch_decode([[each] for each in range(5000)]) if re.fullmatch(r" \w+", word)]
    texts = ["".join(random.choices(words, k=tokens // 400)) for _ in range(400)]
    messages = [{"role": ("assistant", "user")[place % 2], "content": text} for place, text in enumerate(texts)]
    with (
        gateway.canned_engine(options.scratch, tokens) as engine,
        serving(f"http://127.0.0.1:{engine}", options.scratch / "served") as (port, pid),
    ):
        for round_ in range(options.repeats + 1):
            before = cpu_seconds(pid)
            for call in range(calls):
                messages[-1]["content"] = f"{round_} {call}{texts[-1]}"
                fetch(f"http://127.0.0.1:{port}/e/round-{round_}/v1/chat/completions", {"messages": messages})
            if round_:
                result.add("gateway: CPU ms a call", 1000 * (cpu_seconds(pid) - before) / calls)
                result.add("tokenising that call: ms", 1000 * timed(lambda: tokenizer.encode("".join(texts))))
    result.compare("Long call: gateway / tokenising", "gateway: CPU ms a call", "tokenising that call: ms", 0.25, True)


def run(options: Options) -> Result:
    result, calls = Result(), options.size(200, 12)
    write_tiny_model(model := options.scratch / "model", context=2**16)
    (options.scratch / "agent.py").write_text(AGENT)
    (options.scratch / "noise.py").write_text(NOISE)
    work = {"model": str(model), "device": options.device}

    _, idle = train(options, 1)
    for size, count in (("quarter", calls // 4), ("full", calls)):
        run_dir, peaks = train(options, count)
        for name, peak in peaks.items():
            result.add(f"{size}: the {name}'s peak MB above idle", max(peak - idle[name], 1))
        result.add(f"{size}: the loop's peak MB", peaks["loop"])
        with contextlib.closing(Store(run_dir)) as store:
            result.add(f"{size}: seconds of the learner's step", store.state.steps.read()[0]["learner_seconds"])
        for function, environment in (("tokens", DEFAULT_ENVIRONMENT), ("sampled_rows", ALLOCATOR)):
            figures = in_process_of_its_own(f"long_passes:{function}", environment, run_dir=str(run_dir), **work)
            for name, value in figures.items():
                result.add(f"{size}: {name}", value)
    for way in ("ours", "causal"):
        length = options.size(16_000, 1000)
        peak = in_process_of_its_own("long_passes:one_call", DEFAULT_ENVIRONMENT, way=way, length=length, **work)
        result.add(f"one call, {way}: peak MB above idle", peak)
    gateway_call(options, result)

    result.compare("Long: tokens trained / distinct", "full: tokens with gradient", "full: distinct tokens", 1.3, True)
    for name in idle:
        peaks = (f"{size}: the {name}'s peak MB above idle" for size in ("full", "quarter"))
        result.compare(f"Long: the {name}'s memory, full / quarter", *peaks, 5, True)
    result.add("the loop's limit in MB", 300)
    result.compare("Long: the loop's memory / 300 MB", "full: the loop's peak MB", "the loop's limit in MB", 1, True)
    ours, causal = (f"one call, {way}: peak MB above idle" for way in ("ours", "causal"))
    result.compare("Long call: memory / causal attention's", ours, causal, 1.5, True)
    result.compare("Long: speed-up over rows", "full: seconds as rows", "full: seconds of the learner's step", 20)
    return result
