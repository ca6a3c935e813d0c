"""What the pages show of episodes and prompts: a list, one episode with its thumb, and a version's additions."""

import math
from functools import partial

import msgspec

from lightning_rl.observe import evaluations, prompts
from lightning_rl.observe.dashboard import asking, summaries, tokens
from lightning_rl.observe.dashboard.asking import Missing, Query, known_episode
from lightning_rl.observe.dashboard.transcripts import transcript
from lightning_rl.records import Json, Phase, Status
from lightning_rl.store import Store, search, thumbs

PAGE, CALLS, SPANS = 50, 100, 1000
"""The most that one page shows."""
SEARCH_SECONDS = 0.2
"""A request stops then, and says where the next one goes on."""

_THUMBS = {"up": 1, "down": 0}


def _filters(store: Store, query: Query) -> Json:
    filters: Json = {name: query[name] for name in ("text", "task", "agent", "skipped", "evaluation") if name in query}
    filters |= {name: asking.number(query, name) for name in ("step", "min", "max") if name in query}
    for name, kind in (("status", Status), ("phase", Phase)):
        if chosen := asking.choice(query, name, list(map(str, kind))):
            filters[name] = chosen
    if thumb := asking.choice(query, "thumb", list(_THUMBS)):
        filters["thumb"] = _THUMBS[thumb]
    if "step" in filters:
        filters |= {"evaluated": -1, "after_step": ""}
        for entry in [each for each in store.state.evaluations.read() if each["step"] == filters["step"]][-1:]:
            name = evaluations.named(store, entry).get("name", "")
            filters |= {"evaluated": entry["policy_version"], "after_step": name}
    return filters


def episodes(store: Store, query: Query) -> Json:
    """A page of matches, or as much of it as can be found in time."""
    room = max(PAGE - asking.place(query, "found"), 1)  # earlier requests found the rest of this page
    found = search.search(store, _filters(store, query), asking.number(query, "before", math.inf), room, SEARCH_SECONDS)
    rows = summaries.rows(store, [episode for episode, _ in found.episodes])
    listed = [row | {"hit": hit} for row, (_, hit) in zip(rows, found.episodes, strict=True)]
    return {"episodes": listed, "before": found.before, "searched": found.searched, "page": PAGE}


def episode(store: Store, query: Query) -> Json:
    """The page of its calls that has `call`, or else the first hit of `text`."""
    found, tokenizer = known_episode(store, query.get("id", "")), tokens.tokenizer_of(store)
    needle = search.Needle(query["text"]) if "text" in query else None
    hits, spans = list(needle.hits(store, found)) if needle else [], store.spans(found.trace_id)
    chosen = asking.place(query, "call") if "call" in query else next((hit.call for hit in hits), None)
    first = (chosen or 0) // CALLS * CALLS
    return {
        "episode": transcript(store, found, range(first, first + CALLS), partial(tokens.pieces, tokenizer), needle),
        "thumb_teaches": thumbs.would_teach(store, found),
        "thumb_name_taken": thumbs.is_name_taken(store, found.id),
        "hits": hits,
        "chosen": chosen,
        "first": first,
        "spans": msgspec.to_builtins(spans[:SPANS]),
        "more_spans": len(spans[SPANS:]),
        "has_tokenizer": tokenizer is not None,
        "page": CALLS,
    }


def thumb(store: Store, query: Query) -> Json:
    """Without a `thumb`, the episode's is taken back."""
    value = _THUMBS.get(asking.choice(query, "thumb", list(_THUMBS)) or "")
    thumbs.put(store, known_episode(store, query.get("id", "")).id, value)
    return {"thumb": value}


def prompt(store: Store, query: Query) -> Json:
    """The versions that changed the prompt, and what the chosen one changed: by default the latest."""
    if not (versions := prompts.history(store)):
        return {"versions": []}
    chosen = asking.number(query, "version", versions[-1]["version"])
    if chosen not in (each["version"] for each in versions):
        raise Missing(f"Version {chosen:g} did not change the prompt.")
    alike = evaluations.comparable(evaluations.everything(store))
    held_out = {entry["policy_version"]: entry["reward"] for entry in alike}
    about = {"versions": versions, "chosen": int(chosen), "served": store.state.promoted[-1], "held_out": held_out}
    return about | prompts.change(store, int(chosen))
