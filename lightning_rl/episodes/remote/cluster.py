"""The process that keeps workers running on a Ray cluster. They go when it does."""

import asyncio
import math
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import msgspec

from lightning_rl.config import Settings
from lightning_rl.episodes.remote.worker import work
from lightning_rl.errors import InputError, RunError
from lightning_rl.system.concurrency import allow_many_files
from lightning_rl.system.keys import KEY_VARIABLE, is_loopback
from lightning_rl.system.logs import log, log_to_file
from lightning_rl.system.service import Channel

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1"}
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
"""On every system, Ray otherwise swaps 127.0.0.1 for the machine's address. Set these before importing it."""


class ClusterSpec(msgspec.Struct):
    """What this process is started with."""

    settings: Settings
    run_dir: Path
    urls: list[str]  # of the gateways
    key: str


@contextmanager
def without_dashboard() -> Iterator[None]:
    """With its dashboard and usage statistics off, Ray still starts a process that probes cloud metadata addresses."""
    with patch("ray._private.node.Node.start_api_server"):
        yield


def run_worker(urls: list[str], key: str, concurrency: int) -> None:
    """On a node, in the folder that Ray has shipped."""
    allow_many_files()
    log_to_file(verbose=False)
    asyncio.run(work(urls, key, concurrency, Path.cwd(), None))


def _connect(settings: Settings, run_dir: Path) -> Any:
    address, folder = settings.runner.address or os.environ.get("RAY_ADDRESS"), settings.directory.absolute()
    os.environ.update(QUIET | ({} if address else ON_LOOPBACK | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
    try:
        import ray
    except ImportError:
        raise InputError('runner.backend = "ray" needs Ray. Install this project with its `ray` extra.') from None
    ours = [f"/{run_dir.relative_to(folder)}"] if run_dir.is_relative_to(folder) else []
    shipped = {"working_dir": str(folder), "excludes": [".git", ".venv*", "__pycache__", "/runs", *ours]}
    local: dict[str, Any] = {
        "num_cpus": math.ceil(settings.runner.workers * settings.runner.cpus),
        "resources": {name: each * settings.runner.workers for name, each in settings.runner.resources.items()},
        "object_store_memory": 80 * 2**20,
        "include_dashboard": False,
    }
    try:
        with without_dashboard():
            ray.init(address or "local", runtime_env=shipped, **({} if address else local))
    except Exception as error:
        where = f"the Ray cluster at {address}" if address else "a local Ray cluster"
        raise RunError(f"Cannot run {folder} on {where}: {error}") from None
    if is_loopback(settings.host) and len({node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}) > 1:
        raise InputError(f"Workers on other nodes must reach the gateway. Give --host 0.0.0.0, and set {KEY_VARIABLE}.")
    if (gpus := settings.runner.gpus) > max(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]):
        lacking = f"runner.gpus is {gpus:g}, and no node of the Ray cluster has that many GPUs."
        if not address:
            raise InputError(f"{lacking} Lower it, or name another cluster in runner.address.")
        log.warning(f"{lacking} Workers wait for one to join.")
    return ray


def main(channel: Channel, spec: ClusterSpec) -> None:
    ray, runner = _connect(spec.settings, spec.run_dir), spec.settings.runner
    options = {"num_cpus": runner.cpus, "resources": runner.resources, "scheduling_strategy": "SPREAD"}
    options["num_gpus"] = runner.gpus
    task, running = ray.remote(run_worker).options(max_retries=0, **options), list[Any]()
    channel.send(sum(node["Alive"] for node in ray.nodes()))
    while True:
        while len(running) < runner.workers:
            running.append(task.remote(spec.urls, spec.key, math.ceil(spec.settings.concurrency / runner.workers)))
        (ended,), running = ray.wait(running)
        try:
            ray.get(ended)
        except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:  # it would only fail again
            cause = getattr(error, "cause", error)
            kind = InputError if isinstance(cause, InputError) else RunError
            raise kind(f"A worker on Ray failed: {cause}") from None
        except ray.exceptions.RayError as error:
            log.warning(f"A worker was lost, and is started again: {error}")
            time.sleep(1)
