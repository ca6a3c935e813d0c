"""The hooks that a method implements, and how one is found by name.

A plugin is a module with one function marked `@hookimpl(specname=...)`, which takes any of its hook's arguments.
`settings` is an instance of the module's `Settings` class, if it has one. `state` is a dict that the plugin may
change; it is saved with each step, so it must hold JSON.
"""

import importlib.util
import sys
from collections.abc import Awaitable, Callable, Generator
from importlib.metadata import entry_points
from pathlib import Path
from random import Random
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import pluggy

from lightning_rl.errors import InputError, suggest
from lightning_rl.records import (
    Advantages,
    Batch,
    Episode,
    Feedback,
    Guidance,
    Json,
    Plan,
    PromptChange,
    Reward,
    Span,
    Task,
    TaskEnvironment,
    Tokens,
)

if TYPE_CHECKING:
    from torch import Tensor

hookspec = pluggy.HookspecMarker("lightning_rl")
hookimpl = pluggy.HookimplMarker("lightning_rl")


Write = Callable[[list[Json]], Awaitable[str]]
"""Gives the reply to chat messages from --teacher, or without one from the model that answers the agent."""
Play = Callable[[dict[str, str], list[str]], Awaitable[list[Episode]]]
"""Runs the agent once on each of the training tasks with these ids, under instructions that are given by agent."""


class Cache(Protocol):
    """Keeps JSON in the run's store, until the episodes that it is about are deleted."""

    def get(self, key: str) -> Json | None: ...

    def put(self, key: str, value: Json) -> None: ...


class Hooks:
    """The specifications, in the order in which data meets them."""

    @hookspec(firstresult=True)
    def tasks(self, path: Path, settings: Any) -> list[Task] | None:
        """An environment plugin's tasks for what --tasks names, if that is its kind. It may raise ValueError."""

    @hookspec(firstresult=True)
    def environment(self, task: Json, folder: Path, settings: Any) -> TaskEnvironment | None:
        """What a row of the task file in `folder` needs, if the plugin knows. It may raise ValueError."""

    @hookspec(firstresult=True)
    def schedule(  # type: ignore[empty-body]
        self, plan: Plan, scores: dict[str, list[float]], step: int, random: Random, settings: Any
    ) -> Plan:
        """What a group runs in place of `plan`. `scores` has every task's latest rewards, by id. `random` is seeded."""

    @hookspec(firstresult=True)
    def guide(  # type: ignore[empty-body]
        self,
        task: Json,
        reference: Any,
        teacher: str | None,
        earlier: Episode | None,
        similar: Callable[[int], list[Episode]],
        settings: Any,
    ) -> list[Guidance]:
        """Ways to succeed at a training task, tried in turn until the reward accepts one. It may raise ValueError.

        `earlier` is the task's latest success, and `similar` gives so many of other tasks, the nearest first. Steps of
        imitation ask without either.
        """

    @hookspec(firstresult=True)
    def redact(self, text: str, settings: Any) -> str:  # type: ignore[empty-body]
        """The text as it may be stored. A call in which anything changes loses its ids, and is never trained."""

    @hookspec(firstresult=True)
    def reward(
        self,
        task: Json,
        answer: str,
        expected: Any,
        episode: Episode,
        workdir: Path,
        spans: list[Span],
        cache: Cache,
        settings: Any,
    ) -> "float | dict[str, float] | list[Reward] | Feedback | None":
        """Scores a finished episode, and may be async. `expected` is the task's answer field. None is "cannot score".

        With `SCORES_CRASHES = True` the module also scores agents that exit with an error, and with
        `SCORES_LIVE = True` the episodes of `serve --learn`. With `CHECKS_EXPECTED = True` it is first tried on every
        task with an empty answer, and may raise ValueError.
        """

    @hookspec(firstresult=True)
    def rank(self, group: list[Episode], cache: Cache, settings: Any) -> dict[str, Reward]:  # type: ignore[empty-body]
        """A reward plugin's second hook, which may be async: rewards by episode id, for a whole training group."""

    @hookspec(firstresult=True)
    def shape(self, episode: Episode, spans: list[Span], settings: Any) -> list[Reward]:  # type: ignore[empty-body]
        """More rewards for a scored episode or its calls, from the spans that the agent sent."""

    @hookspec(firstresult=True)
    def select(  # type: ignore[empty-body]
        self, batch: Batch, step: int, size: int, round: int, settings: Any, state: Json
    ) -> Batch:
        """The part of the batch to train on. `step` counts finished steps, and `round` the runs of `size` groups."""

    @hookspec(firstresult=True)
    def credit(self, batch: Batch, settings: Any, state: Json) -> Advantages:  # type: ignore[empty-body]
        """An advantage for every call.

        A method that reads `Call.reward` sets `USES_CALL_REWARDS = True`. It or the loss may set `AVERAGE`, the
        default of that setting. One that needs whole episodes, or a selection that thins groups, sets
        `WITHOUT_BRANCHES = True`. `NEEDS_BRANCHES` refuses a run without them, and `NEEDS_NO_GROUPS` says that a
        group of one still teaches.
        """

    @hookspec(firstresult=True)
    def loss(self, tokens: Tokens, settings: Any) -> "Tensor":  # type: ignore[empty-body]
        """These tokens' part of the batch's loss. The parts are summed.

        Calls without advantage are left out, unless the module sets `NEEDS_ALL_CALLS = True`. `tokens.entropy` is
        there with `NEEDS_ENTROPY = True`. `EPOCHS` and `MINIBATCHES` are the defaults of the learner's settings.
        """

    @hookspec(firstresult=True)
    def prompt(  # type: ignore[empty-body]
        self,
        batch: Batch,
        solved: list[Episode],
        instructions: dict[str, str],
        max_bytes: int,
        write: Write,
        play: Play,
        settings: Any,
        state: Json,
    ) -> PromptChange:
        """What the next version adds to prompts. It may be async.

        `batch` has the agent's own attempts, and `solved` each task's corrected episodes, or else its best success,
        which may be guided. `instructions` are those that this plugin wrote, by agent, where "" is one
        without a name. Each may have `max_bytes`.
        """

    @hookspec(firstresult=True)
    def sink(self, run_dir: Path, run_settings: Json, settings: Any) -> Generator[None, tuple[int, Json], None]:  # type: ignore[empty-body]
        """A generator that is sent `(step, numbers by name)` after each step and evaluation, and closed at the end."""


