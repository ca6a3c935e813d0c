"""Engines that start quickly enough to try every family: the embedded one on a thread, and vLLM as a fork."""

import asyncio
import contextlib
import os
import threading

from lightning_rl.config import Settings
from lightning_rl.engines import launch, template
from lightning_rl.engines.embedded.server import Engine
from lightning_rl.system.web_server import listen
from support import require
from support.command import free_port
from support.engines import KEY, VLLM, VLLM_ARGS, VLLM_ENV, once_healthy, started
from support.families import CONTEXT, harmony_vocabulary


@contextlib.contextmanager
def embedded_engine(model):
    """Its URL."""
    settings = Settings(model=str(model), dtype="float32", cache_gb=0.03, learner={"device": "cpu"})
    loop = asyncio.new_event_loop()
    app = Engine(settings, template.run_template(str(model), None), KEY).application()
    runner = loop.run_until_complete(listen(app, "127.0.0.1", 0))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


@contextlib.contextmanager
def vllm_engine(model, family, folder, quick_starts):
    """Its URL. It has the command line that a run would use."""
    require(VLLM.exists(), "vLLM: make test-vllm")
    args = [*VLLM_ARGS, "--language-model-only", "--max-num-seqs", "8"]  # the tiny models have no image processors
    args += family.vllm_args
    settings = Settings(
        model=str(model), dtype=family.vllm_dtype, max_context=CONTEXT, vllm={"command": str(VLLM), "args": args}
    )
    file, port = folder / "template", free_port()
    file.write_text(template.run_template(str(model), None))
    (folder / "o200k_base.tiktoken").symlink_to(harmony_vocabulary())
    argv = launch.vllm_command(settings, launch.Placement("vllm", [[]], []), file, port)
    env = os.environ | launch.vllm_environment(settings, KEY) | VLLM_ENV | quick_starts
    env |= launch.gpu_environment([])
    env |= {"TIKTOKEN_ENCODINGS_BASE": str(folder), "VLLM_CACHE_ROOT": str(folder)}
    with started(argv, env) as process:
        yield once_healthy(process, f"http://127.0.0.1:{port}")
