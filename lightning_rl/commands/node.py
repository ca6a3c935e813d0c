"""The command that lends this machine's GPUs to a run elsewhere."""

import asyncio
import contextlib
from argparse import Namespace
from pathlib import Path

import aiohttp

from lightning_rl.engines import launch
from lightning_rl.engines.nodes.server import NodeServer
from lightning_rl.errors import InputError
from lightning_rl.store.directory import locked
from lightning_rl.system.concurrency import interruptible
from lightning_rl.system.keys import KEY_VARIABLE, key_in_environment
from lightning_rl.system.logs import BOLD, log
from lightning_rl.system.web_server import listen, url_of


def node(arguments: Namespace) -> int:
    if not (key := key_in_environment()):
        raise InputError(f"A node runs what a run tells it to. Set {KEY_VARIABLE} to a secret, here and for the run.")
    with locked(folder := arguments.directory.absolute(), "--directory"), contextlib.suppress(KeyboardInterrupt):
        interruptible(_serve(folder, key, arguments.host, arguments.port))
    return 0


async def _serve(folder: Path, key: str, host: str, port: int) -> None:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)  # uvicorn closes idle connections after 5 s
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        runner = await listen(NodeServer(folder, key, session).application(), host, port, handler_cancellation=True)
        try:
            url, gpus = url_of(host, runner.addresses[0][1]), len(launch.gpus()) or "no"
            log.info(f"This node has {gpus} GPUs, and waits at {url}. A run names it with --nodes.", extra=BOLD)
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()
