"""Reading JSON and text files as other programs really write them."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import orjson

from lightning_rl.errors import InputError

MAX_NESTING = 100
MAX_FILE_BYTES = 2**30


def parse_json(raw: bytes | str) -> Any:
    """Parses JSON into a value that can always be stored and sent on. Raises ValueError.

    Python agents and engines also write NaN, Infinity and half surrogate pairs: these become null and U+FFFD.
    """
    try:
        value = orjson.loads(raw)
    except orjson.JSONDecodeError:
        try:
            value = _repaired(json.loads(raw, strict=False))
        except RecursionError:
            raise ValueError(f"nested more than {MAX_NESTING} levels deep") from None
    _check_nesting(value)
    return value


def _check_nesting(value: Any) -> None:
    # orjson refuses to write past 254 levels, and finds that out far sooner than a walk in Python.
    for _ in range(254 - MAX_NESTING):
        value = (value,)
    try:
        orjson.dumps(value)
    except orjson.JSONEncodeError:
        raise ValueError(f"nested more than {MAX_NESTING} levels deep") from None


def _repaired(value: Any) -> Any:
    match value:
        case str():
            return well_formed(value)
        case float() if not math.isfinite(value):
            return None
        case int() if abs(value) >= 2**63:
            return float(value) if abs(value) < 10**308 else None
        case list():
            return [_repaired(item) for item in value]
        case dict():
            return {well_formed(key): _repaired(item) for key, item in value.items()}
    return value


def well_formed(text: str) -> str:
    """The text with any half surrogate pair replaced, so that it can be encoded."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def message_text(message: dict[str, Any]) -> str:
    """The text of a chat message, whether its content is a string, a list of parts or missing."""
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
    return content if isinstance(content, str) else ""


def read_text(path: Path) -> str:
    """A user's text file: UTF-8, UTF-16 or UTF-32, with or without a mark, or Windows-1252."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of 1 GiB. Use a part of it.")
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = json.detect_encoding(raw)  # by its mark, or by where its first characters have zero bytes
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        # Any valid multi-byte sequence means damaged UTF-8, which Windows-1252 would silently garble.
        if encoding == "utf-8" and raw.decode("utf-8", "ignore").isascii():
            text = raw.decode("cp1252", "replace")
            if not re.search(r"\ufffd|[\xc0-\xff]{4}", text):  # such a run is a word in another code page
                return text
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not valid text. Save the file as UTF-8.") from None


def printable(text: str) -> str:
    """The text with control characters spelt out, so that it cannot drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def without_keys(text: str) -> str:
    """An error's text without this environment's secrets, since providers quote a wrong key back."""
    for name, value in os.environ.items():
        if re.search("KEY|TOKEN|SECRET|PASSWORD", name) and len(value) >= 8:
            text = text.replace(value, "[key]")
    return text
