"""Chooses what a version adds to a call. It runs in each gateway, and holds in memory no text of any example."""

import asyncio
from collections import OrderedDict, defaultdict
from typing import NamedTuple

import numpy as np

from lightning_rl.config import PolicySettings
from lightning_rl.gateway.additions import Embed, Insertion
from lightning_rl.gateway.attribution import agent_in_prompt
from lightning_rl.learning.prompt import nearest
from lightning_rl.learning.prompt.examples import Question, estimated_tokens, question_in, size_of, with_call_ids
from lightning_rl.records import Additions, Call, Episode, Phase, Shown
from lightning_rl.store import Store, examples
from lightning_rl.store.examples import Example

BANKS_KEPT, READ_AT_ONCE, SPARE_EXAMPLES = 4, 500, 8
PREFACE = "(The next {} exchanges are solved examples from other conversations. The present one begins after them.)\n\n"


class _Indexed(NamedTuple):
    """An example, as far as finding it needs."""

    id: int
    version: int
    key: str
    agent: str
    scope: str | None
    task: int  # these two are hashes
    question: int
    features: nearest.Terms | nearest.Scores


class _Bank:
    """One agent's examples in one version."""

    def __init__(self, members: list[_Indexed], is_embedded: bool) -> None:
        self._ids, self._tasks, self._questions = (
            np.array([getattr(each, name) for each in members], np.int64) for name in ("id", "task", "question")
        )
        self._scopes = np.array([hash(each.scope) for each in members], np.int64)
        self._is_deleted = np.zeros(len(members), bool)
        features: list = [each.features for each in members]  # type: ignore[type-arg]
        self._index = np.stack(features) if is_embedded else nearest.WordIndex(features)

    def nearest(
        self, asked: nearest.Terms | nearest.Scores, question: str, episode: Episode, count: int, may_show_live: bool
    ) -> list[int]:
        """Never the task's own. The ids of held-out tasks may be those of others, so there only the question tells."""
        index = self._index
        scores = index.scores(asked.view(np.uint32)) if isinstance(index, nearest.WordIndex) else index @ asked
        is_barred = self._is_deleted | (self._questions == hash(question))
        if episode.phase != Phase.EVAL:
            is_barred |= self._tasks == hash(episode.task_id)
        if not may_show_live:
            is_barred |= self._scopes != hash(None)
        elif episode.phase == Phase.LIVE:
            is_barred |= (self._scopes != hash(None)) & (self._scopes != hash(episode.scope or ""))
        scores[is_barred] = -np.inf
        # Among many equal scores a partition is slow, and which of them it picks is left open.
        least = np.sort(scores)[-min(count, len(scores))]
        better, equal = np.flatnonzero(scores > least), np.flatnonzero((scores == least) & ~is_barred)[::-1][:count]
        return self._ids[[*better[np.argsort(-scores[better], kind="stable")], *equal][:count]].tolist()

    def forget(self, ids: list[int]) -> None:
        self._is_deleted |= np.isin(self._ids, ids)


