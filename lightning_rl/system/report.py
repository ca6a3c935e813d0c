"""What a run tells the person watching it, on stderr."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from lightning_rl.records import Episode, Json
from lightning_rl.text import as_text, message_text, printable


def brief(text: str, width: int = 160) -> str:
    """The text on one line, with its middle left out if it is long."""
    text = re.sub(r"\s+", " ", text).strip()
    return text if len(text) <= width else f"{text[: width // 2]} ... {text[-width // 2 :]}"


def score(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def spread(entry: Json) -> str:
    return " (95% interval {:.3f} to {:.3f})".format(*entry["interval"]) if entry.get("interval") else ""


def duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 90
        else f"{seconds / 60:.0f} min"
        if seconds < 5400
        else f"{seconds / 3600:.1f} h"
    )


def decision(entry: Json) -> str:
    actions = {
        "candidate": "is a candidate",
        "promoted": "is promoted",
        "rejected": "is rejected, and learning goes back to version {served}",
        "undecided": "is not promoted, and learning goes on",
        "rolled_back": "is back in service",
    }
    return f"Version {entry['version']} {actions[entry['action']].format(**entry)}: {entry['reason']}."


def what_happened(episode: Episode) -> str:
    """Why an episode has no ordinary score, with the end of the agent's own error."""
    subject = "the agent " if episode.fault else ""
    ending = "\n".join(f"    {line[:300]}" for line in episode.stderr.strip().splitlines()[-15:])
    told = subject + (episode.error or "the agent exited normally")
    return f"Task {brief(episode.task_id, 60)}, episode {episode.id}: {told}\n{ending}".rstrip()


class Report:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("episodes"),
        )
        self._progress = Progress(
            *columns, console=self._console, transient=True, refresh_per_second=2, redirect_stdout=False
        )
        self._task = self._progress.add_task("")
        self._said: set[str] = set()

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style)

    def warn(self, text: str, once: str | None = None) -> None:
        """Of the warnings that share a name in `once`, only the first is shown."""
        if once not in self._said:
            self.say(text, "yellow")
        if once:
            self._said.add(once)

    @contextmanager
    def bar(self, description: str, episodes: int) -> Iterator[None]:
        self._progress.reset(self._task, description=description, total=episodes)
        if not self._console.is_terminal:
            yield
            return
        with self._progress:
            yield

    def advance(self) -> None:
        self._progress.advance(self._task)

    def episode(self, episode: Episode, title: str = "A first episode", most: int | None = 6) -> None:
        self.say(f"{title}, on task {brief(episode.task_id, 60)}:", "bold")
        for call in episode.calls[:most]:
            reply = call.response or {}
            said = message_text(reply) + "".join(as_text(each["function"]) for each in reply.get("tool_calls", []))
            speaker = f", {call.agent}" if call.agent else ""
            self.say(f"  call {call.index}{speaker}: {brief(message_text(call.messages[-1]))}")
            cost = "replayed" if call.replay_of else f"{call.input_tokens} + {call.output_tokens} tokens"
            self.say(f"    -> {brief(call.error or said)}  ({cost})")
        if most and len(episode.calls) > most:
            self.say(f"  and {len(episode.calls) - most} more calls")
        self.say(f"  answer: {brief(episode.answer or '')}\n  reward: {score(episode.reward)}")
