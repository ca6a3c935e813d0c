"""The ways in which files of conversations hold images: in a message's parts, or in a column beside the messages."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_rl.episodes.fields import Fields
from lightning_rl.images import data_url, is_inline
from lightning_rl.records import Json

_MARK = "<image>"
"""Where LLaVA's and LLaMA-Factory's texts show the next image of the column."""


def with_inline_images(messages: list[Json], fields: Fields, folder: Path) -> list[Json]:
    """With each image as an OpenAI part that holds its data. Paths count from `folder`. Raises ValueError."""
    column = fields.get("images") or fields.get("image") or []
    waiting = list(column) if isinstance(column, list) else [column]
    has_marks = bool(waiting)

    def image(given: Any) -> Json:
        if not (given or waiting):
            raise ValueError("Its messages show more images than its field `images` has.")
        return {"type": "image_url", "image_url": {"url": _inline(given or waiting.pop(0), folder)}}

    def parts(content: str | list[Json]) -> Iterator[Json]:
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if part["type"] in ("image", "image_url"):
                yield image(next(filter(None, map(part.get, ("image_url", "image", "url", "path"))), None))
            elif has_marks and part["type"] == "text":
                for place, text in enumerate(str(part.get("text", "")).split(_MARK)):
                    yield from [image(None)] if place else []
                    yield from [{"type": "text", "text": text}] if text else []
            else:
                yield part

    made = [each | {"content": list(parts(each["content"]))} if each["content"] else each for each in messages]
    if waiting and "images" in fields:  # a lone `image` that no message shows may be any text, such as a container's
        raise ValueError(f"Its field `images` has more than its messages show. Mark the place of each with {_MARK}.")
    return made


def _inline(given: Any, folder: Path) -> str:
    """From a `data:` URL, a path, or the `bytes` of an image in Parquet, which come in base64."""
    if isinstance(given, dict):
        if given.get("bytes"):
            return f"{data_url(b'')}{given['bytes']}"
        given = given.get("url") or given.get("path")
    if not isinstance(given, str) or given.startswith(("http://", "https://")):
        raise ValueError("Give each image as a `data:` URL or a file's path. Addresses are never fetched.")
    if is_inline(given):
        return given
    try:
        return data_url((folder / given).read_bytes())
    except OSError as error:
        raise ValueError(f"Cannot read the image {given:.200}: {error.strerror}.") from None
