"""Finds a version's files, and tells whether a saved file is whole, without loading torch."""

import json
import mmap
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from lightning_rl.records import Json
from lightning_rl.system.machine import SHARED_MEMORY

START_ADAPTER = "versions/0/adapter"
"""Where a run keeps its copy of the adapter that it started from."""


class VersionFiles:
    """They are in the run directory. Between checkpoints, the latest full weights are in a folder in memory."""

    def __init__(self, run_dir: Path, run_name: str) -> None:
        self.run_dir, self.in_memory = run_dir, SHARED_MEMORY / f"{run_name}-weights"

    def find(self, path: str) -> Path:
        return self.in_memory / path if (self.in_memory / path).is_dir() else self.run_dir / path


def checksum(parts: Iterable[Any]) -> str:
    """Of buffers, one after another. Our safetensors files keep that of their tensors, in order of name, as `crc32`."""
    total = 0
    for part in parts:
        total = zlib.crc32(part, total)
    return f"{total:08x}"


@contextmanager
def mapped(file: Path) -> Iterator[memoryview]:
    """Raises ValueError for an empty file."""
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as pages:  # noqa: SIM117
        with memoryview(pages) as content:
            yield content


def tensor_names(file: Path) -> list[str]:
    with safe_open(file, "numpy") as tensors:
        return tensors.keys()


def damage(file: Path) -> str | None:
    """What is wrong with a JSON or safetensors file, as words that follow its name."""
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
            return None
        names = tensor_names(file)
        with mapped(file) as content:
            start = 8 + int.from_bytes(content[:8], "little")
            header: Json = json.loads(bytes(content[8:start]))
            spans = (header[name]["data_offsets"] for name in sorted(names))
            saved = (header.get("__metadata__") or {}).get("crc32")
            is_whole = not saved or saved == checksum(bytes(content[start + a : start + b]) for a, b in spans)
        return None if is_whole else "is damaged: its content is not what was saved"
    except FileNotFoundError:
        return "is missing"
    except (OSError, ValueError, SafetensorError) as error:
        return f"is damaged: {error}"