class Retrieval:
    """A `Retriever`. The text of the examples is read from the store for each call, so a deleted one goes at once."""

    def __init__(self, settings: PolicySettings, store: Store, embed: Embed) -> None:
        self._settings, self._store, self._embed = settings.prompt, store, embed
        self._additions: list[Additions | None] = []  # by version
        self._indexed: list[_Indexed] = []  # of all versions
        self._banks: OrderedDict[int, dict[str, _Bank]] = OrderedDict()  # by version, then by agent
        self._building = asyncio.Lock()

    def _of(self, version: int) -> Additions | None:
        if version >= len(self._additions) and version:
            self._additions = [each.prompt for each in self._store.state.versions.read()]
        return self._additions[version] if version < len(self._additions) else None

    def adds_anything(self, version: int) -> bool:
        return self._of(version) is not None

    async def prepare(self, version: int) -> None:
        if additions := self._of(version):
            await self._banks_of(version, additions)

    async def choose(self, version: int, episode: Episode, call: Call) -> Shown:
        additions = self._of(version) or Additions()
        banks = await self._banks_of(version, additions)
        known = {*banks, *additions.instructed_agents}
        # An adapter may name an agent that was known only by its prompt when its episodes were served or logged.
        names = (call.agent or "", agent_in_prompt(call.messages) or "")
        instructions = additions.instructions_for(agent := next((name for name in names if name in known), names[0]))
        shown = Shown(version=version, agent=agent, has_instructions=bool(instructions), examples=[], turn=0)
        if (bank := banks.get(agent)) and (question := question_in(call.messages)):
            room = self._settings.max_tokens - estimated_tokens(instructions + PREFACE)
            chosen = _within(room, self._settings.examples, await self._candidates(bank, additions, question, episode))
            shown["examples"] = [each.id for each in reversed(chosen)]
            # Turns that every example had too are the agent's own fixed opening. Others are this user's history.
            shown["turn"] = question.turn if all(each.opening == question.opening for each in chosen) else 0
        return shown

    async def _candidates(
        self, bank: _Bank, additions: Additions, question: Question, episode: Episode
    ) -> list[Example]:
        asked: nearest.Terms | nearest.Scores
        if additions.embedding:
            asked = nearest.unit_vector((await self._embed(additions.embedding, [question.text or "?"]))[0])
        else:
            asked = nearest.terms_of(question.text)
        while True:
            ids = bank.nearest(
                asked, question.text, episode, self._settings.examples + SPARE_EXAMPLES, self._settings.live_examples
            )
            found = examples.by_id(self._store, ids)
            if len(found) == len(ids):
                return [found[id] for id in ids]
            bank.forget([id for id in ids if id not in found])

    def insertion(self, shown: Shown) -> Insertion:
        found, additions = examples.by_id(self._store, shown["examples"]), self._of(shown["version"]) or Additions()
        turns = with_call_ids([turn for id in shown["examples"] if id in found for turn in found[id].turns])
        if turns:
            turns[0] = turns[0] | {"content": PREFACE.format(len(found)) + turns[0]["content"]}
        is_users = any(each.is_users for each in found.values())
        return Insertion(additions.instructions_for(shown["agent"]), turns, shown["turn"], is_users)

    async def _banks_of(self, version: int, additions: Additions) -> dict[str, _Bank]:
        if version not in self._banks:
            async with self._building:
                if version not in self._banks:
                    await self._read_new_examples()
                    versions = examples.lineage(self._store, version)
                    self._banks[version] = await asyncio.to_thread(self._build, versions, bool(additions.embedding))
                    if len(self._banks) > BANKS_KEPT:
                        self._banks.popitem(last=False)
        self._banks.move_to_end(version)
        return self._banks[version]

    async def _read_new_examples(self) -> None:
        """A few at a time, so that other calls go on."""
        while entries := examples.entries_after(
            self._store, self._indexed[-1].id if self._indexed else 0, READ_AT_ONCE
        ):
            for id, version, key, task_id, agent, scope, question, vector in entries:
                features = np.frombuffer(vector, np.float32) if vector else nearest.terms_of(question)
                self._indexed.append(_Indexed(id, version, key, agent, scope, hash(task_id), hash(question), features))
            await asyncio.sleep(0)

    def _build(self, versions: set[int], is_embedded: bool) -> dict[str, _Bank]:
        by_agent: dict[str, dict[str, _Indexed]] = defaultdict(dict)
        for each in self._indexed:
            if each.version in versions:
                by_agent[each.agent][each.key] = each
        return {agent: _Bank(list(members.values()), is_embedded) for agent, members in by_agent.items()}


def _within(room: int, count: int, candidates: list[Example]) -> list[Example]:
    """The nearest that fit. One that is too long gives way to the next."""
    chosen: list[Example] = []
    for example in candidates:
        if len(chosen) < count and (size := size_of(example.turns)) <= room:
            chosen.append(example)
            room -= size
    return chosen
