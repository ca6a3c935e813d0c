"""Stores sequences by shared prefix, so that a conversation's size grows with its length and not with its square."""

import hashlib
import struct
from array import array
from itertools import accumulate

from lightning_rl.store.connection import Connection

BLOCK_BYTES = 512
"""128 token ids."""


def put(db: Connection, pieces: list[bytes], uses: int = 1) -> int | None:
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
            rows.append((new, hashes[place + 1], node, pieces[place], uses if place + 1 == len(pieces) else 1))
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


def get(db: Connection, node: int | None) -> list[bytes]:
    rows = db.execute(
        """WITH RECURSIVE chain (parent, data) AS (
            SELECT parent, data FROM nodes WHERE id = ?
            UNION ALL SELECT nodes.parent, nodes.data FROM nodes JOIN chain ON nodes.id = chain.parent)
        SELECT data FROM chain""",
        (node,),
    )
    return [data for (data,) in rows][::-1]


def put_ids(db: Connection, ids: list[int], uses: int) -> int | None:
    packed = struct.pack(f"{len(ids)}i", *ids)
    return put(db, [packed[start : start + BLOCK_BYTES] for start in range(0, len(packed), BLOCK_BYTES)], uses)


def get_ids(db: Connection, node: int | None) -> list[int]:
    return array("i", b"".join(get(db, node))).tolist()
