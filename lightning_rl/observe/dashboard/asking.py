"""What the views share in reading a page's question."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning_rl.errors import InputError, suggest
from lightning_rl.records import Episode
from lightning_rl.store import Store

Query = Mapping[str, str]
"""An address's parameters, without the empty ones."""


class Missing(InputError):
    """What was asked for is not in the run."""


def number(query: Query, name: str, default: float = 0) -> Any:
    if name not in query:
        return default
    with suppress(ValueError):
        if math.isfinite(value := float(query[name])):
            return value
    raise InputError(f"The filter {name!r} must be a number, not {query[name]!r}.")


def place(query: Query, name: str, most: int = 2**30) -> int:
    """A number that counts from 0."""
    return int(min(max(number(query, name), 0), most))


def choice(query: Query, name: str, choices: list[str]) -> str | None:
    if name in query and query[name] not in choices:
        raise InputError(f"There is no {name} {query[name]!r}. {suggest(query[name], choices)}")
    return query.get(name)


def known_episode(store: Store, episode_id: str) -> Episode:
    if (found := store.episode(episode_id)) is None:
        raise Missing(f"This run has no episode with the id {episode_id!r}.")
    return found
