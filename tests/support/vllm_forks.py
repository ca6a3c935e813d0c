"""Runs under vLLM's interpreter: imports vLLM once, which is most of a start, and forks a server for each line.

A line is {"argv", "log"}. The answer is the server's process id, and the next line is read once it has ended.
"""

import json
import os
import sys
from unittest.mock import MagicMock

import vllm.entrypoints.cli.serve
import vllm.envs
import vllm.v1.engine.core
import vllm.v1.worker.cpu_worker
from vllm.entrypoints.cli.main import main
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.models import registry

vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
registry._run_in_subprocess = lambda inspect: inspect()
# With --enable-lora, vLLM gives experts a kernel for GPUs, in case they have adapters. Ours have none.
FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda *_: None)

# torchvision does not load beside this torch. Models with towers import it, and use it only for images.
for name in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional"):
    sys.modules["torchvision" + name] = MagicMock(__spec__=MagicMock())

if __name__ == "__main__":
    for line in sys.stdin:
        order = json.loads(line)
        if not (child := os.fork()):
            os.setsid()
            log = os.open(order["log"], os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1), os.dup2(log, 2)
            sys.argv = order["argv"]
            sys.exit(main())
        print("started", child, flush=True)
        os.waitpid(child, 0)
