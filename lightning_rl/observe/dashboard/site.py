"""The dashboard's routes: one page, its files, and the JSON and images that it shows."""

import asyncio
import hashlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from lightning_rl.errors import InputError
from lightning_rl.observe.dashboard import comparisons, overview, pictures, views
from lightning_rl.observe.dashboard.asking import Missing, Query
from lightning_rl.observe.differences import differing_settings
from lightning_rl.records import Json
from lightning_rl.store import Store, StoreError
from lightning_rl.text import well_formed

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Trusted Types make the browser itself refuse to parse a string as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_IMAGE_HEADERS = _HEADERS | {
    "Cache-Control": "private, max-age=86400, immutable",
    "Cross-Origin-Resource-Policy": "same-origin",
}

View = Callable[[Store, Query], Json]
Shown = TypeVar("Shown")


def chosen_run(runs: list[Path], query: Query) -> Path:
    places = {str(place): run for place, run in enumerate(runs)}
    if (place := query.get("run") or "0") not in places:
        raise InputError(f"There is no run {place!r} here. Give a number from 0 to {len(runs) - 1}.")
    return places[place]


def _respond(body: bytes, content_type: str, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, headers=_HEADERS, content_type=content_type, charset="utf-8")


def _query(request: web.Request) -> Query:
    return {name: well_formed(value) for name, value in request.query.items() if value}


def _refusal(error: InputError | StoreError) -> tuple[Json, int]:
    status = 404 if isinstance(error, Missing) else 503 if isinstance(error, StoreError) else 400
    return {"error": {"message": str(error)}}, status


class Site:
    """The pages for some run directories. Each request reads a store afresh, so one that has gone harms no other."""

    def __init__(self, runs: list[Path], ends_with_run: bool = True) -> None:
        self._runs, self._ends_with_run = [run.resolve() for run in runs], ends_with_run
        shared = os.path.commonpath([run.parent for run in self._runs])
        self._names = [well_formed(str(run.relative_to(shared))) for run in self._runs]
        # Threads of its own, and few: however many pages are open, the gateway's loop and its executor stay free.
        self._threads = ThreadPoolExecutor(2, "dashboard")

    def routes(self) -> list[tuple[str, str, Handler]]:
        """Methods, paths and handlers. All belong behind the access check."""
        files = {f"/static/{file.name}": file for file in _STATIC.iterdir() if file.suffix in _TYPES}
        files |= dict.fromkeys(("/", "/episodes", "/episodes/{id:.+}", "/compare", "/prompt"), _STATIC / "index.html")
        api: dict[str, View] = {
            "overview": self._overview,
            "episodes": views.episodes,
            "episode": views.episode,
            "compare": comparisons.compare,
            "prompt": views.prompt,
        }
        return [
            *(("GET", path, partial(self._file, own.read_bytes(), _TYPES[own.suffix])) for path, own in files.items()),
            *(("GET", f"/api/{name}", partial(self._data, partial(self._of_run, view))) for name, view in api.items()),
            ("GET", "/api/runs", partial(self._data, self._differences)),
            ("GET", "/api/image", self._image),
            ("POST", "/api/thumb", partial(self._data, partial(self._of_run, views.thumb))),
        ]

    async def _file(self, body: bytes, content_type: str, request: web.Request) -> web.Response:
        return _respond(body, content_type)

    async def _image(self, request: web.Request) -> web.Response:
        read = partial(self._of_run, pictures.picture, _query(request))
        try:
            body, content_type = await asyncio.get_running_loop().run_in_executor(self._threads, read)
        except (InputError, StoreError) as error:
            shown, status = _refusal(error)
            return _respond(msgspec.json.encode(shown), "application/json", status)
        return web.Response(body=body, headers=_IMAGE_HEADERS, content_type=content_type)

    async def _data(self, answer: Callable[[Query], Json], request: web.Request) -> web.Response:
        """A page that already holds this very reply is only told so."""
        query = _query(request)
        body, status, tag = await asyncio.get_running_loop().run_in_executor(self._threads, self._read, answer, query)
        if status == 200 and request.headers.get("If-None-Match") == tag:
            body, status = b"", 304
        response = _respond(body, "application/json", status)
        response.headers["ETag"] = tag
        return response

    def _read(self, answer: Callable[[Query], Json], query: Query) -> tuple[bytes, int, str]:
        try:
            shown, status = answer(query), 200
        except (InputError, StoreError) as error:
            shown, status = _refusal(error)
        body = msgspec.json.encode(shown | {"names": self._names})
        return body, status, f'"{hashlib.sha256(body).hexdigest()[:16]}"'

    def _of_run(self, view: Callable[[Store, Query], Shown], query: Query) -> Shown:
        with closing(Store(chosen_run(self._runs, query))) as store:
            return view(store, query)

    def _overview(self, store: Store, query: Query) -> Json:
        """A command that takes this site with it waits at its end for a page that is watching."""
        asked = time.time()
        shown = overview.overview(store, query, chosen_run(self._runs, query))
        if self._ends_with_run and shown["activity"] in ("evaluating", "running"):
            store.state.watched = 0.0 if query.get("leaving") else asked
        return shown

    def _differences(self, _: Query) -> Json:
        """Among the runs that can be read. The others' own overviews say why not."""
        settings = {}
        for name, run in zip(self._names, self._runs, strict=True) if len(self._runs) > 1 else []:
            with suppress(InputError, StoreError), closing(Store(run)) as store:
                settings[name] = store.state.settings
        return {"differences": differing_settings({name: own for name, own in settings.items() if own})}
