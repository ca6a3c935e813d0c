"""How a run stands. A poll reads and sends only what has changed since the page's last one."""

import math
import zlib
from collections.abc import Callable
from itertools import chain, repeat
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from lightning_rl.observe import diagnosis, evaluations, explanations
from lightning_rl.observe.dashboard.asking import Query
from lightning_rl.records import Json
from lightning_rl.store import Store, directory, queries
from lightning_rl.store.history import Step
from lightning_rl.store.state import History, RunState
from lightning_rl.versions import intervals

POINTS, STRETCHES, STRETCH = 30, 20, 500
"""The curve of live rewards has so many points, from at most so many stretches of so many episodes."""

_CHARTED = {
    *("step", "reward", "interval", "episodes", "guided", "groups", "groups_with_signal", "entropy", "reply_tokens"),
    *("logprob_gap", "seconds", "learner_seconds", "tokens_packed", "prompt"),
}


def overview(store: Store, query: Query, run_dir: Path) -> Json:
    """`held` is the `cursor` of an earlier reply. Histories then come as `added`, and unchanged parts are left out."""
    state, held = store.state, chain(query.get("held", "").split(","), repeat(""))
    places, added = dict[str, str](), Json()
    histories: dict[str, tuple[History[Any], Callable[[Any], Any]]] = {
        "steps": (state.steps, _charted),
        "evals": (state.evaluations, lambda entry: evaluations.named(store, entry)),
        "other_evals": (state.other_evaluations, lambda entry: evaluations.named(store, entry)),
        "decisions": (state.decisions, lambda entry: entry),
    }
    with store.transaction(writes=False):
        shown = _present(store, run_dir)
        for name, (history, as_shown) in histories.items():
            entries, is_all, places[name] = history.after(next(held))
            (shown if is_all else added)[name] = list(map(as_shown, entries))
        news = [list(places.values()), shown["calls"], queries.latest_news(store), state.dropping]
        parts: dict[str, tuple[Any, Callable[[Store], Any]]] = {  # what each depends on, and how it is made
            "gain": ([places["evals"], places["other_evals"], shown["served_version"]], _gain),
            "findings": (news, diagnosis.diagnose),
            "traffic": (news, _traffic),
            "skips": (None, lambda _: {str(reason): why for reason, (why, _) in explanations.SKIPS.items()}),
        }
        for name, (basis, make) in parts.items():
            places[name] = f"{zlib.crc32(msgspec.json.encode(basis)):x}"
            if next(held) != places[name]:
                shown[name] = make(store)
    return shown | {"added": added, "cursor": ",".join(places.values())}


def _present(store: Store, run_dir: Path) -> Json:
    state, settings = store.state, store.state.settings
    return {
        **store.tallies(),
        "settings": {name: settings.get(name) for name in ("model", "credit", "improve")},
        "planned_steps": settings.get("steps") if state.training and not settings.get("learn") else None,
        "activity": _activity(state, directory.owner(run_dir)),
        "evaluating": state.evaluating,
        "policy_version": state.latest_version,
        "served_version": state.promoted[-1],
        "best": state.best_version,
    }


def _activity(state: RunState, owner: str | None) -> str | None:
    """What the process that has the run directory is doing. None if there is none."""
    if owner is None:
        return None
    if (underway := state.evaluating) and underway.process == owner:
        return "evaluating"
    return "serving" if owner == state.follower else "running"


def _charted(step: Step) -> Json:
    """Groups without signal never reach the learner, so packing saves nothing on them. Older steps lack some keys."""
    reply_tokens = step["tokens_sampled"] / max(step["calls"]["recorded"], 1)
    shown = {"reply_tokens": reply_tokens, "unpacked": step.get("tokens_sent", step["tokens_flat"])}
    return shown | {name: value for name, value in step.items() if name in _CHARTED}


def _gain(store: Store) -> Json:
    evals = evaluations.everything(store)
    after = evaluations.main_result(evals, store.state.promoted[-1])
    return {"before": after and evaluations.baseline(evals, after), "after": after}


def _traffic(store: Store) -> Json:
    """Mean rewards of live episodes by time, each point over equally many."""
    rows, is_sample = queries.live_rewards(store, STRETCHES, STRETCH)
    size = max(math.ceil(len(rows) / POINTS), min(10, len(rows) // 5), 1)
    points, count = [], len(rows) // size
    for some in (rows[len(rows) * part // count : len(rows) * (part + 1) // count] for part in range(count)):
        rewards = [row["reward"] for row in some]
        points.append(
            {
                "time": fmean(row["started"] for row in some),
                "reward": fmean(rewards),
                "interval": intervals.of_mean(rewards),
                "episodes": len(some),
                "before": max(row["seq"] for row in some) + 1,
            }
        )
    return {"points": points, "is_sample": is_sample}
