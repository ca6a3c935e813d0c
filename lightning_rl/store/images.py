"""Keeps each image once, by its content, however many messages show it.

A stored message keeps only the head of each `data:` URL, and `image_uses` says which image goes after it. Triggers
delete an image with the last message that uses it.
"""

import base64
import binascii
import hashlib

import orjson

from lightning_rl.images import is_inline, url_of
from lightning_rl.records import Json
from lightning_rl.store.connection import Connection

_SIGN = b";base64,"
"""Most messages lack it, and need no closer look."""


def _with_url(part: Json, url: str) -> Json:
    given = part[part["type"]]
    return part | {part["type"]: given | {"url": url} if isinstance(given, dict) else url}


def _content(url: str | None) -> bytes | None:
    """The image's bytes, if the URL can be made from them again to the letter."""
    if not (url and is_inline(url)):
        return None
    text = url.partition(",")[2].encode()
    try:
        data = base64.b64decode(text)
    except binascii.Error:
        return None
    return data if base64.b64encode(data) == text else None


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
