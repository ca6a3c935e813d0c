"""Spares the tests' runs the imports of their services, which take longer than a tiny model's training does.

A template process imports a service once. Whenever a run starts that service, `sitecustomize.py` makes the new
process a stand-in: a fork of the template does the work, on the stand-in's streams, and the two end together.
The command itself starts in this way where a test only waits for its end. Where a fork would show, as when a test
freezes or measures a service, the test is marked `own_processes`.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from lightning_rl.engines.launch import gpu_environment
from lightning_rl.system.processes import DEFAULT_ENVIRONMENT
from support.engines import VLLM, VLLM_ENV

HERE = Path(__file__).parent
WITH_TORCH = ["lightning_rl.engines.embedded.server", "lightning_rl.learning.learner.service"]


@contextlib.contextmanager
def templates():
    """The variables under which a run's services start quickly."""
    on_cpu = os.environ | gpu_environment([])  # CUDA does not survive a fork
    kinds = dict.fromkeys(WITH_TORCH, (sys.executable, DEFAULT_ENVIRONMENT | on_cpu))
    kinds["lightning_rl.gateway.server"] = (sys.executable, DEFAULT_ENVIRONMENT | os.environ)
    kinds["lightning_rl"] = (sys.executable, dict(os.environ))
    if VLLM.exists():
        kinds["vllm"] = (VLLM.with_name("python"), on_cpu | VLLM_ENV | {"VLLM_NO_USAGE_STATS": "1"})
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        for name, (python, env) in kinds.items():
            with socket.create_server(f"{folder}/{name}", family=socket.AF_UNIX) as listener:
                argv = [python, "-P", HERE / "template.py", name, str(listener.fileno())]
                template = subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
            running.enter_context(template)
        yield {"PYTHONPATH": str(HERE / "site"), "TEST_TEMPLATES": folder}
