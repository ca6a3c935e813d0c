"""Engines that start quickly enough to try every family: the embedded one on a thread, and vLLM as a fork."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import threading
from pathlib import Path

from lightning_rl.config import Settings
from lightning_rl.engines import launch, template
from lightning_rl.engines.embedded.server import Engine
from lightning_rl.system.web_server import listen
from support import require
from support.command import eventually, free_port, http
from support.engines import KEY, VLLM, VLLM_ARGS, VLLM_ENV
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


class VllmForks:
    """Serves one model at a time, with the command line that a run would use."""

    def __init__(self, folder):
        require(VLLM.exists(), "vLLM: make test-vllm")
        (folder / "o200k_base.tiktoken").symlink_to(harmony_vocabulary())
        env = launch.vllm_environment(Settings(vllm={"command": str(VLLM)}), KEY) | VLLM_ENV
        env |= {"TIKTOKEN_ENCODINGS_BASE": str(folder), "HF_HUB_OFFLINE": "1", "VLLM_CACHE_ROOT": str(folder)}
        env["TORCHDYNAMO_DISABLE"] = "1"  # or it compiles its sampler
        argv = [VLLM.with_name("python"), "-P", Path(__file__).with_name("vllm_forks.py")]
        self._process = subprocess.Popen(argv, env=os.environ | env, stdin=-1, stdout=-1, text=True)

    @contextlib.contextmanager
    def serving(self, model, family, folder):
        """Its URL."""
        args = [*VLLM_ARGS, "--language-model-only", "--max-num-seqs", "8"]  # the tiny models have no image processors
        args += family.vllm_args
        settings = Settings(
            model=str(model), dtype=family.vllm_dtype, max_context=CONTEXT, vllm={"command": str(VLLM), "args": args}
        )
        file, log, port = folder / "template", folder / "vllm.log", free_port()
        file.write_text(template.run_template(str(model), None))
        argv = launch.vllm_command(settings, launch.Placement("vllm", [[]], []), file, port)
        print(json.dumps({"argv": argv, "log": str(log)}), file=self._process.stdin, flush=True)
        server = int(next(line for line in self._process.stdout if line.startswith("started ")).split()[1])

        def answers():
            assert Path(f"/proc/{server}").exists(), log.read_text()[-6000:]
            with contextlib.suppress(OSError):
                return http(f"http://127.0.0.1:{port}/health").status == 200

        try:
            eventually(answers, 600)
            yield f"http://127.0.0.1:{port}"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server, signal.SIGKILL)

    def close(self):
        self._process.communicate()
