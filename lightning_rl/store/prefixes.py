"""Stores sequences by shared prefix, so that a conversation's size grows with its length and not with its square."""

import hashlib
from collections.abc import Container
from itertools import accumulate
from typing import Any

from lightning_rl.ids import NO_IDS, Ids
from lightning_rl.store import images
from lightning_rl.store.connection import Connection, Row

_CHAIN = """WITH RECURSIVE chain (id, parent, data, steps) AS (
    SELECT id, parent, data, 1 FROM nodes WHERE id = ?
    UNION ALL SELECT nodes.id, nodes.parent, nodes.data, steps + 1 FROM nodes JOIN chain ON nodes.id = chain.parent
    WHERE steps < ?)
SELECT id, parent, data FROM chain"""


def put(db: Connection, pieces: list[bytes], uses: int = 1, are_messages: bool = False) -> int | None:
    """The node that ends this sequence, held for `uses` calls. Only what follows the stored prefix is written."""
    hashes = list(
        accumulate(pieces, lambda before, piece: hashlib.sha256(before + piece).digest()[:16], initial=bytes(16))
    )
    known, node = _longest_stored(db, hashes)
    if node:
        db.execute("UPDATE nodes SET uses = uses + ? WHERE id = ?", (uses if known == len(pieces) else 1, node))
    if known < len(pieces):
        ((last,),), rows = db.execute("SELECT coalesce(max(id), 0) FROM nodes"), []  # only one transaction writes
        for new, place in enumerate(range(known, len(pieces)), last + 1):
            data = images.set_aside(db, new, pieces[place]) if are_messages else pieces[place]
            rows.append((new, hashes[place + 1], node, data, uses if place + 1 == len(pieces) else 1))
            node = new
        db.executemany("INSERT INTO nodes (id, hash, parent, data, uses) VALUES (?, ?, ?, ?, ?)", rows)
    return node


def _longest_stored(db: Connection, hashes: list[bytes]) -> tuple[int, int | None]:
    """The length of that prefix, and its node. Each question may cross a network, so it is about several."""
    end, count = len(hashes), 8
    while asked := hashes[max(1, end - count) : end]:
        found = db.execute(f"SELECT hash, id FROM nodes WHERE hash IN ({', '.join('?' * len(asked))})", asked)
        if found:
            return max((end - len(asked) + asked.index(hash), id) for hash, id in found)
        end, count = end - len(asked), 64
    return 0, None


def release(db: Connection, node: int | None) -> None:
    """Gives up one use of a sequence, and deletes the part of it that nothing else uses."""
    while node:
        ((uses, parent),) = db.execute("UPDATE nodes SET uses = uses - 1 WHERE id = ? RETURNING uses, parent", (node,))
        if uses:
            return
        db.execute("DELETE FROM nodes WHERE id = ?", (node,))
        node = parent


class Reader:
    """Reads each node once, so the sequences that it returns share their parts. It lasts for one transaction."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._ids: dict[int | None, Ids] = {None: NO_IDS}
        self._values: dict[int | None, tuple[int | None, Any]] = {None: (None, None)}  # each with its parent

    def ids(self, node: int | None) -> Ids:
        for new, parent, data in self._unread(node, self._ids):
            self._ids[new] = self._ids[parent].extended(data)
        return self._ids[node]

    def values(self, node: int | None) -> list[Any]:
        """A sequence whose pieces are JSON."""
        for new, parent, data in self._unread(node, self._values):
            self._values[new] = (parent, images.restored(self._db, new, data))
        values = []
        while node is not None:
            node, value = self._values[node]
            values.append(value)
        return values[::-1]

    def _unread(self, node: int | None, read: Container[int | None]) -> list[Row]:
        """From the first to `node`. A call mostly adds few, so few are asked for at first."""
        rows: list[Row] = []
        while node not in read and (chain := self._db.execute(_CHAIN, (node, 8 * (len(rows) + 1)))):
            rows += [row for row in chain if row["id"] not in read]
            node = rows[-1]["parent"]
        return rows[::-1]
