"""How the store grows with a conversation's length, and how reading it slows with the number of calls."""

import os
import random
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness import Options, Result, lightning, timed
from benchmarks.load import prose
from lightning_rl.records import Call, Episode, Phase, PolicyVersion, Reward, Status
from lightning_rl.store import Store, live
from lightning_rl.store.schema import MIGRATIONS

GROUPS, GROUP_SIZE, TURNS = 8, 8, 4
STEP_CALLS = GROUPS * GROUP_SIZE * TURNS


def conversation(rng: random.Random, episode_id: str, turns: int, opening: int, said: int) -> Iterator[Call]:
    """After a system prompt of `opening` tokens, the user and the model each add `said` tokens a turn."""
    messages, ids = [{"role": "system", "content": "word" * opening}], list(range(opening))
    for _ in range(turns):
        new = memoryview(rng.randbytes(4 * said)).cast("H").tolist()
        messages, ids = [*messages, {"role": "user", "content": prose(rng, said)}], ids + new[:said]
        reply = {"role": "assistant", "content": prose(rng, said)}
        yield Call(
            episode_id=episode_id,
            response_id=f"chatcmpl-{rng.getrandbits(128):032x}",
            messages=messages,
            response=reply,
            prompt_ids=ids,
            response_ids=new[said:],
            logprobs=[-rng.random()] * said,
            input_tokens=len(ids),
            output_tokens=said,
            policy_version=0,
            finish_reason="stop",
            ended=time.time(),
        )
        messages, ids = [*messages, reply], ids + new[said:]


def stored_bytes(folder: Path, episodes: int, turns: int) -> int:
    folder.mkdir()
    rng = random.Random(0)
    with closing(Store(folder, create=True)) as store:
        for _ in range(episodes):
            store.add_episode(episode := Episode(task_id="task", phase=Phase.TRAIN))
            for call in conversation(rng, episode.id, turns, opening=500, said=30):
                store.add_calls([call])
    return sum(file.stat().st_size for file in folder.iterdir())


def fill(folder: Path, calls: int) -> None:
    """A run of steps of 8 tasks x 8 episodes x 4 short calls, each step with its record and its version.

    Every other step's episodes are live, and an eighth of those never get a reward. The last step is yet to be trained.
    """
    folder.mkdir()
    rng, steps = random.Random(0), -(-calls // STEP_CALLS)
    with closing(Store(folder, create=True)) as store:
        store.state.versions.append(PolicyVersion(0))
        for step in range(1, steps + 1):
            phase = Phase.TRAIN if (steps - step) % 2 else Phase.LIVE
            with store.transaction():
                for place in range(GROUPS * GROUP_SIZE):
                    group, member = divmod(place, GROUP_SIZE)
                    task = f"{step}/{group}"
                    store.add_episode(episode := Episode(task_id=task, phase=phase, group_id=task, member=member))
                    for call in conversation(rng, episode.id, TURNS, opening=20, said=6):
                        store.add_calls([call])
                    store.end_episode(episode.id, Status.COMPLETED)
                    if phase == Phase.TRAIN or group or step == steps:
                        store.put_rewards(episode.id, [Reward(rng.random())])
                        if step < steps:
                            store.update_episode(episode.id, trained_step=step)
                if step < steps:
                    store.state.versions.append(PolicyVersion(step, {"policy": f"versions/{step}/adapter"}))
                    store.state.steps.append(_step_record(rng, step))


def filled(parent: Path, calls: int) -> Path:
    """Filling takes minutes, so a store is kept for as long as its format, and this file, stay the same."""
    folder = parent / f"store-{calls}"
    stamp, wanted = folder / "made-by", repr(MIGRATIONS) + Path(__file__).read_text()
    if not stamp.exists() or stamp.read_text() != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        fill(folder, calls)
        stamp.write_text(wanted)
    return folder


def _step_record(rng: random.Random, step: int) -> dict[str, object]:
    counts = ("groups", "groups_with_signal", "episodes", "scored", "tokens_flat", "tokens_packed", "tokens_sampled")
    figures = ("reward", "logprob_gap", "drift", "entropy", "loss", "grad_norm", "learner_seconds", "seconds")
    return (
        {"step": step, "policy_version": step, "calls": {"recorded": STEP_CALLS, "trainable": STEP_CALLS}}
        | dict.fromkeys(counts, GROUPS)
        | {name: rng.random() for name in figures}
    )


def peak_megabytes(argv: list[str]) -> float:
    """The most that a command has resident. Linux starts that count anew at `exec`, unlike the one in `rusage`."""
    peak = 0
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = next((int(line.split()[1]) for line in lines if line.startswith("VmHWM")), peak)
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, argv)
    return peak / 1024


def readings(folder: Path, store: Store) -> dict[str, tuple[Callable[[], object], int]]:
    """What is timed, and how many times in a round."""
    step = len(store.state.steps.read())

    def train_batch() -> None:
        batch = [
            store.with_details(episode, {}) for group in range(GROUPS) for episode in store.group(f"{step}/{group}")
        ]
        assert sum(len(episode.calls) for episode in batch) == STEP_CALLS

    def live_batch() -> None:
        assert len(live.awaiting_step(store, limit=GROUPS * GROUP_SIZE, before=time.time())) == GROUPS * GROUP_SIZE

    status = partial(subprocess.run, lightning("status", folder), stdout=subprocess.DEVNULL, check=True)
    return {"status": (status, 1), "a batch for train": (train_batch, 9), "a batch of live episodes": (live_batch, 9)}


def run(options: Options) -> Result:
    result, (few, many) = Result(), options.size((20, 200), (4, 40))
    for turns in (few, many):
        size = stored_bytes(options.scratch / f"turns-{turns}", options.size(100, 10), turns)
        result.add(f"MB at {turns} turns", size / 2**20)
    result.compare("Store: bytes for ten times the turns", f"MB at {many} turns", f"MB at {few} turns", 12, True)

    few, many = options.size((100_000, 1_000_000), (500, 5000))
    folders = {calls: filled(options.size(options.out, options.scratch), calls) for calls in (few, many)}
    os.sync()
    with closing(Store(folders[few])) as small, closing(Store(folders[many])) as large:
        timings = {few: readings(folders[few], small), many: readings(folders[many], large)}
        for name in timings[few]:
            for calls in (few, many) * options.repeats:
                action, times = timings[calls][name]
                result.add(f"{name}, ms at {calls:,} calls", 1000 * median(timed(action) for _ in range(times)))
    for calls, folder in folders.items():
        peak = peak_megabytes(lightning("export", folder, "--format", "transitions"))
        result.add(f"export, MB at {calls:,} calls", peak)
    for name in [*(f"{name}, ms" for name in timings[few]), "export, MB"]:
        label = f"Store: {name} at ten times the calls"
        result.compare(label, f"{name} at {many:,} calls", f"{name} at {few:,} calls", 2, at_most=True)
    return result
