"""Turns a finished episode into rewards, with a plugin or the user's own function."""

import asyncio
import contextlib
import copy
import inspect
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from functools import partial
from pathlib import Path
from typing import Any

from lightning_rl.config import Settings
from lightning_rl.errors import InputError, suggest
from lightning_rl.hooks import Method, import_function
from lightning_rl.records import Episode, Reward, Span, Task

_OFFERED = ("task", "answer", "episode", "workdir")
MAX_REWARD = 1e100


class Unscorable(Exception):
    """The reward could not be had. That is never the same as zero."""


class Scorer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._shapers = [Method("shape", name, settings.methods) for name in settings.shaping]
        self._function: Callable[..., Any] | None = None
        self._arguments: tuple[str, ...] = ()
        self._needs_our_thread = False
        self.scores_crashes = False
        if settings.reward and ".py:" in settings.reward:
            self._function = import_function(settings.reward)
            self._arguments = _wanted(settings.reward, self._function)
        elif settings.reward:
            self._function = method = Method("reward", settings.reward, settings.methods)
            self._arguments = tuple(name for name in method.arguments if name != "settings")
            self.scores_crashes = method.declares("SCORES_CRASHES")

    @property
    def fields(self) -> list[str]:
        """The task fields that it cannot do without."""
        return [self._settings.expected_field] if "expected" in self._arguments else []

    def check(self, tasks: list[Task]) -> None:
        if not (isinstance(self._function, Method) and self._function.declares("CHECKS_EXPECTED")):
            return
        for task in tasks:
            expected = task.fields[self._settings.expected_field]
            try:
                self._function(task=task.fields, answer="", expected=expected, episode=None, workdir=None)
            except ValueError as error:
                raise InputError(f"Task {task.id} cannot be scored: {error}.") from None

    async def score(self, task: Task, episode: Episode, workdir: Path, spans: list[Span]) -> list[Reward]:
        """Raises Unscorable."""
        if self._function is None:
            return []
        offered = {
            "task": copy.deepcopy(task.fields),
            "answer": episode.answer,
            "expected": task.fields.get(self._settings.expected_field),
            "episode": episode,
            "workdir": workdir,
        }
        unused = dict.fromkeys(offered) if isinstance(self._function, Method) else {}
        call = partial(self._function, **unused | {name: offered[name] for name in self._arguments})
        try:
            async with asyncio.timeout(self._settings.timeout):
                result = await self._run(call)
                result = await result if inspect.isawaitable(result) else result
            rewards = _rewards(result)
            return rewards + [reward for shape in self._shapers for reward in shape(episode=episode, spans=spans) or []]
        except Unscorable:
            raise
        except TimeoutError:
            raise Unscorable(f"the reward function gave nothing within {self._settings.timeout:g} s") from None
        except (Exception, SystemExit) as error:
            raise Unscorable(f"the reward function raised {type(error).__name__}: {error}") from None

    async def _run(self, call: Callable[[], Any]) -> Any:
        """On a thread of its own, so that a slow or stuck function holds up one episode and not the run."""
        if not self._needs_our_thread:
            future: Future[Any] = Future()

            def work() -> None:
                with contextlib.suppress(InvalidStateError):  # nobody is waiting any more
                    try:
                        future.set_result(call())
                    except (Exception, SystemExit) as error:
                        future.set_exception(
                            RuntimeError(repr(error)) if isinstance(error, SystemExit | StopIteration) else error
                        )

            threading.Thread(target=work, daemon=True).start()
            try:
                return await asyncio.wrap_future(future)
            except Exception as error:
                # signal.alarm, and an SQLite connection opened at import, work only on the thread that imported them.
                if "main thread" not in str(error) and "same thread" not in str(error):
                    raise
                self._needs_our_thread = True
        return call()


def _wanted(target: str, function: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    for parameter in parameters:
        optional = parameter.default is not parameter.empty or parameter.kind in (
            parameter.VAR_KEYWORD,
            parameter.VAR_POSITIONAL,
        )
        if parameter.name not in _OFFERED and not optional:
            raise InputError(
                f"The reward function {target} takes {parameter.name!r}. {suggest(parameter.name, _OFFERED)}"
            )
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return _OFFERED
    return tuple(parameter.name for parameter in parameters if parameter.name in _OFFERED)


def _rewards(result: Any) -> list[Reward]:
    """In a dict, the name `format@writer` is a reward for that one agent."""
    rewards = []
    for key, value in (result if isinstance(result, dict) and result else {"reward": result}).items():
        if not (hasattr(value, "__float__") and math.fabs(value) <= MAX_REWARD):
            raise Unscorable(f"the reward function returned {result!r:.80}")
        name, _, agent = str(key).partition("@")
        rewards.append(Reward(float(value), name, agent=agent or None))
    return rewards
