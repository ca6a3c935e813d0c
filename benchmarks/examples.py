"""What a bank of 100,000 solved examples adds to a call: a gateway with it beside one without, before one fixed engine.

The questions are generated: 5 to 30 words, drawn by Zipf's law from 20,000.
"""

import itertools
import random
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median, quantiles

from benchmarks import harness
from benchmarks.gateway import canned_engine
from benchmarks.harness import Options, Result, Target
from lightning_rl.records import Additions, Episode, Phase, PolicyVersion, Status
from lightning_rl.store import Store, directory, examples

WORDS = ["".join(letters) for letters in itertools.islice(itertools.product("abcdefgh", repeat=5), 20_000)]
FREQUENCIES = list(itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def _question(seeded: random.Random) -> str:
    return " ".join(seeded.choices(WORDS, cum_weights=FREQUENCIES, k=seeded.randint(5, 30)))


def _fill(run_dir: Path, count: int) -> None:
    seeded, bank = random.Random(0), []
    with directory.opened(run_dir) as store, store.transaction():
        for number in range(count):
            store.add_episode(episode := Episode(task_id=str(number), phase=Phase.TRAIN, status=Status.COMPLETED))
            turns = [
                {"role": "user", "content": _question(seeded)},
                {"role": "assistant", "content": _question(seeded)},
            ]
            about = {"agent": "", "scope": None, "question": turns[0]["content"], "opening": ""}
            bank.append(examples.Example(episode_id=episode.id, task_id=episode.task_id, turns=turns, **about))
        examples.add(store, bank, version=1)
        store.state.versions.append(PolicyVersion(0))
        store.state.versions.append(PolicyVersion(1, prompt=Additions(examples=count)))


def run(options: Options) -> Result:
    result, seeded, urls = Result(), random.Random(1), {}
    _fill(options.scratch / "with", options.size(100_000, 50))

    def call(side: str) -> float:
        body = {"model": "any", "messages": [{"role": "user", "content": _question(seeded)}]}
        return 1000 * harness.timed(lambda: harness.fetch(f"{urls[side]}/v1/chat/completions", body))

    with canned_engine(options.scratch) as engine, ExitStack() as stack:
        for side in ("without", "with"):
            port, _ = stack.enter_context(harness.serving(f"http://127.0.0.1:{engine}", options.scratch / side))
            urls[side] = f"http://127.0.0.1:{port}"
            result.add(f"{side} examples: the first call, ms", call(side))
        for _ in range(options.repeats):
            plain, added = zip(*((call("without"), call("with")) for _ in range(options.size(500, 5))), strict=True)
            result.add("without examples: ms a call", median(plain))
            result.add("with examples: ms a call", median(added))
            result.add("added, ms", median(added) - median(plain))
            result.add("added at the 99th percentile, ms", quantiles(added, n=100)[-1] - quantiles(plain, n=100)[-1])
    with closing(Store(options.scratch / "with")) as store:
        (last,) = store.latest_calls(1, 1)
    if not (last.shown and last.shown["examples"]):
        raise RuntimeError("The calls were given no examples.")
    result.targets.append(Target("Examples from 100,000: ms added to a call", result.median("added, ms"), 5, True))
    return result
