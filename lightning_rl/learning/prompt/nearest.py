"""How near a question is to each of many: by the words that they share, or by their embeddings."""

import re
import zlib
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Terms = NDArray[np.uint32]
Scores = NDArray[np.float32]

MOST_POSTINGS = 150_000
"""That one search adds up. It takes the rarest terms first, and those that it leaves out say the least."""
STEM, PAIR_WEIGHT = 5, 0.25
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f]|[^\W_]+")  # scripts without spaces go by character


def terms_of(text: str) -> Terms:
    """The hashes of its words' beginnings, which are even, and of the pairs of those, which are odd."""
    words = [word[:STEM] for word in _WORD.findall(text.casefold())]
    pairs = {zlib.crc32(f"{first} {second}".encode()) | 1 for first, second in pairwise(words)}
    return np.array([*{zlib.crc32(word.encode()) & ~1 for word in words}, *pairs], np.uint32)


class WordIndex:
    """Cosine similarity, in which a term weighs more the fewer questions have it."""

    def __init__(self, questions: list[Terms]) -> None:
        self._count = len(questions)
        terms = np.concatenate(questions)
        owners = np.repeat(np.arange(self._count), [len(each) for each in questions])
        order = np.argsort(terms, kind="stable")
        self._terms, self._starts, self._sizes = np.unique(terms[order], return_index=True, return_counts=True)
        self._owners = owners[order]
        self._weights = (np.log1p(self._count / self._sizes) * np.where(self._terms & 1, PAIR_WEIGHT, 1)).astype(
            np.float32
        )
        squares = np.bincount(self._owners, np.repeat(self._weights, self._sizes), self._count)
        self._lengths = np.sqrt(np.maximum(squares, 1e-9)).astype(np.float32)

    def scores(self, asked: Terms) -> Scores:
        scores = np.zeros(self._count, np.float32)
        places = np.searchsorted(self._terms, asked)
        places = places[places < len(self._terms)]
        places = np.unique(places[np.isin(self._terms[places], asked)])
        places = places[np.argsort(self._sizes[places], kind="stable")]
        for place in places[np.cumsum(self._sizes[places]) <= MOST_POSTINGS]:
            start = self._starts[place]
            scores[self._owners[start : start + self._sizes[place]]] += self._weights[place]
        return scores / self._lengths


def unit_vector(values: list[float]) -> Scores:
    vector = np.array(values, np.float32)
    return vector / np.float32(max(float(np.linalg.norm(vector)), 1e-9))
