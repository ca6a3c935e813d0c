"""The bookkeeping of the key-value cache: a trie of tokens in which each node owns one slot."""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np


class PrefixCache:
    """Hands out the cache's slots. A sequence's slots are its path; those that begin alike share slots."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: dict[tuple[Hashable, int | str], int] = {}  # (parent slot or root, token) -> slot
        self._edges: dict[int, tuple[Hashable, int | str]] = {}  # the reverse
        self._last_used = np.full(capacity, np.inf)  # by `_clock`; infinite for a free slot
        self._free = list(reversed(range(capacity)))
        self._clock = 0

    @property
    def free(self) -> int:
        return len(self._free)

    def extend(
        self, root: Hashable, path: list[int], tokens: list[int], limit: int, images: Mapping[int, str] | None = None
    ) -> int:
        """Grows `path` along `tokens`, making at most `limit` nodes. Returns how many, which end the path.

        Different images have equal tokens. So each one's digest, in `images` by its depth, stands for its first token.
        """
        made, images = 0, images or {}
        while len(path) < len(tokens):
            edge = (path[-1] if path else root, images.get(len(path)) or tokens[len(path)])
            slot = self._slots.get(edge)
            if slot is None:
                if made == limit or not self._free:
                    break
                slot = self._slots[edge] = self._free.pop()
                self._edges[slot] = edge
                self._last_used[slot] = -np.inf  # until its path is touched, it is in use
                made += 1
            path.append(slot)
        return made

    def touch(self, path: list[int]) -> None:
        self._clock += 1
        # A little earlier for each deeper node, so that a long conversation loses its end and not all of itself.
        self._last_used[path] = self._clock - np.arange(len(path)) / (self.capacity + 1)

    def evict(self, wanted: int, in_use: Iterable[list[int]]) -> None:
        """Frees the least recently used slots, `wanted` or more of them if that many are not in use."""
        idle_until = self._clock
        for path in in_use:
            self.touch(path)
        # A node is touched whenever a descendant is, so a cut by time never leaves a node without its parent.
        idle = np.sort(self._last_used[self._last_used <= idle_until])
        if len(idle):
            for slot in np.flatnonzero(self._last_used <= idle[min(wanted, len(idle)) - 1]).tolist():
                del self._slots[self._edges.pop(slot)]
                self._last_used[slot] = np.inf
                self._free.append(slot)
