"""How long a run is by default, and how much of it may be imitation."""

import math
from dataclasses import dataclass

from lightning_rl.records import Task

IMITATION_STEP_FACTOR = 12
"""A step of imitation has this many times `batch_size` tasks, since each costs far less than a group."""
PASSES, PASSES_OVER_FEW = 4, 10
FEWEST_EPISODES, MOST_EPISODES, MOST_CHARACTERS = 480, 2112, 300_000
"""The bounds on what a run of the default length imitates, which keep a first try short."""
MOST_EXAMPLES, EXAMPLE_STEPS, OWN_STEPS = 10_000, 10, 20
"""The same for a prompt: guided examples, the steps that gather them, and the steps of the model's own attempts."""


@dataclass(frozen=True)
class RunLength:
    """What the length follows from."""

    tasks: int
    guided: int  # of those, how many have guidance from outside the run
    characters: float  # of such a task and its reference, on average
    batch_size: int

    waits_for_failure = True  # imitation goes on only while most attempts fail

    @property
    def per_step(self) -> int:
        """Guided episodes in a step of imitation."""
        return IMITATION_STEP_FACTOR * self.batch_size

    @property
    def default_steps(self) -> int:
        """Enough for all of the imitation, and for one pass over the tasks that it leaves out, within bounds."""
        per_step = min(self.per_step, self.guided)
        imitation = math.ceil(self._budget(self.guided, scale=1) / per_step) if per_step else 0
        one_pass = math.ceil((self.tasks - self.guided) / self.batch_size)
        return imitation + min(max(one_pass, 5 if imitation else 20), 100)

    def imitation_budget(self, steps: int, hopeless: int) -> int:
        """The guided episodes that a run of that many steps may imitate, once some guidance has proved useless."""
        return self._budget(self.guided - hopeless, scale=steps / self.default_steps)

    def worth_attempting(self, tasks: list[Task], guided: list[Task]) -> list[Task]:
        """In ordinary steps."""
        return tasks

    def _budget(self, tasks: int, scale: float) -> int:
        all_passes = max(PASSES * tasks, min(PASSES_OVER_FEW * tasks, FEWEST_EPISODES))
        affordable = min(MOST_EPISODES, max(FEWEST_EPISODES, MOST_CHARACTERS / max(self.characters, 1)))
        return min(all_passes, math.ceil(affordable * scale))


@dataclass(frozen=True)
class PromptRunLength(RunLength):
    """Where no weights are trained, a guided episode becomes an example, so each is needed once."""

    keeps_examples: bool
    writes_instructions: bool

    waits_for_failure = False  # a reference costs no call, and helps a model that is mostly right too

    @property
    def per_step(self) -> int:
        return max(super().per_step, math.ceil(self._budget(self.guided, scale=1) / EXAMPLE_STEPS))

    @property
    def default_steps(self) -> int:
        """Those for the examples, and then the model's own attempts, if they have anything to add."""
        one_pass = math.ceil((self.tasks - self.guided) / self.batch_size)
        attempts = OWN_STEPS if self.writes_instructions else min(one_pass, OWN_STEPS)
        return math.ceil(self._budget(self.guided, scale=1) / self.per_step) + attempts

    def imitation_budget(self, steps: int, hopeless: int) -> int:
        return self._budget(self.guided, scale=max(1, steps / self.default_steps))

    def worth_attempting(self, tasks: list[Task], guided: list[Task]) -> list[Task]:
        have_examples = set() if self.writes_instructions else {task.id for task in guided}
        return [task for task in tasks if task.id not in have_examples] or tasks

    def _budget(self, tasks: int, scale: float) -> int:
        return min(tasks, math.ceil(MOST_EXAMPLES * scale)) if self.keeps_examples else 0
