"""The learner's process: one JSON request per line in, one JSON reply per line out."""

import gc
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoTokenizer

from lightning_rl.engines.template import TEMPLATE_FILE
from lightning_rl.learning.learner import ranks
from lightning_rl.learning.learner.calls import FULL_PACE, LearnerCalls, LearnerSpec, Pace, StepFigures
from lightning_rl.learning.learner.distillation import Teacher, have_same_tokens
from lightning_rl.learning.learner.encoding import encoded
from lightning_rl.learning.learner.learner import Learner
from lightning_rl.records import Json, PolicyVersion, Sample, Totals
from lightning_rl.system.service import Channel

PROBE_NOISES = (0.01, 0.02, 0.04, 0.06, 0.1, 0.2, 0.4)


class Requests(LearnerCalls):
    """Answers the loop's requests."""

    def __init__(self, spec: LearnerSpec) -> None:
        given = spec.settings
        planned = given.learner.model_copy(update={"token_budget": spec.token_budget or given.learner.token_budget})
        files = {"model": ranks.own_copy(str(given.model)), "loss": ranks.own_copy(given.loss)}
        self._settings = given.model_copy(update=files | {"learner": planned})
        self._run_dir, self._in_memory = Path(ranks.own_copy(spec.run_dir)), spec.in_memory
        if spec.gpu_share and torch.cuda.is_available():
            torch.cuda.set_per_process_memory_fraction(spec.gpu_share)
        self.learner = Learner(self._settings, self._run_dir, spec.version, self._in_memory)

    def step(
        self, samples: list[Sample], totals: Totals, number: int, pace: Pace = FULL_PACE
    ) -> tuple[PolicyVersion, StepFigures]:
        return self.learner.step(samples, totals, number, pace)

    def longest_call(self) -> int | None:
        return self.learner.longest_call

    def encode(self, examples: list[tuple[Json, Json]]) -> list[Sample]:
        template = (self._run_dir / TEMPLATE_FILE).read_text()
        return [encoded(self._tokenizer, template, example, **variables) for example, variables in examples]

    def imitate(self, samples: list[Sample], pace: Pace) -> float:
        return self.learner.imitate(samples, pace)[0].loss

    def imitation_loss(self, samples: list[Sample]) -> float:
        return self.learner.imitation_loss(samples)

    def save(self, number: int) -> PolicyVersion:
        return self.learner.save(number)

    def checkpoint(self) -> None:
        self.learner.checkpoint()

    def leave_device(self) -> None:
        gc.collect()
        self.learner.move_to(torch.device("cpu"))

    def take_device(self) -> None:
        self.learner.move_to(self.learner.policy.device)

    def take_teacher(self, model: str) -> bool:
        model = ranks.own_copy(model)
        if is_usable := have_same_tokens(model, str(self._settings.model)):
            self._teacher = Teacher(model, self.learner.policy.device, self.learner.policy.dtype)
        return is_usable

    def teachers_logprobs(self, samples: list[Sample]) -> list[list[float]]:
        return self.learner.read_by(self._teacher, samples)

    @cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._settings.model)

    def restore(self, version: PolicyVersion) -> None:
        del self.learner
        gc.collect()
        self.learner = Learner(self._settings, self._run_dir, version, self._in_memory)

    def score(self, sample: Sample, adapter: str | None = None) -> list[float]:
        role = self._settings.roles[0]
        if adapter is None:
            return self.learner.score(sample, None)
        with self.learner.policy.borrowing(role, self._run_dir / adapter):
            return self.learner.score(sample, role)

    def write_probe(self, sample: Sample, adapter: str) -> None:
        plain = self.score(sample)
        for noise in PROBE_NOISES:
            if ranks.is_first_on_machine():
                torch.manual_seed(self._settings.seed)  # so that every machine writes the same one
                self.learner.policy.save_adapter(self._settings.roles[0], self._run_dir / adapter, noise)
            ranks.gathered(None)
            moved = fmean(abs(a - b) for a, b in zip(plain, self.score(sample, adapter), strict=True))
            if ranks.gathered(moved)[0] > 0.5:
                return

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)


def main(channel: Channel, spec: LearnerSpec) -> None:
    requests = Requests(spec)
    channel.send(requests.learner.describe())
    for result in channel.results(requests):
        ranks.gathered(None)  # the answer means that every rank is done
        channel.send(result)
