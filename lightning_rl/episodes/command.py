"""The agent's command: its placeholders, and whether it can run in a fork."""

import ast
import os
import re
import shutil
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from lightning_rl.config import AgentSettings
from lightning_rl.episodes import programs
from lightning_rl.episodes.fields import Fields, field_name
from lightning_rl.episodes.task_environments import TaskEnvironments
from lightning_rl.errors import InputError, suggest
from lightning_rl.records import Task
from lightning_rl.text import as_text

MAX_ARGUMENT_BYTES = 128 * 1024 - 1
"""Linux's limit."""

INVOKE = Path(__file__).parent / "inside" / "invoke.py"
RESERVED = ("episode", "workdir")
_PYTHON = re.compile(r"python[\d.]*")
_PLACEHOLDER = re.compile(r"(?<!\$)\{([^\W\d][\w-]*(?:[ .][\w-]+)*)\}")


class Command:
    """How the agent is started, whether it was named by a command or by --agent. Refuses one that cannot run."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings, self._is_console_script = settings, False
        self._script: Path | None = None
        self.environments = TaskEnvironments(settings)
        self.adapter = programs.adapter_for(settings.command[0]) if settings.command else None
        self.directory = settings.directory.absolute()
        # An answer file in a shared directory would be overwritten by the episodes beside this one.
        self.isolated = bool(settings.workspace) or settings.answer.startswith("file:")
        self._runs_here = not settings.runner.remote  # workers check what is on their own machines
        for folder in (self.directory, settings.workspace):
            if self._runs_here and folder and not folder.is_dir():
                raise InputError(f"There is no folder at {folder}.")
        if settings.agent:
            source, _, name = settings.agent.rpartition(":")
            if not source or not name.isidentifier():
                raise InputError(f"--agent {settings.agent} must be FILE.py:NAME or package.module:NAME.")
            self.argv = [self._program(settings.python or sys.executable), str(INVOKE)]
            self._script = Path(source) if source.endswith(".py") else None
        elif settings.command:
            program, *arguments = settings.command
            found = self._program(program)
            interpreter = _interpreter_of(found) if self.adapter and settings.fork else None
            self.argv = [*filter(None, [interpreter]), found, *arguments]
            self._is_console_script = bool(interpreter)
            script = [] if interpreter else self.python_arguments(self.argv)[:1]
            if script not in ([], ["-m"]):
                self._script = (settings.workspace or self.directory) / self._reachable(script[0], self.isolated)
        else:
            raise InputError("Name the agent: end the command with `-- python my_agent.py {question}`, or use --agent.")
        depends_on_task = _PLACEHOLDER.search(str(self._script))
        if self._runs_here and self._script and not depends_on_task and not self._script.is_file():
            raise InputError(f"There is no Python file at {self._script}.")

    @property
    def source(self) -> bytes:
        """The agent's script, if it has a known one."""
        return self._script.read_bytes() if self._script and self._script.is_file() else b""

    def _program(self, name: str) -> str:
        if "/" in name:
            places = [folder / name for folder in (self._settings.workspace, self.directory) if folder]
            found = self._reachable(name, is_elsewhere=True) if any(map(shutil.which, places)) else None
        else:
            found = shutil.which(name) or (sys.executable if name in ("python", "python3") else None)
        may_be_in_image = self._settings.sandbox in ("docker", "podman")
        if found is None and self._runs_here and not may_be_in_image and (" " in name or not _PLACEHOLDER.search(name)):
            split_it = "Give each argument separately, not as one quoted string."
            hint = split_it if " " in name else "Check PATH and its permissions."
            raise InputError(f"The agent's program {name!r} cannot be run. {hint}")
        return found or name

    def _reachable(self, argument: str, is_elsewhere: bool, tasks_own: str | None = None) -> str:
        """In an episode's own folder, a relative path that only exists where the agent was named still means that."""
        answer, workspaces = self._settings.answer, filter(None, [self._settings.workspace, tasks_own])
        is_answer = answer.startswith("file:") and Path(argument) == Path(answer.removeprefix("file:"))
        in_own_folder = is_answer or any(os.path.exists(Path(workspace, argument)) for workspace in workspaces)
        if is_elsewhere and os.path.isfile(self.directory / argument) and not in_own_folder:
            return str(self.directory / argument)
        return argument

    @property
    def scripts(self) -> list[Path]:
        """The agent's own Python file, if it has one, and unless each episode has a copy of it."""
        workspace = self._settings.workspace
        is_copied = workspace and not self._settings.agent and self._script and self._script.is_relative_to(workspace)
        return [self._script] if self._script and not is_copied else []

    @property
    def imports_from_its_directory(self) -> bool:
        """As `python -m` and `python -c` do, also behind a wrapper such as `env`."""
        if self._settings.agent:
            return not self._script
        runs_python = any(_PYTHON.fullmatch(Path(word).name) for word in self.argv)
        return not (self._script or self.adapter) and ("-m" in self.argv or (runs_python and "-c" in self.argv))

    @property
    def files(self) -> list[Path]:
        """Those that its arguments name, outside the workspace."""
        arguments = [self._reachable(argument, is_elsewhere=True) for argument in self.argv]
        return [Path(each) for each in arguments if os.path.isabs(each) and os.path.isfile(each)]

    @property
    def fields(self) -> list[str]:
        """The task fields that the command names. Inside a longer argument, `{a.b}` may be the agent's own code."""
        names = [
            field_name(name)
            for argument in self._settings.command
            for name in _PLACEHOLDER.findall(argument)
            if "." not in name or argument == f"{{{name}}}"
        ]
        return [name for name in dict.fromkeys(names) if name not in RESERVED]

    def check(self, tasks: list[Task]) -> None:
        for first in (Fields(task.fields) for task in tasks[:1]):
            for name in (name for argument in self._settings.command for name in _PLACEHOLDER.findall(argument)):
                if "." in name and name not in first and (near := get_close_matches(name, first.names(), 1, 0.9)):
                    raise InputError(f"The tasks have no {name!r}. Did you mean {near[0]!r}?")
        for task in tasks:
            try:
                arguments = self.filled({**dict.fromkeys(RESERVED, ""), **task.fields})
            except KeyError as error:
                nearest = suggest(error.args[0], Fields(task.fields).names())
                raise InputError(f"Task {task.id} has no {error.args[0]!r}. {nearest}") from None
            for argument in arguments:
                if "\0" in argument or len(os.fsencode(argument)) > MAX_ARGUMENT_BYTES:
                    raise InputError(
                        f"Task {task.id} does not fit in a command: an argument has a NUL or is over 128 KiB. "
                        "Use --agent FILE.py:FUNCTION, which passes fields of any kind."
                    )

    def filled(self, values: Mapping[str, Any], is_elsewhere: bool = False, workspace: str | None = None) -> list[str]:
        """One pass, so that braces in a value are never themselves replaced. `workspace` is the task's own."""
        if self._settings.agent:
            return self.argv
        fields = Fields(values)

        def text(placeholder: re.Match[str]) -> str:
            name = placeholder[1]
            is_code = "." in name and name not in fields and not fields.has_parts(name.partition(".")[0])
            if "." in name and not is_code and fields[name] is None:
                raise KeyError(name)
            return placeholder[0] if is_code else as_text(fields[name])

        arguments = [self._reachable(argument, is_elsewhere, workspace) for argument in self.argv[1:]]
        return [_PLACEHOLDER.sub(text, argument) for argument in (self.argv[0], *arguments)]

    @property
    def is_python(self) -> bool:
        return bool(self._settings.agent or _PYTHON.fullmatch(Path(self.argv[0]).name))

    def python_arguments(self, argv: list[str]) -> list[str]:
        """What follows the interpreter, if the command is plainly `python SCRIPT.py ...` or `python -m MODULE ...`."""
        plain = argv[1:2] == ["-m"] or (len(argv) > 1 and argv[1].endswith(".py") and not argv[1].startswith("-"))
        return argv[1:] if self.is_python and (plain or self._is_console_script) else []

    @property
    def forks(self) -> bool:
        return self._settings.fork and os.path.isabs(self.argv[0]) and bool(self.python_arguments(self.argv))

    @property
    def folders(self) -> list[Path]:
        """Where the agent's own modules can be."""
        return [self._script.parent] if self._script else [self.directory, self._settings.workspace or self.directory]

    def imports(self) -> list[str]:
        """The modules that the script imports, as a first guess at what to preload."""
        try:
            nodes = ast.parse(self.source).body
        except (OSError, SyntaxError, ValueError):
            return []
        modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        absolute = [node for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        return modules + [node.module for node in absolute if node.module]


def _interpreter_of(program: str) -> str | None:
    """For a program that pip installed, such as `mini`, which can then run in a fork."""
    if not os.path.isfile(program):
        return None
    with open(program, "rb") as file:
        named = re.match(rb"#!(/\S*/python[\d.]*)\n", file.read(512))
    return os.fsdecode(named[1]) if named else None
