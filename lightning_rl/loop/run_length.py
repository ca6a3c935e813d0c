"""How long a run is by default, and how much of it may be imitation."""

import math
from dataclasses import dataclass

IMITATION_STEP_FACTOR = 12
"""A step of imitation has this many times `batch_size` tasks, since each costs far less than a group."""
PASSES, PASSES_OVER_FEW = 4, 10
FEWEST_EPISODES, MOST_EPISODES, MOST_CHARACTERS = 480, 2112, 300_000
"""The bounds on what a run of the default length imitates, which keep a first try short."""


@dataclass(frozen=True)
class RunLength:
    """What the length follows from."""

    tasks: int
    guided: int  # of those, how many have guidance from outside the run
    characters: float  # of such a task and its reference, on average
    batch_size: int

    @property
    def default_steps(self) -> int:
        """Enough for all of the imitation, and for one pass over the tasks that it leaves out, within bounds."""
        per_step = min(IMITATION_STEP_FACTOR * self.batch_size, self.guided)
        imitation = math.ceil(self._budget(self.guided, scale=1) / per_step) if per_step else 0
        one_pass = math.ceil((self.tasks - self.guided) / self.batch_size)
        return imitation + min(max(one_pass, 5 if imitation else 20), 100)

    def imitation_budget(self, steps: int, hopeless: int) -> int:
        """The guided episodes that a run of that many steps may imitate, once some guidance has proved useless."""
        return self._budget(self.guided - hopeless, scale=steps / self.default_steps)

    def _budget(self, tasks: int, scale: float) -> int:
        all_passes = max(PASSES * tasks, min(PASSES_OVER_FEW * tasks, FEWEST_EPISODES))
        affordable = min(MOST_EPISODES, max(FEWEST_EPISODES, MOST_CHARACTERS / max(self.characters, 1)))
        return min(all_passes, math.ceil(affordable * scale))
