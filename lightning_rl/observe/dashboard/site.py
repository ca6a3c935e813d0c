"""The dashboard's routes: one page, its files, and the JSON that it shows."""

import asyncio
import os
import re
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from lightning_rl.errors import InputError
from lightning_rl.observe import diagnosis
from lightning_rl.observe.dashboard import views
from lightning_rl.records import Json
from lightning_rl.store import Store, StoreError
from lightning_rl.text import well_formed

_HISTORIES = ("steps", "evals", "decisions")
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

View = Callable[[Store, Mapping[str, str]], Json]


def chosen_run(runs: list[Path], query: Mapping[str, str]) -> Path:
    places = {str(place): run for place, run in enumerate(runs)}
    if (place := query.get("run") or "0") not in places:
        raise InputError(f"There is no run {place!r} here. Give a number from 0 to {len(runs) - 1}.")
    return places[place]


def _respond(body: bytes, content_type: str, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, headers=_HEADERS, content_type=content_type, charset="utf-8")


class Site:
    """The pages for some run directories. Each request reads their stores afresh."""

    def __init__(self, runs: list[Path]) -> None:
        self._runs = [run.resolve() for run in runs]
        shared = os.path.commonpath([run.parent for run in self._runs])
        self._names = [well_formed(str(run.relative_to(shared))) for run in self._runs]
        # Threads of its own, and few: however many pages are open, the gateway's loop and its executor stay free.
        self._threads = ThreadPoolExecutor(2, "dashboard")

    def routes(self) -> list[tuple[str, Handler]]:
        """All are for GET, and belong behind the access check. The caller serves `/v1/rewards?run=N` for the thumbs."""
        files = {f"/static/{file.name}": file for file in _STATIC.iterdir() if file.suffix in _TYPES}
        files |= dict.fromkeys(("/", "/episodes", "/episodes/{id:.+}", "/compare", "/prompt"), _STATIC / "index.html")
        api: dict[str, View] = {
            "overview": self._overview,
            "episodes": views.episodes,
            "episode": views.episode,
            "compare": views.compare,
            "prompt": views.prompt,
        }
        return [
            *((path, partial(self._file, file.read_bytes(), _TYPES[file.suffix])) for path, file in files.items()),
            *((f"/api/{name}", partial(self._data, view)) for name, view in api.items()),
        ]

    async def _file(self, body: bytes, content_type: str, request: web.Request) -> web.Response:
        return _respond(body, content_type)

    async def _data(self, view: View, request: web.Request) -> web.Response:
        query = {name: well_formed(value) for name, value in request.query.items() if value}
        body, status = await asyncio.get_running_loop().run_in_executor(self._threads, self._read, view, query)
        return _respond(body, "application/json", status)

    def _read(self, view: View, query: Mapping[str, str]) -> tuple[bytes, int]:
        try:
            with closing(Store(chosen_run(self._runs, query))) as store:
                body, status = view(store, query), 200
        except (InputError, StoreError) as error:
            body = {"error": {"message": str(error)}}
            status = 404 if isinstance(error, views.Missing) else 503 if isinstance(error, StoreError) else 400
        return msgspec.json.encode(body | {"names": self._names}), status

    def _overview(self, _: Store, query: Mapping[str, str]) -> Json:
        """`held` is the `cursor` of an earlier reply. What that reply had of each history is then left out."""
        runs, cursor, held = [], list[str](), query.get("held", "").split(",")
        for run in self._runs:
            with closing(Store(run)) as store:
                status, settings = store.status(), store.state.settings
            about = {name: settings.get(name) for name in ("model", "credit", "steps", "learn", "improve")}
            shown: Json = status | {"settings": about, "findings": diagnosis.findings(status), "kept": {}}
            for name in _HISTORIES:
                entries, theirs = shown[name], "".join(held[len(cursor) : len(cursor) + 1])
                kept = _held_count(theirs, entries)
                shown[name], shown["kept"][name] = entries[kept:], kept
                cursor.append(_place(entries, len(entries)))
            runs.append(shown)
        return {
            "runs": runs,
            "cursor": ",".join(cursor),
            "skips": {str(reason): why for reason, (why, _) in diagnosis.SKIPS.items()},
        }


def _place(entries: list[Json], count: int) -> str:
    """Names a history's first entries. With the last one's checksum, since a run may have been started afresh."""
    return f"{count}-{zlib.crc32(msgspec.json.encode(entries[:count][-1:]))}"


def _held_count(place: str, entries: list[Json]) -> int:
    count = int(found[0]) if (found := re.match(r"[0-9]{1,9}", place)) else 0
    return count if count <= len(entries) and place == _place(entries, count) else 0
