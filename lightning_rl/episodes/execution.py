"""One process of an episode, from its start to its end: its deadline, its output and its limits."""

import asyncio
import contextlib
import os
import shutil
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_rl.episodes.sandboxes.room import Job, Room, Start
from lightning_rl.errors import RunError
from lightning_rl.records import Fault
from lightning_rl.system import machine
from lightning_rl.system.launcher import Launcher, Process, describe_exit
from lightning_rl.system.machine import bytes_in

MAX_OUTPUT_BYTES = 64 * 2**20
KEPT_STDOUT_BYTES, KEPT_STDERR_BYTES = 2**21, 2**13

Waited = Callable[[], Awaitable[float]]
"""How many seconds the episode has so far spent waiting for the model."""
Launch = Callable[[Start, Sequence[int]], Awaitable[Process]]
"""Starts the process with these descriptors."""


@dataclass
class Outcome:
    """How a process ended."""

    exit_code: int | None
    answer: str = ""
    stderr: str = ""
    fault: Fault | None = None
    error: str | None = None
    outage: str | None = None  # trouble of the machine's, which the process met
    stdout: bytes = b""


class _Tail(asyncio.Protocol):
    """Keeps the end of what a process writes to a pipe."""

    def __init__(self, kept: int, flooded: asyncio.Future[None]) -> None:
        self._kept, self._flooded = kept, flooded
        self.data, self.total = bytearray(), 0
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.total += len(data)
        self.data += data
        del self.data[: -self._kept]
        if self.total > MAX_OUTPUT_BYTES and not self._flooded.done():
            self._flooded.set_result(None)

    def connection_lost(self, _: Exception | None) -> None:
        self.closed.set_result(None)


async def never_waits() -> float:
    return 0.0


def launched_by(launcher: Launcher) -> Launch:
    return lambda start, streams: launcher.start(start.argv, start.env, start.cwd, streams, 0.5, entry=start.entry)


async def execute(room: Room, job: Job, launch: Launch, seconds: float, waited: Waited = never_waits) -> Outcome:
    """Raises SandboxFailed."""
    outcome = None
    try:
        async with room.starting(job) as start:
            outcome = await _run(room, start, launch, seconds, waited)
    except OSError as error:
        if not (outcome and room.limits):
            raise
        outcome.fault, outcome.error = Fault.OVER_LIMIT, f"left files that cannot be read: {error.strerror}"
    return outcome


async def _run(room: Room, start: Start, launch: Launch, seconds: float, waited: Waited) -> Outcome:
    loop = asyncio.get_running_loop()
    flooded: asyncio.Future[None] = loop.create_future()
    stdout, stderr = _Tail(KEPT_STDOUT_BYTES, flooded), _Tail(KEPT_STDERR_BYTES, flooded)
    with contextlib.ExitStack() as cleanup:
        with contextlib.ExitStack() as handed_over:
            streams = [handed_over.enter_context(open(os.devnull, "rb")).fileno()]
            for tail in (stdout, stderr):
                readable, writable = os.pipe()
                handed_over.callback(os.close, writable)
                pipe, _ = await loop.connect_read_pipe(lambda tail=tail: tail, open(readable, "rb"))  # type: ignore[misc]  # noqa: SIM115
                cleanup.callback(pipe.close)
                streams.append(writable)
            process = await launch(start, streams + ([] if start.handover is None else [start.handover]))
        cleanup.callback(process.abandon)
        cleanup.callback((disk_filled := asyncio.create_task(_until_disk_limit(room))).cancel)
        await asyncio.wait([process.pid], timeout=max(seconds, 120))  # preloading has its own time
        if not process.pid.done():
            raise RunError("The agent's libraries never finished importing. Try --set fork=false.")
        fault, error, kills = None, None, machine.kills_for_memory()
        if not await _ends_in_time([process.exit, flooded, disk_filled], seconds, waited):
            fault, error = Fault.TIMEOUT, f"was still running after {seconds:g} s"
        if flooded.done():
            fault, error = Fault.TOO_MUCH_OUTPUT, f"printed more than the limit of {MAX_OUTPUT_BYTES // 2**20} MiB"
        if disk_filled.done():
            fault, error = Fault.OVER_LIMIT, disk_filled.result()
        await process.stop()
        await start.end_the_rest()
        await asyncio.wait([stdout.closed, stderr.closed], timeout=1)
    if (code := process.exit.result()) and (exceeded := start.exceeded_limit()):
        fault, error = Fault.OVER_LIMIT, exceeded
    error = error or (describe_exit(code) if code != 0 else None)
    outcome = Outcome(code, fault=fault, error=error)
    outcome.stdout, outcome.stderr = bytes(stdout.data), stderr.data.decode(errors="replace")
    if fault != Fault.OVER_LIMIT:
        outcome.outage = _outage(room, start, process, ran_out_of_memory=machine.kills_for_memory() > kills)
    return outcome


def _outage(room: Room, start: Start, process: Process, ran_out_of_memory: bool) -> str | None:
    code, workspace = process.exit.result(), room.folders.workspace
    if code is None:
        return "its keeper process was killed"
    if process.was_frozen and not room.limits:  # in a sandbox it will have been the agent's own doing
        return "its process was frozen"
    if code in (-signal.SIGKILL, 128 + signal.SIGKILL) and ran_out_of_memory:
        return "the machine ran out of memory, and killed it"
    written_to = [workspace, start.cwd] if code and not room.limits else [workspace]
    full = next(
        (each for each in written_to if machine.is_full(each, room.folders.root, room.folders.copied_from)), None
    )
    return f"the disk is full at {full}" if full else None


async def _until_disk_limit(room: Room) -> str:
    """Files are only counted once the whole disk has lost as much, since a large workspace is slow to walk."""
    if not room.limits:
        return await asyncio.Future()
    most, root = room.limits.disk_mb * 2**20, room.folders.root
    most_free = shutil.disk_usage(root).free
    while True:
        await asyncio.sleep(0.5)
        most_free = max(most_free, free := shutil.disk_usage(root).free)
        if most_free - free > most / 2 and await asyncio.to_thread(bytes_in, root) > most:
            return f"wrote over {room.limits.disk_mb} MB to the disk (isolation.disk_mb)"


async def _ends_in_time(endings: list[asyncio.Future[Any]], seconds: float, waited: Waited) -> bool:
    """Time is counted a tick at a time, so that a pause of the whole machine is not the agent's."""
    used, allowed = 0.0, seconds
    while used < allowed or used < (allowed := seconds + await waited()):
        began, tick = time.monotonic(), min(max(allowed - used, 0.05), 1)
        if (await asyncio.wait(endings, timeout=tick, return_when="FIRST_COMPLETED"))[0]:
            return True
        used += min(time.monotonic() - began, 2 * tick)
    return False
