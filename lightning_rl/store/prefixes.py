"""Stores sequences by shared prefix, so that a conversation's size grows with its length and not with its square."""

import hashlib
import sqlite3
from array import array
from itertools import accumulate

BLOCK_BYTES = 512
"""128 token ids."""


def put(db: sqlite3.Connection, pieces: list[bytes]) -> int | None:
    """The node that ends this sequence. Only the pieces past the longest stored prefix are written."""
    hashes = list(
        accumulate(pieces, lambda before, piece: hashlib.sha256(before + piece).digest()[:16], initial=bytes(16))
    )
    known, node = len(pieces), None
    while known and not (node := db.execute("SELECT id FROM nodes WHERE hash = ?", (hashes[known],)).fetchone()):
        known -= 1
    parent = node[0] if node else None
    for digest, piece in zip(hashes[known + 1 :], pieces[known:], strict=True):
        parent = db.execute(
            "INSERT INTO nodes (hash, parent, data) VALUES (?, ?, ?)", (digest, parent, piece)
        ).lastrowid
    return parent


def get(db: sqlite3.Connection, node: int | None) -> list[bytes]:
    rows = db.execute(
        """WITH RECURSIVE chain (parent, data) AS (
            SELECT parent, data FROM nodes WHERE id = ?
            UNION ALL SELECT nodes.parent, nodes.data FROM nodes JOIN chain ON nodes.id = chain.parent)
        SELECT data FROM chain""",
        (node,),
    )
    return [data for (data,) in rows][::-1]


def put_ids(db: sqlite3.Connection, ids: list[int]) -> int | None:
    packed = array("i", ids).tobytes()
    return put(db, [packed[start : start + BLOCK_BYTES] for start in range(0, len(packed), BLOCK_BYTES)])


def get_ids(db: sqlite3.Connection, node: int | None) -> list[int]:
    return array("i", b"".join(get(db, node))).tolist()
