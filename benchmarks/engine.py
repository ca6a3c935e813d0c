"""Output tokens a second on the demo's traffic: 8 tasks x 8 episodes at once, each with a retry if its query fails.

Every round has new tasks and a cold cache, as a training step has. The embedded engine applies a LoRA adapter, as it
does in training. The peers get plain weights, as if the adapter had been merged for free. The adapter is untrained, so
all sample from the same distribution.
"""

import asyncio
import contextlib
import os
import random
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks import demo
from benchmarks.harness import (
    ALLOCATOR,
    ROOT,
    Options,
    Result,
    cpu_seconds,
    embedded_engine,
    environment,
    fetch,
    in_process_of_its_own,
    started,
)
from benchmarks.load import AUTHORISED, KEY
from lightning_rl.config import Settings
from lightning_rl.engines import launch, template
from lightning_rl.system.torchrun import free_port

RATE = "tokens/s"


def embedded(options: Options) -> contextlib.AbstractContextManager[tuple[str, int]]:
    settings, log = {"model": options.model, "learner": {"device": options.device}}, options.scratch / "embedded.log"
    return embedded_engine(settings, template.model_template(options.model), KEY, log)


@contextlib.contextmanager
def vllm(options: Options, dtype: str) -> Iterator[tuple[str, int]]:
    env, flags = dict(ALLOCATOR), []
    if options.device == "cuda":
        program = environment("vllm-cuda", ["vllm==0.32.0"]) / "vllm"
    else:
        subprocess.run(
            ["make", "--silent", "--old-file=scripts/install-vllm-cpu.sh", ".venv-vllm/.installed"],
            cwd=ROOT,
            check=True,
        )
        program = ROOT / ".venv-vllm/bin/vllm"
        # It caches only whole blocks, and by default a block is longer than the demo's common prefix.
        flags = ["--block-size", "32", "--enforce-eager", "--distributed-executor-backend", "uni"]
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        env |= {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": cores}
    settings = Settings(model=options.model, vllm={"command": str(program)})
    env |= launch.vllm_environment(settings, KEY)
    del env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
    argv = [program, "serve", options.model, "--host", "127.0.0.1", "--port", port := free_port(), "--dtype", dtype]
    argv += ["--enable-prefix-caching", "--max-model-len", 1024, "--generation-config", "vllm", *flags]
    url = f"http://127.0.0.1:{port}"
    with started(
        [*argv, "--disable-uvicorn-access-log"], options.scratch / "vllm.log", f"{url}/health", env
    ) as process:
        yield url, process.pid


def ask(url: str, conversations: list[demo.Messages], retries: bool, **fields: Any) -> list[dict[str, Any]]:
    """Runs all the conversations at once. Returns each one's last text, and the tokens that it sampled in all."""

    async def converse(session: aiohttp.ClientSession, messages: demo.Messages | None) -> dict[str, Any]:
        text, tokens = "", 0
        for _ in range(1 + retries):
            if messages:
                body = {"messages": messages, "max_tokens": demo.MAX_TOKENS, "stop": [demo.STOP], **fields}
                async with session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
                    reply = await response.json()
                text, tokens = reply["choices"][0]["message"]["content"], tokens + reply["usage"]["completion_tokens"]
                messages = demo.retry(messages, text) if retries else None
        return {"text": text, "tokens": tokens}

    async def everyone() -> list[dict[str, Any]]:
        timeout = aiohttp.ClientTimeout(total=None)
        async with aiohttp.ClientSession(headers=AUTHORISED, timeout=timeout) as session:
            return await asyncio.gather(*(converse(session, messages) for messages in conversations))

    return asyncio.run(everyone())


@contextlib.contextmanager
def loaded(url: str, adapter: Path) -> Iterator[str]:
    fetch(f"{url}/v1/load_lora_adapter", {"lora_name": "adapter", "lora_path": str(adapter)}, AUTHORISED)
    yield "adapter"
    fetch(f"{url}/v1/unload_lora_adapter", {"lora_name": "adapter"}, AUTHORISED)


def run(options: Options) -> Result:
    result, size = Result(), options.size(8, 2)
    questions = [task["question"] for task in random.Random(0).sample(demo.tasks("train"), size * options.repeats + 1)]
    warm_up = [demo.opening(questions.pop())] * 2
    rounds = [warm_up] + [
        [demo.opening(question) for question in questions[start : start + size] for _ in range(size)]
        for start in range(0, len(questions), size)
    ]

    def measure(name: str, url: str, pid: int, conversations: list[demo.Messages], **fields: Any) -> None:
        began, before = time.perf_counter(), cpu_seconds(pid)
        replies = ask(url, conversations, True, temperature=1.0, logprobs=True, return_token_ids=True, **fields)
        seconds, tokens = time.perf_counter() - began, sum(reply["tokens"] for reply in replies)
        if conversations is not warm_up:
            result.add(f"{name}: {RATE}", tokens / seconds)
            result.add(f"{name}: tokens a CPU second", tokens / (cpu_seconds(pid) - before))
            result.add(f"{name}: tokens a round", tokens)

    adapter, shared = options.scratch / "adapter", {"model": options.model, "device": options.device}
    dtype = in_process_of_its_own("generate:write_adapter", {}, folder=str(adapter), **shared)
    with embedded(options) as (url, pid):
        for conversations in rounds:
            with loaded(url, adapter) as name:
                measure("embedded", url, pid, conversations, model=name)
    if options.peers:
        for tokens, seconds in in_process_of_its_own("generate:batched", ALLOCATOR, rounds=rounds, **shared)[1:]:
            result.add(f"generate: {RATE}", tokens / seconds)
            result.add("generate: tokens a round", tokens)
        with vllm(options, dtype) as (url, pid):
            for place, conversations in enumerate(rounds):
                measure("vLLM", url, pid, conversations, model=options.model, cache_salt=f"round {place}")
    result.compare("Engine: tokens/s over generate's", f"embedded: {RATE}", f"generate: {RATE}", 4)
    result.compare("Engine: tokens/s over vLLM's", f"embedded: {RATE}", f"vLLM: {RATE}", 1)
    return result
