"""Watches a training run for the ways of going on while learning nothing, and says so or stops it."""

from lightning_rl.config import Settings
from lightning_rl.episodes.reward_worker import RAISED
from lightning_rl.errors import RunError, suggest
from lightning_rl.hooks import Method
from lightning_rl.learning.credit import Credited
from lightning_rl.learning.preflight import MISSING_IDS, Findings
from lightning_rl.records import Call, Episode, Fault, Json, Skip, Status, Task
from lightning_rl.system.report import Report, what_happened
from lightning_rl.versions.evaluation import NO_CALLS, note_episode

BARREN_STEPS = 3
"""This many steps in a row without a trainable call end the run."""
BROKEN_REWARDS = 8


class Checks:
    def __init__(
        self, settings: Settings, report: Report, credit: Method, vocabulary: int, findings: list[Findings]
    ) -> None:
        self._settings, self._report, self._credit, self._vocabulary = settings, report, credit, vocabulary
        self.alarm = max((each.alarm for each in findings), default=0.1)
        self._tools_problem = next((each.tools_problem for each in findings if each.tools_problem), None)
        self._barren = self._seen = self._raised = 0

    def start(self, step: int, tasks: list[Task], held_out: list[Task]) -> None:
        settings = self._settings
        decoding = (
            f"at temperature {settings.evaluation.temperature:g}" if settings.evaluation.temperature else "greedily"
        )
        self._report.say(
            f"{f'Resuming after step {step}. ' if step else ''}Training on {len(tasks)} tasks at temperature "
            f"{settings.temperature:g}, whatever the agent asks for. "
            f"{len(held_out)} held-out tasks are decoded {decoding}."
        )
        if not held_out:
            self._report.warn("There are too few tasks to hold any out, so nothing is evaluated. Give --eval-tasks.")
        contents = [{task.content for task in side} for side in (tasks, held_out)]
        if shared := len(contents[0] & contents[1]):
            self._report.warn(f"{shared} held-out tasks are also training tasks, so the held-out score will flatter.")
        if settings.group_size == 1 and not self._credit.declares("NEEDS_NO_GROUPS"):
            self._report.warn(
                "A group of one has nothing to be compared with, so its advantage is 0. Raise --group-size."
            )

    def episode(self, episode: Episode) -> None:
        if any(call.skipped == Skip.NO_TOKEN_IDS for call in episode.calls):
            raise RunError(MISSING_IDS)
        if self._tools_problem and any(call.tools and call.skipped != Skip.HOSTED for call in episode.calls):
            raise RunError(self._tools_problem)
        note_episode(self._report, episode)
        self._seen += 1
        self._raised += (episode.error or "").startswith(RAISED)
        if self._seen == self._raised == BROKEN_REWARDS:
            raise RunError(f"In each of the first {BROKEN_REWARDS} episodes, {episode.error}")

    def first_episode(self, episode: Episode) -> None:
        if not episode.calls:
            crashed = episode.fault == Fault.NO_START or episode.status == Status.OUTAGE
            causes = "" if crashed and not episode.stderr.count("API") else f"\n{NO_CALLS}"
            raise RunError(
                f"The first episode made no model call that reached us, so the run stops here.\n"
                f"{what_happened(episode)}{causes}"
            )
        self._report.episode(episode)

    def in_vocabulary(self, call: Call) -> bool:
        ids = call.prompt_ids + call.response_ids
        return min(ids) >= 0 and max(ids) < self._vocabulary

    def batch(self, episodes: list[Episode]) -> list[int]:
        """Marks the calls with ids that the model does not have as skipped, and returns them."""
        calls = [call for episode in episodes for call in episode.calls]
        if not calls:
            raise RunError(f"No episode of this batch made a model call.\n{what_happened(episodes[0])}\n{NO_CALLS}")
        seen = {call.agent for call in calls if call.agent}
        for name in set(self._settings.train_agents) - seen:
            hint = suggest(name, seen) if seen else "No call names its agent: send the header x-lightning-agent."
            self._report.warn(
                f"--train-agents names {name!r}, but no such agent called in this batch. {hint}", once=f"agent {name}"
            )
        unknown = [call for call in calls if call.skipped is None and not self.in_vocabulary(call)]
        for call in unknown:
            call.skipped = Skip.OUT_OF_VOCABULARY
        return [call.id for call in unknown]

    def step(self, record: Json, credited: Credited, episodes: list[Episode]) -> None:
        report, calls = self._report, record["calls"]
        self._barren = 0 if calls["trainable"] or Skip.NOT_SELECTED in calls["skipped"] else self._barren + 1
        if self._barren >= min(BARREN_STEPS, self._settings.steps) and not self._settings.learn:
            reasons = ", ".join(f"{count} {reason}" for reason, count in calls["skipped"].items())
            example = next((f"\n{what_happened(episode)}" for episode in episodes if episode.error), "")
            raise RunError(
                f"No call could be trained on for {self._barren} steps. In the last, skipped: {reasons}.{example}"
            )
        unmeasured = record["logprob_gap"] is None and record["drift"] is None
        if record["staleness"] and record["tokens_packed"] and unmeasured:
            report.warn("  Every call is under a grammar, so none is corrected for its staleness.", once="grammar")
        if credited.ignored_call_rewards:
            report.warn(
                f"  The credit method {self._credit.name!r} ignores rewards given to single calls. "
                "`discounted` uses them.",
                once="call rewards",
            )
        if self._settings.branches and not record["branches"] and not self._settings.learn:
            report.warn("  No episode had a trainable call after its first, so none branched.", once="branches")
