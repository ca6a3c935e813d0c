"""Serving HTTP, as the gateway, the embedded engine and the dashboard all need it."""

import hmac
import os
from typing import Any

import orjson
from aiohttp import web

from lightning_rl.errors import InputError

MAX_BODY_BYTES = 32 * 2**20


async def listen(app: web.Application, host: str, port: int, **options: Any) -> web.AppRunner:
    await (runner := web.AppRunner(app, access_log=None, **options)).setup()
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
    except (OSError, OverflowError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else error
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Choose another --port or --host.") from None
    return runner


def has_key(request: web.Request, key: str) -> bool:
    given = request.headers.get("Authorization", "").encode(errors="replace")
    return hmac.compare_digest(given, f"Bearer {key}".encode())


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, headers=headers, content_type="application/json")
