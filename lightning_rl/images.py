"""The images in chat messages. Only those that came as `data:` URLs are ever read: nothing here fetches an address."""

from __future__ import annotations

import base64
import hashlib
import io
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar
from weakref import WeakValueDictionary

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 2**26


class Image:
    """An image that is known by its content. Like interned strings, equal ones are one object."""

    __slots__ = ("__weakref__", "digest", "url")
    _interned: ClassVar[WeakValueDictionary[str, Image]] = WeakValueDictionary()

    def __init__(self, url: str) -> None:
        self.url, self.digest = url, hashlib.sha256(url.partition(",")[2].encode()).hexdigest()

    @classmethod
    def of(cls, url: str) -> Image:
        return cls._interned.get(url) or cls._interned.setdefault(url, Image(url))

    def pixels(self) -> Any:
        """A PIL image as vLLM reads it: upright, in RGB, and on white. Raises ValueError."""
        from PIL import Image as pillow
        from PIL import ImageOps

        if not is_inline(self.url):
            raise ValueError("An image that is given by its address is never fetched. Send it as a base64 `data:` URL.")
        try:
            data = base64.b64decode(self.url.partition(",")[2], validate=True)
            opened = pillow.open(io.BytesIO(data), formats=FORMATS)
            if opened.width * opened.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            upright = ImageOps.exif_transpose(opened)
            if not upright.has_transparency_data:
                return upright.convert("RGB")
            clear, white = upright.convert("RGBA"), pillow.new("RGB", upright.size, "white")
            white.paste(clear, mask=clear)
            return white
        except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
            cause = "its format is unknown" if isinstance(error, pillow.UnidentifiedImageError) else error
            raise ValueError(
                f"An image cannot be read: {cause}. Send one of {', '.join(FORMATS)}, in base64."
            ) from None

    def __repr__(self) -> str:
        return f"Image({self.digest[:12]})"


def data_url(data: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def is_inline(url: str) -> bool:
    head, comma, _ = url[:200].partition(",")
    return bool(comma) and head.startswith("data:") and head.endswith(";base64")


def url_of(part: Any) -> str | None:
    """Of a content part that is an image, whether in OpenAI's form or in the one that templates are given."""
    if not isinstance(part, dict) or part.get("type") not in ("image_url", "image"):
        return None
    given = part.get(part["type"])
    url = given.get("url") if isinstance(given, dict) else given
    return url if isinstance(url, str) else None


def parts_of(messages: Iterable[dict[str, Any]]) -> Iterator[Any]:
    return (part for message in messages if isinstance(message.get("content"), list) for part in message["content"])


def images_in(messages: Iterable[dict[str, Any]]) -> list[Image]:
    """In the order in which a prompt has them."""
    return [Image.of(url) for part in parts_of(messages) if (url := url_of(part)) is not None]


def trial_image() -> Image:
    """A generated picture of a screen's size, in which no two places look alike."""
    from PIL import Image as pillow

    size, file = (1280, 720), io.BytesIO()
    shapes = pillow.effect_mandelbrot(size, (-2.2, -1.1, 0.9, 0.8), 30)
    fades = (fade("L").resize(size) for fade in (pillow.linear_gradient, pillow.radial_gradient))
    pillow.merge("RGB", [shapes, *fades]).save(file, "PNG")
    return Image.of(data_url(file.getvalue()))


class ImageCodec:
    """Writes each distinct image of one message once, or reads them back in the same order."""

    def __init__(self) -> None:
        self._places: dict[Image, int] = {}
        self._read: list[Image] = []

    def write(self, image: Image) -> str | int:
        """Its URL the first time, and from then on its place among the distinct ones."""
        if image in self._places:
            return self._places[image]
        self._places[image] = len(self._places)
        return image.url

    def read(self, written: str | int) -> Image:
        if isinstance(written, int):
            return self._read[written]
        self._read.append(Image.of(written))
        return self._read[-1]
