"""A process that calls the user's reward function, one episode at a time and on its main thread.

So the function may change directory, set alarms or keep a connection, and one that hangs can be killed. Its stdin is a
socket that carries a line of JSON each way per episode.
"""

import asyncio
import contextlib
import inspect
import math
import os
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from lightning_rl.episodes.fields import Fields
from lightning_rl.episodes.inside.invoke import class_refusal
from lightning_rl.errors import InputError, suggest
from lightning_rl.hooks import import_function
from lightning_rl.ids import shared_prompt
from lightning_rl.records import MAX_REWARD, Episode, Fault, Feedback, Reward
from lightning_rl.system.compact import CompactEpisode
from lightning_rl.system.wire import given_reply, is_message
from lightning_rl.text import as_text, well_formed

MOST_LISTED_IDS = 100_000
RAISED = "the reward function raised"
_OFFERED: dict[str, Callable[[Any], Any]] = {
    "task": Fields,
    "answer": str,
    "episode": lambda value: _with_lists_if_short(msgspec.convert(value, CompactEpisode).episode()),
    "workdir": Path,
}


def _with_lists_if_short(episode: Episode) -> Episode:
    """So that a function can serialise it. A long one's prompts stay shared, and are listed only as they are read."""
    if sum(len(shared_prompt(call)) for call in episode.calls) <= MOST_LISTED_IDS:
        for call in episode.calls:
            call.prompt_ids = list(call.prompt_ids)
    return episode


class Unscorable(Exception):
    """The reward could not be had. That is never the same as zero."""

    fault: Fault | None = None


class CutShort(Unscorable):
    """It ran out of time or was killed, which the answer may be to blame for."""

    fault = Fault.SLOW_REWARD


def as_rewards(result: Any) -> list[Reward]:
    """In a dict, the name `format@writer` is a reward for that one agent."""
    if isinstance(result, Feedback):
        return _with_words(as_rewards(result.value), result)
    if isinstance(result, list) and all(isinstance(each, Reward) and abs(each.value) <= MAX_REWARD for each in result):
        return result
    rewards = []
    for key, value in (result if isinstance(result, dict) and result else {"reward": result}).items():
        if not (hasattr(value, "__float__") and math.fabs(value) <= MAX_REWARD):
            raise Unscorable(f"the reward function returned {result!r:.80}")
        name, _, agent = str(key).partition("@")
        rewards.append(Reward(float(value), name, agent=agent or None))
    return rewards


def _with_words(rewards: list[Reward], feedback: Feedback) -> list[Reward]:
    """They go with the first reward."""
    comment, correction = (
        each if each is None or is_message(each) else well_formed(as_text(each))
        for each in (feedback.comment, feedback.correction)
    )
    try:
        given_reply(correction)
    except ValueError as error:
        raise Unscorable(f"the reward function's correction cannot be used: {error}") from None
    words = {"comment": comment and as_text(comment), "correction": correction or None}
    return [msgspec.structs.replace(each, **words) for each in rewards[:1]] + rewards[1:]


def why_unscored(error: BaseException, file: str = "") -> str:
    if isinstance(error, Unscorable):
        return str(error)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    where = f" ({Path(file).name}, line {lines[-1]})" if lines else ""
    return well_formed(f"{RAISED} {type(error).__name__}: {str(error)[:2000]}{where}")


def _wanted_arguments(target: str, function: Callable[..., Any]) -> list[str]:
    if refusal := class_refusal(function):
        raise InputError(f"The reward {refusal}")
    parameters = inspect.signature(function).parameters.values()
    for each in parameters:
        optional = each.default is not each.empty or each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        if each.name not in _OFFERED and not optional:
            raise InputError(f"The reward function {target} takes {each.name!r}. {suggest(each.name, _OFFERED)}")
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
    return [name for name in _OFFERED if takes_all or name in (each.name for each in parameters)]


def main(target: str) -> None:
    link, home, loop = socket.socket(fileno=os.dup(0)), os.getcwd(), asyncio.Runner()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def send(**message: Any) -> None:
        sys.stdout.flush()
        link.sendall(msgspec.json.encode(message) + b"\n")

    try:
        function = import_function(target)
        send(arguments=_wanted_arguments(target, function))
    except InputError as error:
        return send(error=str(error))
    for line in link.makefile("rb"):
        try:
            result = function(**{name: _OFFERED[name](value) for name, value in msgspec.json.decode(line).items()})
            result = loop.run(result) if inspect.iscoroutine(result) else result
            send(rewards=as_rewards(None if isinstance(result, list) and not result else result))
        except (Exception, SystemExit) as error:
            send(error=why_unscored(error, target.rpartition(":")[0]))
        os.chdir(home)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # the run has ended, and says why itself
        main(sys.argv[1])
