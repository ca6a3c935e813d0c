"""Imports a service once it is first wanted, and forks it for each stand-in. It ends when its stdin closes."""

import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from unittest.mock import MagicMock

READ_ON_IMPORT = ("OMP_", "MALLOC_", "CUDA_", "HF_", "PYTHONUTF8", "PYTHONIO", "LC_", "LANG")
COMMAND, SERVICE = "lightning_rl", "lightning_rl.system.service"


def import_command():
    for name in ("main", "handlers", "train", "evaluate", "export", "status", "compare"):
        importlib.import_module(f"lightning_rl.commands.{name}")
    importlib.import_module("matplotlib.figure")


def import_vllm():
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name in ("entrypoints.cli.main", "entrypoints.cli.serve", "v1.engine.core", "v1.worker.cpu_worker"):
        importlib.import_module(f"vllm.{name}")
    import vllm.envs
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
    from vllm.model_executor.models import registry

    vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
    registry._run_in_subprocess = lambda inspect: inspect()
    # With --enable-lora, vLLM gives experts a kernel for GPUs, in case they have adapters. Ours have none.
    FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda *_: None)
    # torchvision does not load beside this torch. Models with towers import it, and use it only for images.
    for name in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional"):
        sys.modules["torchvision" + name] = MagicMock(__spec__=MagicMock())


@functools.cache
def import_service(name):
    gc.disable()
    {COMMAND: import_command, "vllm": import_vllm}.get(name, lambda: importlib.import_module(name))()
    gc.freeze()
    gc.enable()


def circumstances(pid, env):
    """What a fork cannot take over from its stand-in."""
    variables = {name: value for name, value in env.items() if name.startswith(READ_ON_IMPORT)}
    return variables, [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in ("net", "mnt")]


def become(name, order, streams):
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(order["cwd"])
    os.environ.clear()
    os.environ.update(order["env"])
    sys.stdout = os.fdopen(1, "w", closefd=False)  # the old one remembers what kind of file it had
    sys.orig_argv = argv = order["argv"]
    if name == "vllm":
        sys.argv = argv[1:]
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        sys.argv = argv[argv.index("-m") + 1 :]
        sys.modules.pop(SERVICE, None)
        runpy.run_module(sys.argv[0], run_name="__main__")
    sys.exit()


def watch(fork, stand_in):
    """When either ends, so does the other."""
    with contextlib.suppress(OSError):
        stand_in.sendall(b"%d\n" % fork)
    if stand_in in select.select([stand_in, os.pidfd_open(fork)], [], [])[0]:
        for kill in (os.kill, os.killpg):  # it may not have a group yet
            with contextlib.suppress(ProcessLookupError):
                kill(fork, signal.SIGKILL)
    with contextlib.suppress(OSError):
        stand_in.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    os._exit(0)


def serve(name, listener):
    own = circumstances("self", os.environ)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        stand_in, _ = listener.accept()
        streams = socket.recv_fds(stand_in, 1, 3)[1]
        try:
            with stand_in.makefile() as lines:
                order = json.loads(lines.readline())
            is_alike = circumstances(order["pid"], order["env"]) == own
        except (OSError, ValueError):  # it was killed as it started
            is_alike = False
        if is_alike:
            import_service(name)
            if not os.fork():
                if not (fork := os.fork()):
                    stand_in.close()
                    become(name, order, streams)
                for stream in streams:
                    os.close(stream)
                watch(fork, stand_in)
        stand_in.close()
        for stream in streams:
            os.close(stream)


if __name__ == "__main__":
    serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