class Method:
    """One plugin, checked against its hook and bound to its settings."""

    def __init__(self, hook: str, name: str, methods: dict[str, Json]) -> None:
        from lightning_rl.config import Section, validated  # pydantic is slow to import, and `status` never needs it

        self.name = Path(name).stem if name.endswith(".py") else name
        self.module = plugin_module(hook, name)
        manager = pluggy.PluginManager("lightning_rl")
        manager.add_hookspecs(Hooks)
        try:
            manager.register(self.module, self.name)
            manager.check_pending()
        except pluggy.PluginValidationError as error:
            raise InputError(f"The plugin {self.name!r} does not fit its hook: {error}") from None
        self._hooks = manager.hook
        self._call: pluggy.HookCaller = getattr(manager.hook, hook)
        # An environment plugin may have either of its two hooks.
        found = self._call.get_hookimpls() + (manager.hook.tasks.get_hookimpls() if hook == "environment" else [])
        if not found:
            raise InputError(f'The plugin {self.name!r} has no function marked @hookimpl(specname="{hook}").')
        self.arguments = found[0].argnames
        section = getattr(self.module, "Settings", Section)
        self.settings = validated(section, methods.get(self.name, {}), f"methods.{self.name}.")

    def __call__(self, **arguments: Any) -> Any:
        return self._call(settings=self.settings, **arguments)

    def call_optional_hook(self, hook: str, **arguments: Any) -> Any:
        """Calls another of the module's hooks. None if it has no such."""
        return getattr(self._hooks, hook)(settings=self.settings, **arguments)

    also = call_optional_hook  # its first name, which plugins may use

    def declares(self, name: str) -> Any:
        return getattr(self.module, name, None)


def plugin_module(hook: str, name: str) -> ModuleType:
    if name.endswith(".py"):
        return import_file(Path(name))
    found = entry_points(group=f"lightning_rl.{hook}")
    if name not in found.names:
        raise InputError(f"There is no {hook} plugin named {name!r}. {suggest(name, found.names)}")
    try:
        return found[name].load()
    except Exception as error:
        raise InputError(f"The plugin {name!r} cannot be imported: {type(error).__name__}: {error}") from error


def installed() -> dict[str, list[str]]:
    """The plugins' names, by hook."""
    entries = entry_points()
    found = {hook: sorted(entries.select(group=f"lightning_rl.{hook}").names) for hook in vars(Hooks)}
    return {hook: names for hook, names in found.items() if names}


def check_configured(methods: dict[str, Json], in_use: list[str]) -> None:
    """Refuses settings for a plugin that does not exist, which would otherwise be ignored."""
    known = {name for names in installed().values() for name in names} | {Path(name).stem for name in in_use}
    if name := min(methods.keys() - known, default=None):
        raise InputError(f"There is no plugin {name!r} for the settings methods.{name}. {suggest(name, known)}")


def import_file(path: Path) -> ModuleType:
    """Runs a user's Python file as a module that can import its neighbours."""
    spec = importlib.util.spec_from_file_location(f"_lightning_rl_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"There is no Python file at {path}.")
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"Importing {path} failed: {type(error).__name__}: {error}") from error
    return module


def import_function(target: str) -> Callable[..., Any]:
    """The function that FILE.py:NAME names."""
    file, name = target.rsplit(":", 1)
    functions = {key: value for key, value in vars(import_file(Path(file))).items() if callable(value)}
    if name not in functions:
        raise InputError(f"{file} has no function {name!r}. {suggest(name, functions)}")
    return functions[name]
