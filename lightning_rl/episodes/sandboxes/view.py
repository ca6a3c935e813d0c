"""What a sandbox shows of this machine: the system and the agent's own files, less what would give the answers away."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lightning_rl.episodes.answer_key import other_tasks_and_runs
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.variables import INSIDE, adapters

SYSTEM = [
    Path("/", name)
    for name in ("usr", "bin", "sbin", "lib", "lib32", "lib64", "etc", "opt", "sys", "nix", "run/systemd/resolve")
]
_ASK_PYTHON = "import json, sys; print(json.dumps([sys.prefix, sys.base_prefix, *sys.path[1:]]))"


@dataclass(frozen=True)
class View:
    """Each path is at the same place inside. Of a shown and a hidden one that are nested, the inner one decides."""

    shown: list[Path]
    hidden: list[Path]
    links: dict[Path, Path]  # other names of what is shown

    @classmethod
    def of(cls, wanted: Iterable[Path], secrets: Iterable[Path]) -> "View":
        """A repository's history is a secret too, since it may hold any of the others."""
        real = {path.absolute(): path.resolve() for path in wanted if os.access(path, os.R_OK)}
        shown = {path for path in real.values() if not Path.home().is_relative_to(path)}
        hidden = {path.resolve() for path in (*secrets, *(each / ".git" for each in shown)) if os.path.exists(path)}
        view = cls([], [], {})
        for path in sorted(shown | hidden):  # outer ones first, and only those that change anything
            if view.shows(path) == (path in hidden):
                (view.hidden if path in hidden else view.shown).append(path)
        for name, path in sorted(real.items()):
            if name != path and view.shows(path) and not view.shows(name):
                view.links[name] = path
        return view

    def shows(self, path: Path) -> bool:
        for name, real in self.links.items():
            path = real / path.relative_to(name) if path.is_relative_to(name) else path
        around = [each for each in (*self.hidden, *self.shown) if path.is_relative_to(each)]
        return bool(around) and max(around, key=lambda each: len(each.parts)) not in self.hidden


def machine_view(command: Command, more: list[Path], secrets: list[Path]) -> View:
    """For a sandbox that has no system of its own."""
    pythons = [Path(found).resolve().parent for name in ("python", "python3") if (found := shutil.which(name))]
    programs = [*map(Path, filter(os.path.isabs, os.get_exec_path())), *pythons]
    tools = [folder for each in programs for folder in _installation(each)]
    return _with_agent([*SYSTEM, *tools, *_agents_installation(command), *more], command, secrets)


def image_view(command: Command, more: list[Path], secrets: list[Path]) -> View:
    """For a container, whose image has the system. An agent that is installed apart from that comes along."""
    own = [each for each in _agents_installation(command) if "node_modules" in each.parts or not is_system(each)]
    return _with_agent([*own, *more], command, secrets)


def is_system(path: Path) -> bool:
    return any(path.is_relative_to(each) for each in SYSTEM if each.name != "opt")


def _with_agent(wanted: list[Path], command: Command, secrets: list[Path]) -> View:
    folders = agents_folders(command)
    nearby = [path for folder in folders for path in other_tasks_and_runs(folder)]
    return View.of([*wanted, *folders, *command.files, *command.scripts], secrets + nearby)


def agents_folders(command: Command) -> list[Path]:
    """Where it was named, if it uses files there, and else those of its own files. Never the user's whole home."""
    own = [file.parent for file in command.files if command.directory in file.parents]
    own += [command.directory] * bool(own or command.imports_from_its_directory)
    own += [script.parent for script in command.scripts]
    return sorted({folder for folder in own if not Path.home().is_relative_to(folder.resolve())})


def _installation(programs: Path) -> list[Path]:
    """What the programs in a folder need. Their other neighbours, such as credentials, are left out."""
    if "node_modules" in programs.parts:
        return [Path(*programs.parts[: programs.parts.index("node_modules") + 1])]
    prefix = programs.parent
    if programs.name == "shims" or any(os.path.exists(prefix / sign) for sign in ("pyvenv.cfg", "conda-meta")):
        return [prefix]
    neighbours = ["lib", "lib64", "libexec", "include", *([] if prefix.name == ".local" else ["share"])]
    return [programs, *(prefix / name for name in neighbours if programs.name == "bin")]


def _agents_installation(command: Command) -> Iterator[Path]:
    yield INSIDE
    yield from {Path(file).parent for _, file in adapters()}
    if os.path.isabs(program := command.argv[0]) and os.path.isfile(program):
        yield from _installation(Path(program).parent) + _installation(Path(program).resolve().parent)
        yield from _python_paths(program) if command.is_python else []


def _python_paths(python: str) -> Iterable[Path]:
    answer = subprocess.run([python, "-c", _ASK_PYTHON], capture_output=True, text=True, check=False)
    return [] if answer.returncode else map(Path, filter(os.path.isabs, json.loads(answer.stdout.splitlines()[-1])))
