"""The learner's process: one JSON request per line in, one JSON reply per line out."""

import gc
from statistics import fmean

from transformers import AutoTokenizer

from lightning_rl.learning.learner import ranks
from lightning_rl.learning.learner.calls import LearnerCalls, LearnerSpec, StepFigures
from lightning_rl.learning.learner.learner import Learner
from lightning_rl.records import PolicyVersion, Sample, Totals
from lightning_rl.system.service import Channel

PROBE_NOISES = (0.01, 0.02, 0.04, 0.06, 0.1, 0.2, 0.4)


class Requests(LearnerCalls):
    """Answers the loop's requests."""

    def __init__(self, spec: LearnerSpec) -> None:
        self._settings, self._run_dir = spec.settings, spec.run_dir
        self.learner = Learner(spec.settings, spec.run_dir, spec.version)

    def step(self, samples: list[Sample], totals: Totals, number: int) -> tuple[PolicyVersion, StepFigures]:
        return self.learner.step(samples, totals, number)

    def restore(self, version: PolicyVersion) -> None:
        del self.learner
        gc.collect()
        self.learner = Learner(self._settings, self._run_dir, version)

    def score(self, sample: Sample, adapter: str | None = None) -> list[float]:
        role = self._settings.roles[0]
        if adapter is None:
            return self.learner.score(sample, None)
        with self.learner.policy.borrowing(role, self._run_dir / adapter):
            return self.learner.score(sample, role)

    def write_probe(self, sample: Sample, adapter: str) -> None:
        plain = self.score(sample)
        for noise in PROBE_NOISES:
            if not ranks.index():
                self.learner.policy.save_adapter(self._settings.roles[0], self._run_dir / adapter, noise)
            ranks.gathered(None)
            moved = fmean(abs(a - b) for a, b in zip(plain, self.score(sample, adapter), strict=True))
            if ranks.gathered(moved)[0] > 0.5:
                return

    def decode(self, ids: list[int]) -> str:
        return AutoTokenizer.from_pretrained(self._settings.model).decode(ids)


def main(channel: Channel, spec: LearnerSpec) -> None:
    requests = Requests(spec)
    channel.send(requests.learner.describe())
    for result in channel.results(requests):
        ranks.gathered(None)  # the answer means that every rank is done
        channel.send(result)
