"""What a sandbox shows of this machine: the system and the agent's own files, less what would give the answers away."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lightning_rl.episodes.command import Command
from lightning_rl.episodes.variables import INSIDE, adapters

SYSTEM = [
    Path("/", name)
    for name in ("usr", "bin", "sbin", "lib", "lib32", "lib64", "etc", "opt", "sys", "nix", "run/systemd/resolve")
]
_ASK_PYTHON = "import json, sys; print(json.dumps([sys.prefix, sys.base_prefix, *sys.path[1:]]))"


@dataclass(frozen=True)
class View:
    """Each path is at the same place inside. Of two that are nested, the inner one decides."""

    shown: list[Path]
    hidden: list[Path]

    def shows(self, path: Path) -> bool:
        around = [each for each in (*self.hidden, *self.shown) if path.is_relative_to(each)]
        return bool(around) and max(around, key=lambda each: len(each.parts)) not in self.hidden


def machine_view(command: Command, more: list[Path], secrets: list[Path]) -> View:
    """For a sandbox that has no system of its own."""
    tools = [folder for entry in os.get_exec_path() if os.path.isabs(entry) for folder in _installation(Path(entry))]
    pythons = [found for name in ("python", "python3") if (found := shutil.which(name))]
    prefixes = [folder for python in pythons for folder in _installation(Path(python).resolve().parent)]
    return _view([*SYSTEM, *tools, *prefixes, *_agents_files(command), *more], secrets)


def image_view(command: Command, more: list[Path], secrets: list[Path]) -> View:
    """For a container, whose image has the system. An agent that is installed apart from that comes along."""
    own = [each for each in _agents_files(command) if "node_modules" in each.parts or not _is_system(each)]
    return _view([*own, *more], secrets)


def _is_system(path: Path) -> bool:
    return any(path.is_relative_to(each) for each in SYSTEM if each.name != "opt")


def _view(wanted: list[Path], secrets: list[Path]) -> View:
    there = [each.absolute() for each in wanted if each.exists()]
    candidates = sorted({*there, *(each.resolve() for each in there)} - {Path("/")})
    secrets = [each.resolve() for each in secrets] + [each.resolve() / ".git" for each in candidates]
    hidden = {
        folder / secret.relative_to(real)
        for folder in candidates
        for real in [folder.resolve()]
        for secret in secrets
        if secret.is_relative_to(real) and secret.exists() and not _is_link_within(folder, candidates)
    }
    view = View([], sorted(hidden))
    for folder in candidates:
        if not view.shows(folder) and folder not in hidden:
            view.shown.append(folder)
    outer_first, view = view.hidden, View(view.shown, [])
    view.hidden.extend(filter(view.shows, outer_first))
    return view


def _is_link_within(folder: Path, shown: list[Path]) -> bool:
    """Then it is a link inside too, and what is hidden where it leads is hidden by this way as well."""
    return folder != folder.resolve() and any(each in folder.parents for each in shown)


def _installation(programs: Path) -> list[Path]:
    """A folder of programs needs its neighbours, such as `lib`, unless those are all of the user's own files."""
    if "node_modules" in programs.parts:
        return [Path(*programs.parts[: programs.parts.index("node_modules") + 1])]
    is_personal = Path.home().is_relative_to(programs.parent) or programs.parent.name == ".local"
    if programs.name in ("bin", "shims") and not is_personal:
        return [programs.parent]
    return [] if Path.home().is_relative_to(programs) else [programs, programs.parent / "lib"]


def _agents_files(command: Command) -> Iterator[Path]:
    yield INSIDE
    yield from {Path(file).parent for _, file in adapters()}
    files = [*command.files, *command.scripts]
    yield from files
    if command.imports_from_its_directory or any(command.directory in file.parents for file in files[1:]):
        yield command.directory
    yield from {script.parent for script in command.scripts} - {Path.home()}
    if os.path.isabs(program := command.argv[0]) and os.path.isfile(program):
        yield from _installation(Path(program).parent) + _installation(Path(program).resolve().parent)
        yield from _python_paths(program) if command.is_python else []


def _python_paths(python: str) -> Iterable[Path]:
    answer = subprocess.run([python, "-c", _ASK_PYTHON], capture_output=True, text=True, check=False)
    return map(Path, filter(os.path.isabs, json.loads(answer.stdout.splitlines()[-1]))) if not answer.returncode else []
