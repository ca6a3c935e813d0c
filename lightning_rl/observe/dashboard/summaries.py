"""An episode in brief, as every page has it: its facts, its reward with the parts, and what it was asked and said."""

from collections import defaultdict

import msgspec

from lightning_rl.observe.failures import cause_of
from lightning_rl.records import Episode, Json, Phase
from lightning_rl.store import Store, images, queries
from lightning_rl.text import as_text, message_text

LINE = 200
"""Characters of a text in a list."""
SHARED = 40
"""Prompts that begin with so many equal characters cannot be told apart in a list."""
OPENING, THUMBNAILS = 4, 3
"""A list looks for a task's images in so many of the first call's messages, and shows so many."""

_FACTS = ("id", "task_id", "phase", "status", "fault", "trained_step", "policy_version", "parent_id", "guide")


def facts(store: Store, episode: Episode) -> Json:
    """It also fills in the episode's rewards."""
    notes = queries.notes(store, episode.id) or queries.Notes(0, None, None, {})  # it may just have been deleted
    episode.rewards = store.rewards(episode.id)
    episode.reward = episode.score(notes.weights, with_calls=episode.phase in queries.RAN_ELSEWHERE)
    if notes.expected and _is_gate_evaluating(store):
        notes.expected = None
    shown = {name: getattr(episode, name) for name in (*_FACTS, "started", "ended", "reward")}
    shown |= {"evaluation": queries.evaluation_of(episode), "cause": cause_of(episode)}
    return shown | msgspec.structs.asdict(notes)


def _is_gate_evaluating(store: Store) -> bool:
    """Its agents can reach a `serve` that has no key, and must not find the answers there."""
    underway = store.state.evaluating
    return bool(underway and underway.process == store.state.follower and store.running(Phase.EVAL))


def rows(store: Store, episodes: list[Episode]) -> list[Json]:
    """For a list."""
    openings = [queries.opening(store, episode.id, OPENING) for episode in episodes]
    prompts = _told_apart([next(filter(None, map(message_text, opening)), "") for opening in openings])
    return [
        _row(store, episode) | {"prompt": prompt, "images": _latest_images(opening)}
        for episode, opening, prompt in zip(episodes, openings, prompts, strict=True)
    ]


def _latest_images(opening: list[Json]) -> list[images.Reference]:
    """Those of earlier messages are more often a worked example's than the task's."""
    return next(filter(None, map(images.references_in, opening)), [])[-THUMBNAILS:]


def _row(store: Store, episode: Episode) -> Json:
    row, last = facts(store, episode), queries.last_call(store, episode.id)
    reply = (last and last.response) or {}
    said = message_text(reply) or " ".join(as_text(each.get("function")) for each in reply.get("tool_calls") or [])
    return row | {
        "answer": (said if episode.answer is None else episode.answer)[:LINE],
        "expected": row["expected"] and row["expected"][:LINE],
        "agent": last and last.agent,
        "rewards": [{name: getattr(each, name) for name in ("name", "agent", "value")} for each in episode.rewards[:8]],
    }


def _told_apart(prompts: list[str]) -> list[str]:
    """Those that share a long beginning, such as a template's, are shown from where they differ."""
    alike = defaultdict(set)
    for prompt in prompts:
        alike[prompt[:SHARED]].add(prompt)
    cuts = {start: _first_difference(min(some), max(some)) if len(some) > 1 else 0 for start, some in alike.items()}
    return ["…" * bool(cut := cuts[prompt[:SHARED]]) + prompt[cut : cut + LINE] for prompt in prompts]


def _first_difference(one: str, other: str) -> int:
    """The start of its line, if that is near, and else of a word shortly before it."""
    at = next((place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))
    near = at - SHARED // 2
    return one.rfind("\n", near, at) + 1 or one.find(" ", near, at) + 1 or near
