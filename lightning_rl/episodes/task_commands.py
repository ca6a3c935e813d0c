"""A task's own commands: the set-up before its agent, and the verifier after it."""

import asyncio
import math
import os
import shutil
from pathlib import Path
from typing import Any

from lightning_rl.config import AgentSettings
from lightning_rl.episodes.execution import Outcome, execute, launched_by
from lightning_rl.episodes.reward_worker import CutShort, Unscorable
from lightning_rl.episodes.sandboxes import links
from lightning_rl.episodes.sandboxes.room import Job, Room, SandboxFailed
from lightning_rl.records import MAX_REWARD, Reward, TaskEnvironment
from lightning_rl.system.keys import without_secrets
from lightning_rl.system.launcher import Launcher
from lightning_rl.system.logs import log, once
from lightning_rl.text import parse_json, without_keys

KEPT_CHARACTERS, MAX_REWARD_FILE_BYTES = 2000, 2**16


class TaskCommands:
    """Runs each in the episode's room, with none of the variables that reach the gateway."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings, self._launcher = settings, Launcher()

    def close(self) -> None:
        self._launcher.close()

    async def _run(self, room: Room, job: Job, seconds: float | None) -> Outcome:
        return await execute(room, job, launched_by(self._launcher), seconds or self._settings.timeout)

    async def set_up(self, room: Room, environment: TaskEnvironment) -> None:
        """Raises SandboxFailed."""
        if environment.setup:
            job = Job("setup", ["sh", "-c", environment.setup], environment.variables, without_secrets(os.environ))
            if (outcome := await self._run(room, job, None)).error:
                raise SandboxFailed(f"its task's set-up {outcome.error}:\n{_output(outcome)}")

    async def verify(self, room: Room, environment: TaskEnvironment) -> list[Reward]:
        """Only now is a copy of the tests made. Raises Unscorable."""
        assert environment.verifier
        if environment.tests:
            copy = room.folders.of("verifier", "tests")
            try:
                await asyncio.to_thread(shutil.copytree, environment.tests, copy, dirs_exist_ok=True)
            except shutil.Error as error:
                raise Unscorable(f"its tests cannot be copied: {error.args[0][0][2]}") from None
            links.make_writable(copy)
        (room.folders.of("verifier", "logs") / "verifier").mkdir()
        own = environment.variables | environment.verifier_variables | {"TESTS": str(room.inside("verifier", "tests"))}
        job = Job("verifier", ["sh", "-c", environment.verifier], own, without_secrets(os.environ))
        try:
            outcome = await self._run(room, job, environment.verifier_seconds)
        except SandboxFailed as error:
            raise Unscorable(f"the verifier could not start: {error}") from None
        if outcome.outage:
            raise Unscorable(f"the verifier met trouble: {outcome.outage}")
        if outcome.fault or (outcome.exit_code or 0) < 0:
            raise CutShort(f"the verifier gave nothing, since it {outcome.error}")
        if not environment.writes_reward:
            if outcome.exit_code in (126, 127):
                log.warning(f"A verifier could not be run, which scores 0: {_output(outcome)}", extra=once("verifier"))
            return [Reward(float(outcome.exit_code == 0), reason=_output(outcome) or None)]
        try:
            named = self._counted(_written(room.folders.of("verifier", "logs") / "verifier"))
        except ValueError as error:
            raise Unscorable(f"the verifier {error}. Its output ends with:\n{_output(outcome)}") from None
        return [Reward(value, name, reason=_output(outcome) or None) for name, value in named.items()]

    def _counted(self, named: dict[str, float]) -> dict[str, float]:
        """Several numbers need not add up to a score: they may be `passed` and `total`."""
        chosen = {name: named[name] for name in named if name in ("reward", *self._settings.reward_weights)}
        if len(named) > 1 and not chosen:
            raise ValueError(
                f"gave {', '.join(named)}, and none is `reward`. Say which count: --set reward_weights.{min(named)}=1"
            )
        return chosen or named


def _written(folder: Path) -> dict[str, float]:
    """Raises ValueError, with words that follow "the verifier"."""
    file = next((folder / name for name in ("reward.json", "reward.txt") if (folder / name).is_file()), None)
    if file is None:
        raise ValueError("wrote neither reward.txt nor reward.json in /logs/verifier")
    with file.open(encoding="utf-8-sig", errors="replace") as opened:
        text = opened.read(MAX_REWARD_FILE_BYTES)
    try:
        given: Any = parse_json(text) if file.suffix == ".json" else float(text)
        named = {
            name: float(value) for name, value in (given if isinstance(given, dict) else {"reward": given}).items()
        }
    except (ValueError, TypeError):
        named = {}
    if not named or not all(math.fabs(value) <= MAX_REWARD for value in named.values()):
        raise ValueError(f"wrote {text[:80]!r} to {file.name}, where finite numbers belong")
    return named


def _output(outcome: Outcome) -> str:
    return without_keys((outcome.stdout.decode(errors="replace") + outcome.stderr).strip()[-KEPT_CHARACTERS:])
