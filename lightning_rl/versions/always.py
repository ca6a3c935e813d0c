"""The chooser of `train`: each new version is served, and held-out tasks only say how the run is doing."""

from statistics import fmean

from lightning_rl.store.history import Evaluation
from lightning_rl.store.state import Progress, RunState, Scores
from lightning_rl.system.logs import BOLD, figure, log
from lightning_rl.versions import comparison, intervals
from lightning_rl.versions.chooser import Choice
from lightning_rl.versions.evaluation import Evaluator, spread


class Always:
    """Serves the latest version. It draws the held-out curve, and remembers which version did best on it."""

    def __init__(self, state: RunState, evaluator: Evaluator, every: int, last_step: int) -> None:
        self._state, self._evaluator, self._every, self._last_step = state, evaluator, every, last_step

    def choice(self) -> Choice:
        return Choice(served=(latest := self._state.latest_version), head=latest)

    def offer(self, version: int, parent: int) -> None:
        """It is the latest, so there is nothing to note."""

    async def consider(self) -> None:
        step = (self._state.progress or Progress()).step
        measured = {entry["step"] for entry in self._evaluator.comparable_results()}
        is_due = not measured or step >= self._last_step or (self._every and step % self._every == 0)
        if is_due and step not in measured and self._evaluator.tasks:
            entry, tally = await self._evaluator.measure(self._state.latest_version, step, resumable=True)
            self._note_best(entry, tally.scores)
            result = f"{figure(entry['reward'])} on {tally.episodes} tasks{spread(entry['interval'])}{tally.troubles()}"
            log.info(f"Held-out reward at step {step}: {result}", extra=BOLD)

    def _note_best(self, entry: Evaluation, scores: Scores) -> None:
        """Half of the tasks choose the best version, and the others report on it: its luck is not in its score."""
        choosing, reporting = ([task.id for task in self._evaluator.tasks[half::2]] for half in (0, 1))
        best, rival = self._state.best_version, scores
        if best and best["conditions"] == entry["conditions"]:
            known = self._evaluator.known_scores().get(best["policy_version"])
            rival = known or dict.fromkeys(choosing, best["chosen_by"])
        floor = comparison.floor(self._evaluator.failure_reward, scores, rival)
        choosing = [task for task in choosing if task in rival]
        reported = comparison.filled(scores, [task for task in reporting if task in scores], floor)
        if not (choosing and reported):
            return
        if (own := comparison.standing(scores, choosing, floor)) >= comparison.standing(rival, choosing, floor):
            self._state.best_version = {
                "step": entry["step"],
                "policy_version": entry["policy_version"],
                "conditions": entry["conditions"],
                "reward": fmean(reported),
                "interval": intervals.of_mean(reported),
                "chosen_by": own[0],
            }
