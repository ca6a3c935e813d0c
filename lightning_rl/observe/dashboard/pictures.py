"""A stored image, as a browser is given it. Only its bytes say what it is, whatever the agent called it."""

import io
import re

from lightning_rl.errors import InputError
from lightning_rl.images import FORMATS, Image, data_url
from lightning_rl.observe.dashboard import asking
from lightning_rl.observe.dashboard.asking import Missing, Query
from lightning_rl.store import Store, images

THUMBNAIL = (192, 128)
"""The most pixels that one has, across and down."""


def picture(store: Store, query: Query) -> tuple[bytes, str]:
    """The image with that `hash`, or with `small` its thumbnail, and the content type."""
    if not re.fullmatch("[0-9a-f]{64}", digest := query.get("hash", "")):
        raise InputError("An image's `hash` is its SHA-256, in 64 hexadecimal digits.")
    if not (data := images.read(store.db, images.Reference(digest, asking.place(query, "node", most=2**53)))):
        raise Missing("This run has no such image.")
    return (_thumbnail(data), "image/png") if "small" in query else (data, _content_type(data))


def _content_type(data: bytes) -> str:
    from PIL import Image as pillow

    try:
        kind = pillow.open(io.BytesIO(data), formats=FORMATS).format
    except (OSError, ValueError, pillow.DecompressionBombError):
        raise InputError(f"That image cannot be read as one of {', '.join(FORMATS)}.") from None
    return "image/jpeg" if kind == "MPO" else f"image/{kind}".lower()  # a camera's JPEG of several frames


def _thumbnail(data: bytes) -> bytes:
    try:
        pixels, file = Image(data_url(data)).pixels(), io.BytesIO()
    except ValueError as error:
        raise InputError(str(error)) from None
    pixels.thumbnail(THUMBNAIL)
    pixels.save(file, "PNG")
    return file.getvalue()
