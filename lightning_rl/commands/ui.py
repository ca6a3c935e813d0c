"""The dashboard alone, for runs that have finished or that another process is running."""

import asyncio
import secrets
import signal
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from aiohttp import web

from lightning_rl.commands.sweep_folders import runs_in
from lightning_rl.config import Settings
from lightning_rl.errors import InputError, StoreError
from lightning_rl.gateway.access import Access, Guard
from lightning_rl.gateway.bodies import Bodies
from lightning_rl.gateway.rewards import read_reward
from lightning_rl.observe.dashboard.site import Site, chosen_run
from lightning_rl.records import Json
from lightning_rl.store import Store
from lightning_rl.store.redaction import Redactor
from lightning_rl.system.keys import users_key
from lightning_rl.system.logs import log
from lightning_rl.system.web_server import json_response, listen, url_of


def ui(arguments: Namespace) -> int:
    runs = list({run.resolve(): run for folder in arguments.run_dirs for run in runs_in(folder)}.values())
    host, key = arguments.host, users_key(arguments.host)
    with closing(Store(_readable(runs)[0])) as store:
        access = Access(store, key or secrets.token_hex(16), bool(key), runs_agents=False)
        asyncio.run(_serve(_application(runs, access), host, arguments.port))
    return 0


def _readable(runs: list[Path]) -> list[Path]:
    """One that cannot be read stops the command only if all are like it."""
    problems = {}
    for run in runs:
        try:
            Store(run).close()
        except (InputError, StoreError) as error:
            problems[run] = error
    if len(problems) == len(runs):
        raise problems[runs[0]]
    for problem in problems.values():
        log.warning(f"{problem} The other runs are shown.")
    return [run for run in runs if run not in problems]


def _application(runs: list[Path], access: Access) -> web.Application:
    async def reward(request: web.Request) -> web.Response:
        run, body = chosen_run(runs, request.query), await bodies.json(request)
        return json_response(await asyncio.to_thread(_put_reward, run, body))

    guard = Guard(access, bodies := Bodies())
    app = web.Application(middlewares=[guard.unknown_routes])
    guard.add_pages(app, Site(runs, ends_with_run=False).routes())
    app.router.add_post("/v1/rewards", guard.for_owner(reward))
    return app


def _put_reward(run: Path, body: Json) -> Json:
    with closing(Store(run)) as store, store.transaction():
        posted, episode = read_reward(body, None, store, store.episode)
        return posted.put(store, episode, Redactor(Settings.model_validate(store.state.settings)))


async def _serve(app: web.Application, host: str, port: int) -> None:
    runner, stopped = await listen(app, host, port, shutdown_timeout=1), asyncio.Event()
    for stop in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop, stopped.set)
    print(f"{url_of(host, runner.addresses[0][1])}/", flush=True)
    log.info("The dashboard is at that address. Ctrl-C stops it.")
    await stopped.wait()
    await runner.cleanup()
