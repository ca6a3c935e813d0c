"""The hooks that a method implements, and how one is found by name.

A plugin is a module with one function marked `@hookimpl(specname=...)`, which takes any of its hook's arguments.
`settings` is an instance of the module's `Settings` class, if it has one. `state` is a dict that the plugin may
change; it is saved with each step, so it must hold JSON.
"""

import importlib.util
import sys
from collections.abc import Callable, Generator
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pluggy

from lightning_rl.errors import InputError, suggest
from lightning_rl.records import Advantages, Batch, Episode, Json, Reward, Span, Tokens

if TYPE_CHECKING:
    from torch import Tensor

hookspec = pluggy.HookspecMarker("lightning_rl")
hookimpl = pluggy.HookimplMarker("lightning_rl")


class Hooks:
    """The specifications, in the order in which data meets them."""

    @hookspec(firstresult=True)
    def reward(
        self, task: Json, answer: str, expected: Any, episode: Episode, workdir: Path, settings: Any
    ) -> "float | dict[str, float] | None":
        """Scores a finished episode. `expected` is the task's answer field. None means "cannot score".

        With `SCORES_CRASHES = True` the module also scores agents that exit with an error. With
        `CHECKS_EXPECTED = True` it is first tried on every task with an empty answer, and may raise ValueError.
        """

    @hookspec(firstresult=True)
    def shape(self, episode: Episode, spans: list[Span], settings: Any) -> list[Reward]:  # type: ignore[empty-body]
        """More rewards for a scored episode or its calls, from the spans that the agent sent."""

    @hookspec(firstresult=True)
    def select(self, batch: Batch, settings: Any, state: Json) -> Batch:  # type: ignore[empty-body]
        """The part of the batch to train on."""

    @hookspec(firstresult=True)
    def credit(self, batch: Batch, settings: Any, state: Json) -> Advantages:  # type: ignore[empty-body]
        """An advantage for every call. A method that reads call rewards sets `USES_CALL_REWARDS = True`."""

    @hookspec(firstresult=True)
    def loss(self, tokens: Tokens, settings: Any) -> "Tensor":  # type: ignore[empty-body]
        """These tokens' part of the batch's loss. The parts are summed.

        Calls without advantage are left out, unless the module sets `NEEDS_ALL_CALLS = True`.
        """

    @hookspec(firstresult=True)
    def sink(self, run_dir: Path, run_settings: Json, settings: Any) -> Generator[None, tuple[int, Json], None]:  # type: ignore[empty-body]
        """A generator that is sent `(step, numbers by name)` after each step and evaluation, and closed at the end."""


class Method:
    """One plugin, checked against its hook and bound to its settings."""

    def __init__(self, hook: str, name: str, methods: dict[str, Json]) -> None:
        from lightning_rl.config import Section, validated  # pydantic is slow to import, and `status` never needs it

        self.name = Path(name).stem if name.endswith(".py") else name
        self.module = import_file(Path(name)) if name.endswith(".py") else _installed(hook, name)
        manager = pluggy.PluginManager("lightning_rl")
        manager.add_hookspecs(Hooks)
        try:
            manager.register(self.module, self.name)
            manager.check_pending()
        except pluggy.PluginValidationError as error:
            raise InputError(f"The plugin {self.name!r} does not fit its hook: {error}") from None
        self._call: pluggy.HookCaller = getattr(manager.hook, hook)
        if not self._call.get_hookimpls():
            raise InputError(f'The plugin {self.name!r} has no function marked @hookimpl(specname="{hook}").')
        self.arguments = self._call.get_hookimpls()[0].argnames
        section = getattr(self.module, "Settings", Section)
        self.settings = validated(section, methods.get(self.name, {}), f"methods.{self.name}.")

    def __call__(self, **arguments: Any) -> Any:
        return self._call(settings=self.settings, **arguments)

    def declares(self, flag: str) -> bool:
        return bool(getattr(self.module, flag, False))


def _installed(hook: str, name: str) -> ModuleType:
    found = entry_points(group=f"lightning_rl.{hook}")
    if name not in found.names:
        raise InputError(f"There is no {hook} plugin named {name!r}. {suggest(name, found.names)}")
    return found[name].load()


def check_configured(methods: dict[str, Json], in_use: list[str]) -> None:
    """Refuses settings for a plugin that does not exist, which would otherwise be ignored."""
    installed = entry_points()
    known = {name for hook in vars(Hooks) for name in installed.select(group=f"lightning_rl.{hook}").names}
    known |= {Path(name).stem for name in in_use}
    for name in methods.keys() - known:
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
