"""The learner's process: one JSON request per line in, one JSON reply per line out."""

import gc
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
from transformers import AutoTokenizer

from lightning_rl.config import Settings
from lightning_rl.learning.learner import ranks
from lightning_rl.learning.learner.learner import Learner
from lightning_rl.records import Json, PolicyVersion, Sample, Totals
from lightning_rl.system.service import Channel

PROBE_NOISES = (0.01, 0.02, 0.04, 0.06, 0.1, 0.2, 0.4)


class Requests:
    """Each public method is a request that the trainer can make."""

    def __init__(self, settings: Settings, run_dir: Path, version: PolicyVersion) -> None:
        self._settings, self._run_dir = settings, run_dir
        self.learner = Learner(settings, run_dir, version)

    def step(self, samples: list[Json], totals: Json, number: int) -> Json:
        batch = msgspec.convert(samples, list[Sample]), msgspec.convert(totals, Totals)
        version, figures = self.learner.step(*batch, number)
        return {"version": version, "figures": figures}

    def restore(self, version: Json) -> None:
        """Goes back to an earlier version."""
        del self.learner
        gc.collect()
        self.learner = Learner(self._settings, self._run_dir, msgspec.convert(version, PolicyVersion))

    def score(self, sample: Json, adapter: str | None = None) -> list[float]:
        """Log-probabilities under the adapter in a folder, or under the model without any."""
        call, role = msgspec.convert(sample, Sample), self._settings.roles[0]
        if adapter is None:
            return self.learner.score(call, None)
        with self.learner.policy.borrowing(role, self._run_dir / adapter):
            return self.learner.score(call, role)

    def write_probe(self, sample: Json, adapter: str) -> None:
        """Writes an adapter that moves the sample's log-probabilities so far that ignoring it shows."""
        plain = self.score(sample)
        for noise in PROBE_NOISES:
            if not ranks.own():
                self.learner.policy.save_adapter(self._settings.roles[0], self._run_dir / adapter, noise)
            ranks.gathered(None)
            moved = fmean(abs(a - b) for a, b in zip(plain, self.score(sample, adapter), strict=True))
            if ranks.gathered(moved)[0] > 0.5:
                return

    def decode(self, ids: list[int]) -> str:
        return AutoTokenizer.from_pretrained(self._settings.model).decode(ids)


def main(channel: Channel, spec: dict[str, Any]) -> None:
    settings = Settings.model_validate(spec["settings"])
    requests = Requests(settings, Path(spec["run_dir"]), msgspec.convert(spec["version"], PolicyVersion))
    channel.send(requests.learner.describe())
    for request in map(msgspec.json.decode, channel.lines):
        result = getattr(requests, request["method"])(**request["arguments"])
        ranks.gathered(None)  # the answer means that every rank is done
        channel.send(result)
