"""The dashboard alone, for runs that have finished or that another process is running."""

import asyncio
import secrets
import signal
import sys
from argparse import Namespace
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from lightning_rl.errors import InputError
from lightning_rl.gateway.access import Access
from lightning_rl.gateway.errors import ApiError
from lightning_rl.gateway.server import PostedReward
from lightning_rl.observe.dashboard.site import Site, chosen_run
from lightning_rl.records import Reward
from lightning_rl.store import Store, StoreError
from lightning_rl.system.keys import users_key
from lightning_rl.system.wire import json_response, listen, url_of


def ui(arguments: Namespace) -> int:
    runs, host, key = arguments.run_dirs, arguments.host, users_key(arguments.host)
    for run in runs:
        Store(run).close()
    with closing(Store(runs[0])) as store:
        access = Access(store, key or secrets.token_hex(16), bool(key), runs_agents=False)
        asyncio.run(_serve(_application(runs, access), host, arguments.port))
    return 0


def _application(runs: list[Path], access: Access) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            access.caller(request, for_agents=False)
            return await handler(request)
        except ApiError as error:
            challenge = {"WWW-Authenticate": 'Basic realm="lightning-rl"'} if error.status == 401 else {}
            return json_response({"error": {"message": error.message}}, error.status, challenge)

    app = web.Application(middlewares=[guard])
    app.add_routes(web.get(path, handler) for path, handler in Site(runs).routes())
    app.router.add_post("/v1/rewards", partial(_reward, runs))
    return app


async def _reward(runs: list[Path], request: web.Request) -> web.Response:
    def write(run: Path, posted: PostedReward) -> None:
        with closing(Store(run)) as store, store.transaction():
            if not posted.episode_id or posted.response_id:
                raise ApiError(400, "`ui` takes rewards for whole episodes: give an `episode_id`, or post to `serve`.")
            if store.episode(posted.episode_id) is None:
                raise ApiError(404, f"There is no episode with the id {posted.episode_id!r}.")
            store.put_rewards(posted.episode_id, [Reward(posted.value, posted.name or "reward", agent=posted.agent)])

    try:
        posted = msgspec.json.decode(await request.read(), type=PostedReward)
        await asyncio.to_thread(write, chosen_run(runs, request.query), posted)
    except StoreError as error:
        raise ApiError(503, f"The run's store cannot be written just now: {error}.") from None
    except (InputError, msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(400, f"The reward cannot be stored: {error}") from None
    return json_response(msgspec.to_builtins(posted))


async def _serve(app: web.Application, host: str, port: int) -> None:
    runner, stopped = await listen(app, host, port, shutdown_timeout=1), asyncio.Event()
    for stop in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop, stopped.set)
    print(f"{url_of(host, runner.addresses[0][1])}/", flush=True)
    print("The dashboard is at that address. Ctrl-C stops it.", file=sys.stderr)
    await stopped.wait()
    await runner.cleanup()
