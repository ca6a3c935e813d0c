"""Keeps each image once, by its content, however many messages show it.

A stored message keeps only the head of each `data:` URL, and `image_uses` says which image goes after it. Triggers
delete an image with the last message that uses it.
"""

import base64
import binascii
import hashlib
from contextlib import suppress

import msgspec
import orjson

from lightning_rl.images import is_inline, parts_of, url_of
from lightning_rl.records import Json
from lightning_rl.store.connection import Connection

_SIGN = b";base64,"
"""Most messages lack it, and need no closer look."""


class Reference(msgspec.Struct, omit_defaults=True):
    """It stands for an image in a message that is only to be shown or searched."""

    hash: str
    node: int | None = None  # the message that has it inside, if it was not set aside


def _with_url(part: Json, url: str) -> Json:
    given = part[part["type"]]
    return part | {part["type"]: given | {"url": url} if isinstance(given, dict) else url}


def _decoded(url: str | None) -> bytes:
    """Empty, unless it is a `data:` URL in base64."""
    if url and is_inline(url):
        with suppress(binascii.Error):
            return base64.b64decode(url.partition(",")[2].encode())
    return b""


def _content(url: str) -> bytes | None:
    """The image's bytes, if the URL can be made from them again to the letter."""
    data = _decoded(url)
    return data if base64.b64encode(data) == url.partition(",")[2].encode() else None


def set_aside(db: Connection, node: int, piece: bytes) -> bytes:
    """Stores the images of a new node's message, and returns the message without them."""
    if _SIGN not in piece or not isinstance(parts := (message := orjson.loads(piece)).get("content"), list):
        return piece
    for place, part in enumerate(parts):
        if (url := url_of(part)) and (data := _content(url)):
            key = hashlib.sha256(data).digest()
            if not db.execute("SELECT 1 FROM images WHERE hash = ?", (key,)):
                db.execute("INSERT INTO images VALUES (?, ?)", (key, data))
            db.execute("INSERT INTO image_uses VALUES (?, ?, ?)", (node, place, key))
            parts[place] = _with_url(part, url[: url.index(",") + 1])
    return orjson.dumps(message)


def restored(db: Connection, node: int, data: bytes) -> Json:
    """A node's message as the agent sent it."""
    message = orjson.loads(data)
    if _SIGN in data:
        used = "SELECT place, data FROM image_uses JOIN images ON hash = image WHERE node = ?"
        for place, image in db.execute(used, (node,)):
            part = message["content"][place]
            message["content"][place] = _with_url(part, f"{url_of(part)}{base64.b64encode(image).decode()}")
    return message


def with_references(db: Connection, node: int, data: bytes) -> Json:
    """A node's message with a `Reference` in place of each part that is an image. It reads none that was set aside."""
    message = orjson.loads(data)
    if _SIGN in data and isinstance(parts := message.get("content"), list):
        for place, key in db.execute("SELECT place, image FROM image_uses WHERE node = ?", (node,)):
            parts[place] = Reference(key.hex())
        for place, part in enumerate(parts):
            if inside := _decoded(url_of(part)):
                parts[place] = Reference(hashlib.sha256(inside).hexdigest(), node)
    return message


def references_in(message: Json) -> list[Reference]:
    return [part for part in parts_of([message]) if isinstance(part, Reference)]


def read(db: Connection, image: Reference) -> bytes | None:
    """Its bytes, if a stored message still shows it."""
    key = bytes.fromhex(image.hash)
    if not image.node:
        return next((data for (data,) in db.execute("SELECT data FROM images WHERE hash = ?", (key,))), None)
    for (data,) in db.execute("SELECT data FROM nodes WHERE id = ?", (image.node,)):
        with suppress(orjson.JSONDecodeError):  # other nodes hold token ids, or a list of tools
            if isinstance(message := orjson.loads(data), dict):
                inside = (_decoded(url_of(part)) for part in parts_of([message]))
                return next((each for each in inside if hashlib.sha256(each).digest() == key), None)
    return None
