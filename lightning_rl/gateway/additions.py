"""Where a version's instructions and examples go in a call, and the gateway's memory of what each episode got.

Providers cache a prompt's beginning. So the agent's own fixed opening stays first, the instructions, which every call
shares, end its system prompt, and the examples come just before the task, the same ones in each call of an episode.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile
from typing import NamedTuple, Protocol

from lightning_rl.records import Call, Episode, Json, Serving, Shown
from lightning_rl.store import Store
from lightning_rl.system.wire import INSTRUCTING_ROLES

REMEMBERED_CHOICES = 20_000

Embed = Callable[[str, list[str]], Awaitable[list[list[float]]]]
"""Gives a model's vectors for some texts."""


class Insertion(NamedTuple):
    """The text that is added to one call."""

    instructions: str = ""
    turns: Sequence[Json] = ()  # in chat form
    before_turn: int = 0  # of the user's, counted from 0
    has_users_words: bool = False  # from live traffic or from logs

    def into(self, items: list[Json], is_users: Callable[[Json], bool], turns: Sequence[Json]) -> list[Json]:
        """A conversation in any protocol's form, with the `turns` that are given in that form."""
        starts = turn_starts([is_users(item) for item in items])
        place = starts[min(self.before_turn, len(starts) - 1)] if starts else None
        return items if place is None else [*items[:place], *turns, *items[place:]]

    def into_chat(self, messages: list[Json]) -> list[Json]:
        messages = self.into(messages, lambda message: message["role"] == "user", self.turns)
        if not self.instructions:
            return messages
        if not (count := len(list(takewhile(lambda message: message["role"] in INSTRUCTING_ROLES, messages)))):
            return [{"role": "system", "content": self.instructions}, *messages]
        last = messages[count - 1]
        return [*messages[: count - 1], last | {"content": self.after(last.get("content"))}, *messages[count:]]

    def after(self, system: str | list[Json] | None) -> str | list[Json]:
        """A system prompt with the instructions. Its parts stay as they are, since they may mark a cache's end."""
        if isinstance(system, list):
            return [*system, {"type": "text", "text": self.instructions}]
        return f"{system}\n\n{self.instructions}" if system else self.instructions


def turn_starts(is_users: list[bool]) -> list[int]:
    """The places at which a row of the user's messages begins."""
    return [place for place, flag in enumerate(is_users) if flag and not (place and is_users[place - 1])]


class Retriever(Protocol):
    """Knows what each version adds. A command hands it down, as it is built from `(settings, store, embed)`."""

    def adds_anything(self, version: int) -> bool: ...

    async def prepare(self, version: int) -> None:
        """Makes ready, so that this version's first call need not wait."""

    async def choose(self, version: int, episode: Episode, call: Call) -> Shown:
        """For an agent's first call in the episode."""

    def insertion(self, shown: Shown) -> Insertion:
        """Without the examples that have been deleted since."""


class EpisodeAdditions:
    """Gives all of an agent's calls in one episode the same additions, also across gateways and restarts."""

    def __init__(self, retriever: Retriever, store: Store) -> None:
        self.retriever, self._store = retriever, store
        self._chosen: OrderedDict[tuple[str, float, str | None, int], asyncio.Task[Shown]] = OrderedDict()

    async def add_to(self, call: Call, episode: Episode, serving: Serving) -> Insertion:
        """Notes the choice on the call. An episode whose version was withdrawn goes on with the served one."""
        is_in_service = episode.policy_version in serving.adapters or not serving.adapters  # full weights list none
        version, insertion = episode.policy_version if is_in_service else serving.version, Insertion()
        if self.retriever.adds_anything(version):
            call.shown = await self._choice(version, episode, call)
            insertion = self.retriever.insertion(call.shown)
        if episode.guidance and episode.guidance.instructions is not None:
            return insertion._replace(instructions=episode.guidance.instructions.get(call.agent or "", ""))
        return insertion

    async def _choice(self, version: int, episode: Episode, call: Call) -> Shown:
        """Calls that come together wait for the same one."""

        async def choose() -> Shown:
            try:
                earlier = self._store.shown_earlier(episode.id, call.agent) if episode.turns else None
                is_current = earlier and earlier["version"] == version
                return earlier if earlier and is_current else await self.retriever.choose(version, episode, call)
            except BaseException:
                self._chosen.pop(key, None)
                raise

        if (key := (episode.id, episode.started, call.agent, version)) not in self._chosen:
            self._chosen[key] = asyncio.create_task(choose())
            if len(self._chosen) > REMEMBERED_CHOICES:
                self._chosen.popitem(last=False)
        return await asyncio.shield(self._chosen[key])
