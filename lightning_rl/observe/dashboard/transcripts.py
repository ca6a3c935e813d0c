"""Episodes as a person reads them: alone, with their group, and before and after training."""

from array import array
from collections.abc import Mapping
from typing import Any

import msgspec
import orjson

from lightning_rl.observe.dashboard import search, tokens
from lightning_rl.records import Episode, Json
from lightning_rl.store import Store
from lightning_rl.text import as_text, message_text

CALLS, COMPARED_CALLS, COMPARED_EPISODES, SPANS, TASKS = 100, 12, 64, 1000, 1000
"""The most that one page shows."""

_FACTS = [name for name in Episode.__struct_fields__ if name not in ("key_hash", "calls", "seed")]
_DETAILS = ("agent", "model", "choice", "finish_reason", "error", "span_id", "started", "ended")


def _message(message: Json) -> Json:
    """Any shape is taken, since a call that the engine refused is recorded too."""
    asked = message["tool_calls"] if isinstance(message.get("tool_calls"), list) else []
    functions = [
        each["function"] for each in asked if isinstance(each, dict) and isinstance(each.get("function"), dict)
    ]
    parts = message["content"] if isinstance(message.get("content"), list) else []
    return {
        "role": as_text(message.get("role")),
        "text": message_text(message),
        "reasoning": as_text(message.get("reasoning") or message.get("reasoning_content") or ""),
        "tool_calls": [(as_text(each.get("name")), as_text(each.get("arguments") or "")) for each in functions],
        "attachments": [as_text(part.get("type")) for part in parts if isinstance(part, dict) and "text" not in part],
    }


def _gist(message: Json) -> tuple[str, ...]:
    """What a reply keeps when an agent sends it back, with its reasoning dropped and its JSON spaced anew."""
    said = [message["role"], message["text"], *(part for call in message["tool_calls"] for part in call)]
    return tuple("".join(part.split()) for part in said)


def _transcript(store: Store, episode: Episode, first: int, limit: int, tokenizer: Any = False) -> Json:
    """Each call comes with just the messages that no earlier one showed, so the work is linear in the conversation."""
    weights = search.weights(store)
    episode.rewards = store.rewards(episode.id)
    episode.reward = episode.score(weights)
    depths: dict[int | None, int] = {None: 0}  # of the messages that have been shown
    replies, calls = set(), []
    rows = "SELECT * FROM calls WHERE episode_id = ? AND place >= ? ORDER BY place LIMIT ?"
    for row in store.query(rows, episode.id, first, limit):
        node, new, detail = row["messages"], {}, orjson.loads(row["detail"])
        while node not in depths and (stored := store.query("SELECT parent, data FROM nodes WHERE id = ?", node)):
            new[node] = _message(orjson.loads(stored[0]["data"]))
            node = stored[0]["parent"]
        depths |= {each: depth for depth, each in enumerate(reversed(new), depths.get(node, 0) + 1)}
        messages = list(new.values())[::-1]
        if node and messages and _gist(messages[0]) in replies:
            del messages[0]
        call = {
            **{name: row[name] for name in ("place", "skipped", "advantage", "input_tokens", "output_tokens")},
            **{name: detail.get(name) for name in _DETAILS},
            "response_id": row["response_id"],
            "reward": episode.total(weights, detail.get("agent"), row["response_id"]),
            "earlier": depths.get(row["messages"], 0) - len(messages),
            "messages": messages,
            "reply": detail.get("response") and _message(detail["response"]),
        }
        if call["reply"]:
            replies.add(_gist(call["reply"]))
        if tokenizer is not False:
            ids, logprobs = array("i", row["response_ids"]).tolist(), array("d", row["logprobs"]).tolist()
            call["tokens"] = tokens.pieces(tokenizer, ids, logprobs)
        calls.append(call)
    ((recorded,),) = store.query("SELECT count(*) FROM calls WHERE episode_id = ?", episode.id)
    return {name: getattr(episode, name) for name in _FACTS} | {"calls": calls, "recorded": recorded}


