"""One run of the agent's process: what it is given, and its answer."""

import asyncio
import json
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import aiohttp
import msgspec

from lightning_rl.config import AgentSettings
from lightning_rl.episodes.command import RESERVED, Command
from lightning_rl.episodes.execution import Outcome, Waited, execute, never_waits
from lightning_rl.episodes.fields import field_name
from lightning_rl.episodes.programs import Connection
from lightning_rl.episodes.sandboxes.choice import Sandboxes
from lightning_rl.episodes.sandboxes.room import Job, Room, SandboxFailed, Start
from lightning_rl.episodes.tasks import outer_names
from lightning_rl.episodes.variables import QUIET, episode_environment, keep_own_environment, shared_environment
from lightning_rl.errors import InputError, RunError, suggest
from lightning_rl.records import Episode, Fault, Json, Phase, Task, TaskEnvironment
from lightning_rl.system.launcher import SERVER_VARIABLE, Launcher, Process
from lightning_rl.text import printable

MAX_ANSWER_BYTES = 2**20
SMALLEST_STATED_WINDOW = 32_768
"""A coding agent that knows of a smaller one summarises after every call, since its own prompt nearly fills that."""


class Signature(msgspec.Struct):
    """The task fields that an --agent takes, as invoke.py describes them."""

    required: list[str] = []
    optional: list[str] = []
    guessed: bool = False  # the names are a framework's inputs, not parameters that the user wrote


