"""The chooser of `train`: each new version is served, and held-out tasks only say how the run is doing."""

from collections.abc import Callable
from statistics import fmean

from lightning_rl.store.history import Evaluation
from lightning_rl.store.state import Progress, RunState
from lightning_rl.system.logs import BOLD, figure, log
from lightning_rl.versions import comparison, intervals
from lightning_rl.versions.chooser import Choice
from lightning_rl.versions.evaluation import Evaluator
from lightning_rl.versions.tally import Tally, interval_text


class Always:
    """Serves the latest version. It draws the held-out curve, and remembers which version did best on it."""

    def __init__(
        self, state: RunState, evaluator: Evaluator | None, is_due: Callable[[int], bool] = lambda _: True
    ) -> None:
        """`is_due` says after which steps to evaluate, besides the first that it meets."""
        self._state, self._evaluator, self._is_due = state, evaluator, is_due

    def choice(self) -> Choice:
        return Choice(served=(latest := self._state.latest_version), head=latest)

    def offer(self, version: int, parent: int) -> None:
        """It is the latest, so there is nothing to note."""

    async def consider(self) -> None:
        if not (self._evaluator and self._evaluator.tasks):
            return
        step = (self._state.progress or Progress()).step
        measured = {entry["step"] for entry in self._evaluator.comparable_results()}
        if (not measured or self._is_due(step)) and step not in measured:
            await self._evaluator.measure(self._state.latest_version, step, self._note_result, resumable=True)

    def _note_result(self, entry: Evaluation, tally: Tally) -> None:
        """Half of the tasks choose the best version, and the others report on it: its luck is not in its score."""
        assert self._evaluator
        result = f"{figure(entry['reward'])} on {tally.episodes} tasks{interval_text(entry['interval'])}"
        log.info(f"Held-out reward at step {entry['step']}: {result}{tally.troubles()}", extra=BOLD)
        ids, failure_reward = [task.id for task in self._evaluator.tasks], self._evaluator.failure_reward
        best, scores, rival = self._state.best_version, tally.scores, tally.scores
        if best and best["conditions"] == entry["conditions"]:
            rival = self._evaluator.known_scores().get(best["policy_version"]) or dict.fromkeys(ids, best["chosen_by"])
        choosing = [task for task in ids[::2] if task in rival]
        reporting = [task for task in ids[1::2] if task in scores]
        if choosing and reporting and comparison.is_no_worse(scores, rival, choosing, failure_reward):
            chosen_by, reported = (
                comparison.paired(scores, rival, half, failure_reward)[0] for half in (choosing, reporting)
            )
            self._state.best_version = {
                "step": entry["step"],
                "policy_version": entry["policy_version"],
                "conditions": entry["conditions"],
                "reward": fmean(reported),
                "interval": intervals.of_mean(reported),
                "chosen_by": fmean(chosen_by),
            }
