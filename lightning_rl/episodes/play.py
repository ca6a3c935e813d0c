"""One run of the agent against a gateway, and whose doing its end was. The trainer and its workers both use it."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lightning_rl.config import AgentSettings
from lightning_rl.episodes.agent import Agent
from lightning_rl.episodes.answer_key import Watch
from lightning_rl.episodes.execution import Outcome
from lightning_rl.episodes.reward_worker import Unscorable
from lightning_rl.episodes.sandboxes.room import Room, SandboxFailed
from lightning_rl.episodes.task_commands import TaskCommands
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
    """Runs the agent between its task's own commands, and decides: a result, the policy's failure or an outage."""

    settings: AgentSettings
    agent: Agent
    task_commands: TaskCommands
    watch: Watch
    scores_crashes: bool

    def close(self) -> None:
        self.agent.close()
        self.task_commands.close()

    @asynccontextmanager
    async def play(self, task: Task, episode: Episode, key: str, link: Link) -> AsyncIterator[Played]:
        """The episode's folder lasts as long as the block."""
        async with AsyncExitStack() as stack:
            room: Room | None = None
            try:
                room = await stack.enter_async_context(self.agent.room(task, link.url))
                outcome = await self._run(task, episode, key, link, room)
            except SandboxFailed as error:
                outcome = Outcome(None, fault=Fault.NO_START, error=f"could not be run: {error}")
            recorded, outage = await link.close(episode)
            result = self._result(task, recorded, outcome, outage)
            if self.settings.answer == "last-reply":
                own = [call for call in recorded.calls if call.response is not None and not call.is_aside]
                outcome.answer = message_text(own[-1].response or {}) if own else ""
            result.exit_code, result.answer = outcome.exit_code, outcome.answer.replace(key, "[key]")
            result.stderr = without_keys(outcome.stderr.replace(key, "[key]"))
            if room and task.environment and task.has_verifier and result.status == Status.COMPLETED:
                try:
                    result.verified = await self.task_commands.verify(room, task.environment)
                except Unscorable as error:
                    result.error, result.fault = str(error), error.fault
            yield Played(recorded, result, room.folders.workspace if room else None)

    async def _run(self, task: Task, episode: Episode, key: str, link: Link, room: Room) -> Outcome:
        if not room.limits:
            self.watch.check(task)
        if task.environment:
            await self.task_commands.set_up(room, task.environment)
        outcome = await self.agent.run(task, episode, link.url, key, room, lambda: link.waited(episode.id))
        if not room.limits:
            self.watch.check(task)
        return outcome

    def _result(self, task: Task, episode: Episode, outcome: Outcome, gateway_outage: str | None) -> Result:
        engine_errors = _unrecovered_engine_errors(episode)
        if engine_errors or gateway_outage or outcome.outage:
            error = engine_errors[0] if engine_errors else gateway_outage or outcome.outage
            return Result(status=Status.OUTAGE, error=error)

        was_answered = any(call.response is not None for call in episode.calls)
        refusal = next((call.error for call in episode.calls if call.skipped == Skip.REFUSED), None)
        fault, error = outcome.fault, outcome.error
        if episode.fault == Fault.TOO_MANY_CALLS:
            if not episode.call_limit or fault:  # one that a schedule cuts off is scored as it stands
                fault, error = episode.fault, f"tried to make more than {self.settings.max_calls} calls"
        elif outcome.exit_code and not fault:
            if episode.calls and episode.calls[-1].skipped == Skip.CONTEXT_OVERFLOW:  # it did not get past the refusal
                fault, error = Fault.CONTEXT_OVERFLOW, f"outgrew the model's context: {episode.calls[-1].error}"
            elif not self.scores_crashes:
                fault = Fault.CRASH if was_answered else Fault.NO_START
                error = f"{error}, after the engine refused a call: {refusal}" if refusal else error
        can_be_verified = was_answered and task.has_verifier
        stated = self.settings.score_unfinished
        scores_unfinished = task.has_verifier if stated is None else stated
        if fault in (Fault.TOO_MANY_CALLS, Fault.TIMEOUT):
            error = f"{error}. To score such episodes as they stand: --set score_unfinished=true"
            fault = None if scores_unfinished else fault
        elif fault in (Fault.CRASH, Fault.CONTEXT_OVERFLOW) and can_be_verified and scores_unfinished:
            fault = None  # coding agents exit with an error when a reply is cut off, whatever they have done by then
        status = Status.TIMED_OUT if fault == Fault.TIMEOUT else Status.FAILED if fault else Status.COMPLETED
        return Result(status=status, fault=fault, error=error if fault else None)


def _unrecovered_engine_errors(episode: Episode) -> list[str | None]:
    """An error that the client's own retry got past did no harm."""
    answered = [call for call in episode.calls if call.response is not None]
    return [
        call.error
        for call in episode.calls
        if call.skipped == Skip.ENGINE_ERROR
        and not any(later.index > call.index and later.messages == call.messages for later in answered)
    ]