class Agent:
    """Starts the user's agent once per episode, pointed at the gateway, and collects its answer."""

    def __init__(
        self, settings: AgentSettings, command: Command, gateways: list[str], scratch: Path, secrets: list[Path]
    ) -> None:
        """`secrets` are what a sandbox hides."""
        self._settings, self._command, self._gateway, self._scratch = settings, command, gateways[0], scratch
        self._sandboxes = Sandboxes(settings, command, scratch, secrets)
        fork_server = os.environ.pop(SERVER_VARIABLE, None)
        keep_own_environment(scratch, list(settings.route))
        self._env = shared_environment(gateways, scratch) | {"LIGHTNING_RL_AGENT_DIRECTORY": str(command.directory)}
        self._launcher = (
            Launcher(command.argv[:1], self._env, command.directory, int(fork_server) if fork_server else None)
            if command.forks
            else Launcher()
        )
        self._preload = dict.fromkeys(command.imports())
        self._signature = Signature()
        self._shown_notices: set[str] = set()
        self._context_tokens: asyncio.Task[int | None] | None = None

    def close(self) -> None:
        self._launcher.close()
        self._sandboxes.close()

    def room(self, task: Task, gateway: str) -> AbstractAsyncContextManager[Room]:
        return self._sandboxes.room(task, gateway)

    async def preload(self) -> None:
        """Begins to import the agent's libraries, so that this goes on while the model loads."""
        if self._command.forks and self._preload:
            await self._launcher.preload(list(self._preload), self._command.folders)

    async def check(self, tasks: list[Task]) -> None:
        """Imports an --agent once, to learn which fields it takes."""
        if not (target := self._settings.agent):
            return
        try:
            async with self.room(tasks[0] if tasks else Task("", {}), self._gateway) as room:
                keys = episode_environment(room.gateway, Episode(task_id="", phase=Phase.EVAL), "none")
                argv = [*self._command.argv, "describe", target, str(room.inside("agent", "exchange") / "out")]
                job = Job("agent", argv, dict(QUIET), self._env, keys)
                outcome = await self._execute(room, job, self._settings.timeout, never_waits)
                described = _read_start(room.folders.of("agent", "exchange") / "out")
        except SandboxFailed as error:
            raise RunError(f"The agent could not start: {error}") from None
        if outcome.exit_code != 0 or not described:
            raise RunError(f"Importing the agent {outcome.error or 'ended the process'}:\n{outcome.stderr}")
        signature = msgspec.json.decode(described, type=Signature | str)
        if isinstance(signature, str):
            raise InputError(f"--agent {target} {signature}")
        self._signature = signature
        for task in tasks:
            self._arguments(task, dict.fromkeys(RESERVED))

    def _arguments(self, task: Task, reserved: Json) -> Json:
        """What an --agent is called with. A framework's object takes what it can use, but never the expected answer."""
        values, signature = {**task.fields, **reserved}, self._signature
        for name in signature.required:
            if field_name(name) not in values:
                raise InputError(f"The agent takes {name!r}, which task {task.id} lacks. {suggest(name, task.fields)}")
        names = [name for name in signature.required + signature.optional if field_name(name) in values]
        if not signature.guessed:
            return {name: values[field_name(name)] for name in names}
        usable = task.fields.keys() - outer_names("id", self._settings.expected_field, self._settings.reference)
        if arguments := {name: values[field_name(name)] for name in names if field_name(name) in usable}:
            return arguments
        if len(usable) != 1:
            raise InputError(
                f"Task {task.id} has none of the agent's inputs: {', '.join(signature.optional)}. Rename a field, "
                "name one with lightning_rl.wrap(agent, field=...), or give a function that calls the agent."
            )
        return {signature.optional[0]: values[usable.pop()]}

    def _pass_on_notices(self) -> None:
        """What our code inside the agent's processes has to say."""
        for line in _read_start(self._scratch / "notices").decode(errors="replace").split("\n")[:-1]:
            if line not in self._shown_notices:
                self._shown_notices.add(line)
                print(printable(line), file=sys.stderr)

    async def run(self, task: Task, episode: Episode, gateway: str, key: str, room: Room, waited: Waited) -> Outcome:
        """Raises SandboxFailed."""
        command, environment = self._command, task.environment or TaskEnvironment()
        reserved: Json = {"episode": episode.id, "workdir": str(room.workspace)}
        is_elsewhere = bool(command.isolated or room.limits or task.environment)
        argv = command.filled({**task.fields, **reserved}, is_elsewhere, environment.workspace)
        if self._settings.agent:
            exchange, arguments = room.inside("agent", "exchange"), self._arguments(task, reserved)
            (room.folders.of("agent", "exchange") / "arguments").write_text(json.dumps(arguments))
            argv = [*argv, "call", self._settings.agent, str(exchange / "out"), str(exchange / "arguments")]
        keys = episode_environment(room.gateway, episode, key)
        job = Job("agent", argv, QUIET | environment.variables, dict(self._env), keys)
        if is_elsewhere and command.imports_from_its_directory:  # Python looks in the working directory
            job.inherited["PYTHONPATH"] += os.pathsep + str(command.directory)
        await self._adapt(job, room, f"{gateway}/e/{episode.id}", key)
        outcome = await self._execute(room, job, self._seconds(environment), waited)

        if outcome.exit_code and not outcome.stderr.strip() and command.adapter:  # some print their errors there
            outcome.stderr = outcome.stdout[-2000:].decode(errors="replace")
        answer = self._answer(room, outcome.stdout)
        if len(answer) > MAX_ANSWER_BYTES and not outcome.fault:
            outcome.fault, outcome.error = Fault.TOO_MUCH_OUTPUT, "gave an answer over the limit of 1 MiB"
        outcome.answer = answer[:MAX_ANSWER_BYTES].decode("utf-8-sig", "replace")
        return outcome

    def _answer(self, room: Room, stdout: bytes) -> bytes:
        """Empty for `last-reply`, which the `Player` takes from the recorded calls."""
        source = self._settings.answer
        if source.startswith("file:"):
            file = room.workspace / source.removeprefix("file:")
            is_inside = file.is_relative_to(room.workspace)
            return _read_start(room.folders.workspace / file.relative_to(room.workspace) if is_inside else file)
        if source == "last-line" and self._settings.agent:
            return _read_start(room.folders.of("agent", "exchange") / "out")
        if source == "last-line":
            return stdout.rstrip().rpartition(b"\n")[2]
        return stdout if source == "stdout" else b""

    def _seconds(self, environment: TaskEnvironment) -> float:
        """A task's own limit takes the place of the default."""
        is_default = self._settings.timeout == AgentSettings.model_fields["timeout"].default
        return (environment.agent_seconds if is_default else None) or self._settings.timeout

    async def _adapt(self, job: Job, room: Room, episode_url: str, key: str) -> None:
        """Gives a ready-made agent its configuration, in a home folder that no other episode has."""
        if not (adapter := self._command.adapter):
            return
        self._context_tokens = self._context_tokens or asyncio.create_task(_context_tokens(episode_url, key))
        window = await asyncio.shield(self._context_tokens)
        window = window if window and window >= SMALLEST_STATED_WINDOW else None
        given = adapter.configure(Connection(job.key_variables["OPENAI_BASE_URL"], window, self._settings.max_tokens))
        for name, text in given.files.items():
            (file := room.folders.of("agent", "home") / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        job.inherited = {
            name: value for name, value in job.inherited.items() if not name.startswith(("XDG_", *given.dropped))
        }
        job.env = {name: os.environ.get(name, value) for name, value in given.variables.items()} | job.env
        job.env["HOME"] = str(room.inside("agent", "home"))
        self._preload |= dict.fromkeys(given.imports)

    async def _execute(self, room: Room, job: Job, seconds: float, waited: Waited) -> Outcome:
        command, started = self._command, list[Process]()

        async def launch(start: Start, streams: Sequence[int]) -> Process:
            forks = command.forks and start.may_fork
            process = await self._launcher.start(
                start.argv,
                start.env,
                start.cwd,
                streams,
                grace=0.5,
                python_arguments=command.python_arguments(start.argv) if forks else (),
                preload=list(self._preload) if forks else (),
                folders=command.folders,
                entry=start.entry,
            )
            started.append(process)
            return process

        outcome = await execute(room, job, launch, seconds, waited)
        self._preload |= dict.fromkeys(started[0].imported)
        self._pass_on_notices()
        return outcome


async def _context_tokens(episode_url: str, key: str) -> int | None:
    """The gateway is asked, since on a worker nothing else knows."""
    try:
        async with aiohttp.request("GET", f"{episode_url}/v1/models", headers={"x-api-key": key}) as reply:
            return next((model.get("max_model_len") for model in (await reply.json()).get("data", [])), None)
    except (aiohttp.ClientError, TimeoutError):
        return None


def _read_start(path: Path) -> bytes:
    """Enough of a file to know whether it is over the limit. A missing file is an empty answer."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(MAX_ANSWER_BYTES + 1)
