"""One more gateway for a run whose store another machine's `serve` or `train` holds."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import AsyncExitStack, closing, suppress
from typing import NoReturn

from lightning_rl.config import Settings, validated
from lightning_rl.errors import InputError, StoreError
from lightning_rl.gateway.pool import GatewaySpec, start_gateway
from lightning_rl.observe.dashboard import PAGES
from lightning_rl.records import Json
from lightning_rl.store import Store, directory
from lightning_rl.store.connection import point
from lightning_rl.store.state import SharedGateway
from lightning_rl.system.concurrency import watched
from lightning_rl.system.keys import KEY_VARIABLE, users_key
from lightning_rl.system.logs import BOLD, log
from lightning_rl.system.processes import Children


async def join(own: Settings, on_ready: Callable[[Json], None]) -> NoReturn:
    """It runs with the other's settings, apart from its own address and keys, and follows when those change."""
    assert own.run_dir
    run_dir, key, port = own.run_dir.absolute(), users_key(own.host), own.port or 0
    name = secrets.token_hex(8)
    if own.learn or own.gateways > 1:
        raise InputError(
            "The store belongs to a run in another directory, which one gateway can join, without --learn. "
            "For a new run in the same database, end the URL with ?schema=NAME."
        )
    async with AsyncExitStack() as stack:
        stack.enter_context(directory.locked(run_dir))
        store = stack.enter_context(closing(Store(run_dir, False, own.store)))
        if own.store:
            point(run_dir, own.store)
        stack.push_async_callback((children := Children(run_dir)).close)
        while True:
            while not (theirs := store.state.gateway):  # the other is still starting
                await asyncio.sleep(0.1)
            settings = validated(Settings, theirs.settings | {"host": own.host, "public_host": own.public_host})
            _check(settings, theirs.private and not key)
            spec = GatewaySpec(
                settings=settings,
                run_dir=run_dir,
                key=key or secrets.token_hex(24),
                private=bool(key),
                runs_agents=theirs.runs_agents,
                engine_key=own.engine_key,
                pages=PAGES,
                port=port,
                id=name,
            )
            gateway = await start_gateway(children, "gateway", spec)
            port, url = gateway.port, f"{gateway.url}/v1"
            _enrol(store, gateway.public_url, name)
            log.info(f"Joined the run that has this store, with its settings, at {url}", extra=BOLD)
            on_ready({"url": url, "policy_version": store.state.serving.version, "run_dir": str(run_dir)})
            await watched(_stay_enrolled(store, theirs, gateway.public_url, name), [gateway.service.watch()])
            await gateway.service.process.stop()


def _check(settings: Settings, lacks_key: bool) -> None:
    if lacks_key:
        raise InputError(f"The run that has this store needs a key. Set {KEY_VARIABLE} here too.")
    if not settings.attached and "*" not in settings.route:
        raise InputError("The run that has this store keeps its engine to itself. To be joined it needs --engine URL.")
    if settings.max_cost is not None:
        raise InputError("The run that has this store has --max-cost, which only a single gateway can keep.")


def _enrol(store: Store, url: str, name: str) -> None:
    """The trainer asks each gateway that is named here before it unloads a version or replaces weights."""
    if store.state.joined_gateways.get(url) != name:
        with store.transaction():
            store.state.joined_gateways = store.state.joined_gateways | {url: name}


async def _stay_enrolled(store: Store, theirs: SharedGateway, url: str, name: str) -> None:
    """Returns when the run's settings change."""
    while True:
        await asyncio.sleep(1)
        with suppress(StoreError):
            if store.state.gateway != theirs:
                return
            _enrol(store, url, name)
