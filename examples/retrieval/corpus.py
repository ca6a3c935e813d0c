"""A generated corpus about people who do not exist, and BM25 search over it."""

import math
import random
import re
from collections import Counter

FIRST = ["Ada", "Ben", "Carla", "Dev", "Elena", "Frank", "Grace", "Hugo", "Iris", "Jon", "Kira", "Liam"]
LAST = ["Stone", "Rivers", "Hale", "Marsh", "Frost", "Wood", "Lane", "Cole", "Reed", "Shaw"]
VALUES = {
    "birthplace": ["Paris", "Lagos", "Tokyo", "Lima", "Oslo", "Cairo", "Delhi", "Rome", "Boston", "Sydney"],
    "home": ["Madrid", "Berlin", "Dublin", "Vienna", "Lisbon", "Seoul", "Denver", "Nairobi"],
    "job": ["baker", "pilot", "nurse", "teacher", "farmer", "lawyer", "painter", "dentist"],
    "employer": ["Acme", "Globex", "Nova", "Orbit", "Summit", "Harbor"],
    "instrument": ["piano", "violin", "guitar", "flute", "drums", "cello"],
    "sport": ["tennis", "golf", "rugby", "hockey", "cricket", "soccer"],
}
PASSAGES = [
    "{name} was born in {birthplace} and now lives in {home}.",
    "{name} works as a {job} at the company {employer}.",
    "{name} plays the {instrument} and watches {sport}.",
]

_rng = random.Random(0)
PEOPLE = [
    {"name": f"{first} {last}", **{field: _rng.choice(values) for field, values in VALUES.items()}}
    for first in FIRST
    for last in LAST
]
CORPUS = [passage.format(**person) for person in PEOPLE for passage in PASSAGES]


def words(text):
    return re.findall(r"\w+", text.lower())


def search(query, k1=1.5, b=0.75):
    """The passage with the highest BM25 score."""
    documents = [Counter(words(passage)) for passage in CORPUS]
    typical = sum(document.total() for document in documents) / len(documents)
    holders = {term: sum(term in document for document in documents) for term in words(query)}

    def score(document):
        norm = k1 * (1 - b + b * document.total() / typical)
        return sum(
            math.log(1 + (len(documents) - n + 0.5) / (n + 0.5)) * document[term] * (k1 + 1) / (document[term] + norm)
            for term, n in holders.items()
        )

    return max(zip(CORPUS, documents, strict=True), key=lambda pair: score(pair[1]))[0]
