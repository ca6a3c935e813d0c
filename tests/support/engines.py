"""Starts a real engine by itself: the embedded one, or the vLLM that `make test-vllm` installs."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from lightning_rl.config import Settings
from lightning_rl.engines import launch, template
from support import require
from support.command import free_port, wait_for_answer

KEY = "engine-key"
VLLM = Path(__file__).parents[2] / ".venv-vllm/bin/vllm"
VLLM_ARGS = ["--enforce-eager", "--distributed-executor-backend", "uni", "--max-num-batched-tokens", "1024"]
VLLM_ENV = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # or it compiles its sampler
}


def vllm_flags():
    """What makes `train` start that vLLM. Its environment needs VLLM_ENV too."""
    require(VLLM.exists(), "vLLM: make test-vllm")
    return ["--engine", "vllm", "--set", f"vllm.command={VLLM}", "--set", f"vllm.args={json.dumps(VLLM_ARGS)}"]


@contextlib.contextmanager
def real_engine(kind, model, folder):
    """Its URL."""
    settings = Settings(
        model=str(model), dtype="float32", max_context=1024, vllm={"command": str(VLLM), "args": VLLM_ARGS}
    )
    text = template.run_template(str(model), None)
    if kind == "embedded":
        argv, env = [sys.executable, "-m", "lightning_rl.system.service", "lightning_rl.engines.embedded.server"], {}
    else:
        require(VLLM.exists(), "vLLM: make test-vllm")
        port = free_port()
        (folder / "template").write_text(text)
        argv = launch.vllm_command(settings, launch.Placement("vllm", [[]], []), folder / "template", port)
        env = launch.vllm_environment(settings, KEY) | VLLM_ENV | {"VLLM_SERVER_DEV_MODE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} if kind == "embedded" else {}
    with started(argv, os.environ | env, **pipes) as process:
        if kind == "embedded":
            spec = {"settings": settings.model_dump(mode="json"), "template": text, "key": KEY}
            print(json.dumps(spec), file=process.stdin, flush=True)
            url = json.loads(process.stdout.readline())["result"]
        else:
            url = f"http://127.0.0.1:{port}"
        yield once_healthy(process, url)


@contextlib.contextmanager
def started(argv, env, **pipes):
    with subprocess.Popen(argv, env=env, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def once_healthy(process, url):
    wait_for_answer(process, url + "/health", 600)
    return url