def _known(store: Store, episode_id: str) -> Episode:
    if (found := store.episode(episode_id)) is None:
        raise search.Missing(f"This run has no episode with the id {episode_id!r}.")
    return found


def episode(store: Store, query: Mapping[str, str]) -> Json:
    found, tokenizer = _known(store, query.get("id", "")), tokens.tokenizer_of(store)
    spans = store.spans(found.trace_id)
    return {
        "episode": _transcript(store, found, search.number(query, "first", 0), CALLS, tokenizer),
        "spans": msgspec.to_builtins(spans[:SPANS]),
        "more_spans": len(spans[SPANS:]),
        "has_tokenizer": tokenizer is not None,
        "page": CALLS,
    }


def compare(store: Store, query: Mapping[str, str]) -> Json:
    """An episode's group, or a task's episodes under its first and its latest version, or else the held-out tasks."""
    if "episode" in query:
        chosen = _known(store, query["episode"])
        nearest = """SELECT id, seq FROM episodes WHERE group_id = ?
            ORDER BY abs(seq - (SELECT seq FROM episodes WHERE id = ?)) LIMIT ?"""
        rows = sorted(store.query(nearest, chosen.group_id, chosen.id, COMPARED_EPISODES), key=lambda row: row["seq"])
    elif "task" in query:
        # A held-out task may have the id of a training task, so the phase is part of its name.
        own = "FROM episodes WHERE task_id = ? AND +phase = ? AND status != 'running'"
        task = query["task"], query.get("phase", "eval")
        ((first, last),) = store.query(f"SELECT min(policy_version), max(policy_version) {own}", *task)
        if first is None:
            raise search.Missing(f"This run has no finished {task[1]} episode of the task {task[0]!r}.")
        latest = f"SELECT id {own} AND +policy_version = ? AND parent_id IS NULL ORDER BY seq DESC LIMIT 8"
        rows = [row for version in sorted({first, last}) for row in store.query(latest, *task, version)]
    else:
        return _held_out(store)
    members = filter(None, (store.episode(row["id"]) for row in rows))
    advantages = f"SELECT advantage FROM calls WHERE episode_id = ? ORDER BY place LIMIT {CALLS}"
    return {
        "episodes": [
            _transcript(store, each, 0, (each.branch_point or 0) + COMPARED_CALLS)
            | {"advantages": [value for (value,) in store.query(advantages, each.id)]}
            for each in members
        ]
    }


def _held_out(store: Store) -> Json:
    """Each held-out task's reward in the latest evaluation, and in the first that can be compared with it."""
    evals = store.state.evaluations.read()
    evals = [each for each in evals if each.get("conditions") == evals[-1].get("conditions")]
    if len(evals) < 2:
        return {"tasks": []}
    reward = search.REWARD.replace("agent = ''", "agent = '' AND name != 'thumbs'")  # they are no part of a score
    rewards = f"""SELECT * FROM (SELECT task_id, min(id) AS id,
            avg(reward) FILTER (WHERE policy_version = :first) AS before,
            avg(reward) FILTER (WHERE policy_version = :last) AS after
        FROM (SELECT id, task_id, policy_version, {reward} AS reward FROM episodes
            WHERE phase = 'eval' AND policy_version IN (:first, :last) AND group_id LIKE :conditions) AS scored
        GROUP BY task_id) AS tasks
        ORDER BY after - before = 0 NULLS FIRST, after - before, after, task_id LIMIT {TASKS}"""
    first, last = evals[0], evals[-1]
    versions = {"first": first["policy_version"], "last": last["policy_version"]}
    tasks = search.select(store, rewards, conditions=f"%{last.get('conditions', '')}%", **versions)
    return {"tasks": [task | {"prompt": search.prompt(store, task["id"])} for task in tasks], "evals": [first, last]}
