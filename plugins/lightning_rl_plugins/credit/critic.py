"""A learned value per call, with GAE: PPO at the level of turns, after ArCHer.

The value is linear in hashed words of the prompt, so it costs no second model and sees only what words show. Each half
of a batch is judged by a critic that has been fitted to earlier steps and to the other half, never to itself.
"""

import re
import zlib
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic import Field

from lightning_rl import Advantages, Batch, Call, Episode, hookimpl
from lightning_rl.config import Section
from lightning_rl.text import message_text
from lightning_rl_plugins.credit import observation, step_rewards, to_go

USES_CALL_REWARDS = NEEDS_NO_GROUPS = True
AVERAGE = "token"
FEATURES, SWEEPS = 1024, 4


class Settings(Section):
    """How far ahead the critic looks, and how fast it learns."""

    discount: float = Field(0.95, ge=0, le=1, description="per call")
    trace: float = Field(0.95, ge=0, le=1, description="GAE's lambda: 0 trusts the critic, and 1 the rewards")
    inertia: float = Field(0.2, gt=0, description="how firmly the critic keeps what earlier steps taught it")


def estimates(rewards: list[float], values: list[float], settings: Settings) -> list[float]:
    """Generalised advantage estimation. The value after the last call is 0."""
    steps = zip(rewards, values, [*values[1:], 0.0], strict=False)
    return to_go([r + settings.discount * after - now for r, now, after in steps], settings.discount * settings.trace)


def features(call: Call) -> np.ndarray:
    row = np.zeros(FEATURES)
    task = next((message_text(message) for message in call.messages if message["role"] == "user"), "")
    for part, text in (("seen", observation(call)), ("task", task)):
        words = re.findall(r"\w+", text[-4000:].casefold())
        terms = {*words, *map(" ".join, pairwise(words))}
        for term in sorted(terms):
            row[zlib.crc32(f"{part} {term}".encode()) % FEATURES] += len(terms) ** -0.5
    for term in ("always", f"turn {call.index}", f"agent {call.agent}"):
        row[zlib.crc32(term.encode()) % FEATURES] += 1
    return row


def fitted(weights: np.ndarray, data: list[tuple[Episode, np.ndarray]], settings: Settings) -> np.ndarray:
    """Ridge regression towards `weights`, on targets A + V that are renewed at each sweep."""
    if not data:
        return weights
    rows, start = np.concatenate([own for _, own in data]), weights
    used = rows.any(0)
    solver = np.linalg.solve(rows[:, used].T @ rows[:, used] + settings.inertia * np.eye(used.sum()), rows[:, used].T)
    for sweep in range(SWEEPS):
        aim = settings if sweep else settings.model_copy(update={"trace": 1.0})  # so that rewards reach early calls
        targets = np.concatenate([own @ weights + _judged(episode, own @ weights, aim) for episode, own in data])
        weights = start.copy()
        weights[used] += solver @ (targets - rows @ start)
    return weights


def _judged(episode: Episode, values: np.ndarray, settings: Settings) -> list[float]:
    return estimates(step_rewards(episode, episode.calls), values.tolist(), settings)


@hookimpl(specname="credit")
def critic(batch: Batch, settings: Settings, state: dict[str, Any]) -> Advantages:
    weights = np.array(state.get("weights", np.zeros(FEATURES)))
    data = [(episode, np.stack(list(map(features, episode.calls)))) for episode in batch.episodes if episode.calls]
    advantages: Advantages = {}
    for half, other in ((data[::2], data[1::2]), (data[1::2], data[::2])):
        judge = fitted(weights, other, settings)
        for episode, rows in half:
            advantages.update(
                zip((call.id for call in episode.calls), _judged(episode, rows @ judge, settings), strict=True)
            )
    state["weights"] = fitted(weights, data, settings).tolist()
    return advantages
