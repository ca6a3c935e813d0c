"""One run of the agent against a gateway, and whose doing its end was. The trainer and its workers both use it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lightning_rl.config import AgentSettings
from lightning_rl.episodes.agent import Agent, Outcome
from lightning_rl.records import Episode, Fault, Result, Skip, Status, Task
from lightning_rl.text import message_text, without_keys


class Link(Protocol):
    """The gateway that an episode's agent calls."""

    url: str

    async def waited(self, episode_id: str) -> float:
        """Seconds that the episode has spent waiting for the model."""

    async def close(self, episode: Episode) -> tuple[Episode, str | None]:
        """Ends its calls. Gives the episode with them, and the outage that it met here, if any."""


@dataclass
class Played:
    """An episode whose agent has ended, and which is yet to be scored."""

    episode: Episode  # with its calls
    result: Result
    workdir: Path | None = None

    def __post_init__(self) -> None:
        for name in ("status", "fault", "error", "answer", "exit_code", "stderr"):
            setattr(self.episode, name, getattr(self.result, name))


@dataclass
class Player:
    """Runs the agent, and decides whether its end was a result, the policy's failure or an outage."""

    settings: AgentSettings
    agent: Agent
    scores_crashes: bool

    @asynccontextmanager
    async def play(self, task: Task, episode: Episode, key: str, link: Link) -> AsyncIterator[Played]:
        """The episode's folder lasts as long as the block."""
        async with self.agent.workspace() as folders:
            outcome = await self.agent.run(task, episode, link.url, key, folders, lambda: link.waited(episode.id))
            recorded, outage = await link.close(episode)
            result = self._judge(recorded, outcome, outage)
            if self.settings.answer == "last-reply":
                replies = [call.response for call in recorded.calls if call.response is not None]
                outcome.answer = message_text(replies[-1]) if replies else ""
            result.exit_code, result.answer = outcome.exit_code, outcome.answer.replace(key, "[key]")
            result.stderr = without_keys(outcome.stderr.replace(key, "[key]"))
            yield Played(recorded, result, folders[1])

    def _judge(self, episode: Episode, outcome: Outcome, outage: str | None) -> Result:
        answered = [call for call in episode.calls if call.response is not None]
        # An error that the client's own retry got past did no harm.
        unmet = [
            call.error
            for call in episode.calls
            if call.skipped == Skip.ENGINE_ERROR
            and not any(later.index > call.index and later.messages == call.messages for later in answered)
        ]
        if unmet or outage or outcome.outage:
            return Result(status=Status.OUTAGE, error=unmet[0] if unmet else outage or outcome.outage)

        refusal = next((call.error for call in episode.calls if call.skipped == Skip.REFUSED), None)
        fault, error = outcome.fault, outcome.error
        if episode.fault == Fault.TOO_MANY_CALLS:
            if not episode.call_limit or fault:  # one that a schedule cuts off is scored as it stands
                fault, error = episode.fault, f"tried to make more than {self.settings.max_calls} calls"
        elif outcome.exit_code and not fault:
            if episode.calls and episode.calls[-1].skipped == Skip.CONTEXT_OVERFLOW:  # it did not get past the refusal
                fault, error = Fault.CONTEXT_OVERFLOW, f"outgrew the model's context: {episode.calls[-1].error}"
            elif not self.scores_crashes:
                fault = Fault.CRASH if answered else Fault.NO_START
                error = f"{error}, after the engine refused a call: {refusal}" if refusal else error
        if fault in (Fault.TOO_MANY_CALLS, Fault.TIMEOUT):
            error = f"{error}. To score such episodes as they stand: --set score_unfinished=true"
            fault = None if self.settings.score_unfinished else fault
        status = Status.TIMED_OUT if fault == Fault.TIMEOUT else Status.FAILED if fault else Status.COMPLETED
        return Result(status=status, fault=fault, error=error if fault else None)
