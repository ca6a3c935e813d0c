"""Reads requests' bodies, within limits on each one and on all those held at once."""

from aiohttp import web
from aiohttp.http import HttpProcessingError

from lightning_rl.gateway.errors import ApiError
from lightning_rl.records import Json
from lightning_rl.system.web_server import MAX_BODY_BYTES
from lightning_rl.text import parse_json

MAX_HELD_BYTES = 8 * MAX_BODY_BYTES
MAX_PARTS = 1_000_000
"""A part may be two bytes in the body and a hundred once parsed, so a limit on size alone does not bound memory."""
JSON_PARTS = b"[{,"
OTLP_PARTS = b"\x0a\x12\x1a\x4a\x5a\x6a"  # the protobuf tags of OTLP's repeated fields

_HELD = "held_bytes"
_TOO_LARGE = f"The request is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB."


class Bodies:
    """Reads the bodies of requests, and counts the bytes of those that are still being served."""

    def __init__(self) -> None:
        self._held = 0

    async def read(self, request: web.Request, part_marks: bytes = JSON_PARTS) -> bytes:
        """The body, decompressed. It counts as held until `release`."""
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise ApiError(413, _TOO_LARGE)
        blocks, parts, request[_HELD] = [], 0, 0
        try:
            async for block in request.content.iter_any():
                blocks.append(block)
                parts += len(block) - len(block.translate(None, part_marks))
                request[_HELD] += len(block)
                self._held += len(block)
                if request[_HELD] > MAX_BODY_BYTES:
                    raise ApiError(413, _TOO_LARGE)
                if parts > MAX_PARTS:
                    raise ApiError(413, f"The request has more than the limit of {MAX_PARTS:,} parts.")
                if self._held > MAX_HELD_BYTES:
                    raise busy()
            return b"".join(blocks)
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise ApiError(400, f"The request's body cannot be read: {error}") from None
        finally:
            blocks.clear()  # a refusal's traceback would keep them until the collector runs

    async def json(self, request: web.Request) -> Json:
        try:
            body = parse_json(await self.read(request))
        except ValueError as error:
            raise ApiError(400, f"The request's body is not usable JSON: {error}.") from None
        if not isinstance(body, dict):
            raise ApiError(400, "The request's body must be a JSON object.")
        return body

    def release(self, request: web.Request) -> None:
        self._held -= request.pop(_HELD, 0)


def busy() -> ApiError:
    return ApiError(503, "The gateway is holding as many requests as it can. Try again shortly.", "overloaded")
