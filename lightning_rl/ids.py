"""Token ids, held by shared prefix, so that a conversation's calls together take the memory of its longest."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from os.path import commonprefix
from typing import Any, ClassVar
from weakref import WeakValueDictionary

ID_BYTES, BLOCK_IDS = 4, 128
BLOCK_BYTES = BLOCK_IDS * ID_BYTES


def packed(ids: Iterable[int]) -> bytes:
    values = tuple(ids)
    return struct.Struct(f"{len(values)}i").pack(*values)  # twice as fast as an array


def blocks_of(data: bytes) -> list[bytes]:
    return [data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES)]


class Ids(Sequence[int]):
    """An immutable sequence: the one `before` it, then a `block` of packed ids. Only the last block may be short.

    Like interned strings, equal sequences are one object, and so are equal prefixes.
    """

    __slots__ = ("__weakref__", "_length", "before", "block", "largest")
    _interned: ClassVar[WeakValueDictionary[tuple[int, bytes], Ids]] = WeakValueDictionary()

    def __init__(self, before: Ids | None = None, block: bytes = b"") -> None:
        self.before, self.block = before, block
        self._length: int = len(before or ()) + len(block) // ID_BYTES
        # Read without their sign, so that a negative id is beyond every vocabulary.
        self.largest: int = max([before.largest if before else 0, *memoryview(block).cast("I")])

    @staticmethod
    def of(ids: Iterable[int]) -> Ids:
        return ids if isinstance(ids, Ids) else NO_IDS.extended(packed(ids))

    def extended(self, data: bytes) -> Ids:
        """These ids, and then the packed ones."""
        ids = self
        if data and self.before is not None and len(self.block) < BLOCK_BYTES:
            ids, data = self.before, self.block + data
        for block in blocks_of(data):
            key = (id(ids), block)
            ids = self._interned.get(key) or self._interned.setdefault(key, Ids(ids, block))
        return ids

    def blocks(self) -> list[bytes]:
        found, ids = [], self
        while ids.before is not None:
            found.append(ids.block)
            ids = ids.before
        return found[::-1]

    def common_length(self, other: Ids) -> int:
        """How many ids the two begin with alike."""
        for place, (ours, theirs) in enumerate(zip(self.blocks(), other.blocks(), strict=False)):
            if ours != theirs:
                return place * BLOCK_IDS + len(commonprefix([ours, theirs])) // ID_BYTES  # noqa: RUF071
        return min(len(self), len(other))

    def tolist(self) -> list[int]:
        return array("i", b"".join(self.blocks())).tolist()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    def __getitem__(self, place: Any) -> Any:
        return self.tolist()[place]

    def __add__(self, other: list[int]) -> list[int]:
        return self.tolist() + other

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Ids | list) and self.tolist() == list(other))

    def __reduce__(self) -> tuple[Any, ...]:
        return Ids.of, (self.tolist(),)

    def __repr__(self) -> str:
        return repr(self.tolist())


NO_IDS = Ids()


class IdsCodec:
    """Writes the sequences of one message with each distinct prefix once, or reads them back in the same order."""

    def __init__(self) -> None:
        self._prefixes = [NO_IDS]
        self._places = {id(NO_IDS): 0}

    def write(self, ids: Ids) -> tuple[int, bytes]:
        """The place of its longest prefix that was written before, and the ids after that."""
        known = self._note(ids)
        return known, b"".join(ids.blocks()[len(self._prefixes[known].blocks()) :])

    def read(self, known: int, rest: bytes) -> Ids:
        self._note(ids := self._prefixes[known].extended(rest))
        return ids

    def _note(self, ids: Ids) -> int:
        new = []
        while ids.before is not None and id(ids) not in self._places:
            new.append(ids)
            ids = ids.before
        for prefix in new:
            self._places[id(prefix)] = len(self._prefixes)
            self._prefixes.append(prefix)
        return self._places[id(ids)]


def shared_prompt(call: Any) -> Ids:
    """A call's or a sample's `prompt_ids`, without making a list of them."""
    return Ids.of(call._held_prompt if hasattr(call, "_held_prompt") else call.prompt_ids)
