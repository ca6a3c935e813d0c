"""Why a run is not learning: plain findings from its status, each with its evidence and the setting to try."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from math import hypot
from statistics import fmean, median
from typing import Any

from msgspec import Struct

from lightning_rl.observe import failures
from lightning_rl.observe.evaluations import comparable
from lightning_rl.observe.explanations import FAULTS, INEXACT, OTHER_SKIP, RUN_DOCTOR, SKIPS
from lightning_rl.observe.failures import Failures
from lightning_rl.records import NOT_THE_POLICYS, Phase, Skip
from lightning_rl.store import Store
from lightning_rl.store.history import Evaluation, RunStatus, Step

WINDOW = 5
"""A finding describes this many of the latest steps, so it goes away when its cause does."""
TREND = 1000
"""A trend is looked for in at most this many."""

_INTENDED = {*NOT_THE_POLICYS, Skip.NOT_SELECTED, Skip.REPLAYED, Skip.IMPORTED, Skip.SHOWN_EXAMPLES}
_UNREAD = (Skip.NOT_TEXT, Skip.IMAGE_BY_URL)


class Finding(Struct, frozen=True):
    """One thing that keeps a run from learning."""

    name: str
    message: str
    evidence: str
    setting: str  # what to try
    episode_id: str | None = None  # one that shows it

    def __str__(self) -> str:
        stop = "" if self.message.endswith(".") else "."  # it may end in the agent's own words
        return f"{self.message}{stop} {self.evidence} {self.setting}"


def diagnose(store: Store) -> list[Finding]:
    """The run's findings. The work is bounded, however long the run."""
    status = store.status(recent=TREND)
    before_window = _values(status["steps"][:-WINDOW][-1:], "time")
    since = max([store.state.conditions.since, *before_window])  # a mended agent starts with a clean slate
    troubles = (failures.latest(store, phase, since) for phase in (Phase.TRAIN, Phase.EVAL))
    return findings(status, [each for each in troubles if each])


def findings(status: RunStatus, troubles: Sequence[Failures] = ()) -> list[Finding]:
    """A check whose figures an older run lacks finds nothing."""
    steps = status["steps"]
    found = [*_failing(troubles), *_skipped(status), *_dropping(status)]
    if rejection := _rejected(status):  # it is why there is no signal, and the usual advice is to add guidance
        return [*found, rejection]
    if steps:
        of_weights = (_no_signal, _cut_off, _entropy, _gap, _length, _slow, _diverged)
        for check in (_nothing_to_add, _cut_off, _slow) if _is_prompt_alone(steps[-1]) else of_weights:
            found += check(steps)
    return found + list(_overfit(steps, status["evals"]))


def _is_prompt_alone(step: Step) -> bool:
    return "prompt" in step and step["prompt"]["is_alone"]


def _values(steps: Sequence[Mapping[str, Any]], key: str) -> list[float]:
    return [step[key] for step in steps if step.get(key) is not None]


def _total(steps: list[Step], key: str) -> float:
    return sum(_values(steps, key))


def _ends(values: list[float]) -> tuple[float, float]:
    """The medians of the first few and of the last few. With too few to show a trend, they are equal."""
    count = min(WINDOW, len(values) // 3)
    return (median(values[:count]), median(values[-count:])) if count > 1 else (0.0, 0.0)


def _rose(rewards: list[float]) -> bool:
    """By more than they move from one step to the next, over enough steps to tell."""
    first, last = _ends(rewards)
    return len(rewards) >= 2 * WINDOW and last - first > fmean(abs(one - other) for one, other in pairwise(rewards))


def _during(steps: list[Step]) -> str:
    first, last = steps[0]["step"], steps[-1]["step"]
    return f"step {last}" if first == last else f"steps {first} to {last}"


def _failing(troubles: Sequence[Failures]) -> Iterator[Finding]:
    told = set()
    for each in troubles:
        if each.failed >= 0.25 * each.episodes and each.kind not in told:
            told.add(each.kind)
            (what, setting), whose = FAULTS[each.kind], "evaluated" if each.phase == Phase.EVAL else "training"
            others = f", and {each.failed - each.count:,} went wrong in other ways" if each.failed > each.count else ""
            yield Finding(
                f"failing_{each.kind}",
                f"{'All' if each.failed == each.episodes else 'Many'} {whose} episodes fail. {each.cause}",
                f"Of the latest {each.episodes:,}, {each.count:,} {what}{others}. Episode {each.episode_id} is one.",
                setting,
                each.episode_id,
            )


def _mostly_failed(step: Step) -> bool:
    return step.get("failed", 0) + step.get("timed_out", 0) > step["episodes"] / 2


def _skipped(status: RunStatus) -> Iterator[Finding]:
    steps = status["steps"][-WINDOW:]
    tallies = [step["calls"] for step in steps] or [status["calls"]]
    recorded, trainable = sum(each["recorded"] for each in tallies), sum(each["trainable"] for each in tallies)
    for reason, count in sum((Counter(each.get("skipped", {})) for each in tallies), Counter[str]()).most_common():
        if reason in _INTENDED:
            has_other_use = any(step.get("prompt") or step.get("corrections") for step in steps)
            matters = bool(steps) and not (trainable or has_other_use) and reason != Skip.NOT_SELECTED
        elif steps and _is_prompt_alone(steps[-1]) and reason in (*INEXACT, *_UNREAD, Skip.REDACTED):
            matters = False
        else:
            matters = reason in INEXACT or count >= 0.05 * recorded
        if matters:
            why, setting = SKIPS.get(reason, OTHER_SKIP)
            where = f" in {_during(steps)}" if steps else ""
            evidence = f"Of {recorded:,} calls{where}, {trainable:,} were trainable. Skipped: {count:,} {reason}."
            yield Finding(f"skipped_{reason}", f"Calls are not trained because they {why}.", evidence, setting)


def _rejected(status: RunStatus) -> Finding | None:
    """A step's own tally leaves out its guided calls."""
    steps, count = status["steps"], status["calls"].get("skipped", {}).get(Skip.REJECTED)
    if not (steps and count) or _total(steps, "guided") or _total(steps, "groups_with_signal"):
        return None
    why, setting = SKIPS[Skip.REJECTED]
    evidence = f"No step has had signal or a guided success. Skipped: {count:,} {Skip.REJECTED}."
    return Finding(f"skipped_{Skip.REJECTED}", f"Calls are not trained because they {why}.", evidence, setting)


def _dropping(status: RunStatus) -> Iterator[Finding]:
    """Live episodes without a trainable call never reach a step, so the steps cannot show them."""
    if counts := Counter(status.get("dropping") or {}):
        ((reason, count),) = counts.most_common(1)
        why, setting = SKIPS.get(reason, OTHER_SKIP)
        evidence = f"None of the last {counts.total():,} rewarded episodes could be used; {count:,} were {reason}."
        yield Finding("dropping", f"Learning has stopped, because the calls {why}.", evidence, setting)


def _diverged(steps: list[Step]) -> Iterator[Finding]:
    steps = steps[-WINDOW:]
    diverged, branches = _total(steps, "diverged"), _total(steps, "branches")
    if diverged > 0.1 * branches:
        yield Finding(
            "diverged",
            "Branches are wasted, because the agent does not repeat its requests.",
            f"In {_during(steps)}, {diverged:,} of {branches:,} branches left their parent's record.",
            "`lightning-rl replay` shows where. Take clocks, random results and paths out of the prompts.",
        )


def _no_signal(steps: list[Step]) -> Iterator[Finding]:
    full_marks = max([1.0, *_values(steps, "reward")])
    # Failures, outages and skipped calls take the signal away too, and have their own findings. Guidance needs none.
    steps = [
        step
        for step in steps[-WINDOW:]
        if not (step.get("outages") or step.get("guided") or _mostly_failed(step))
        and (step["calls"]["trainable"] or Skip.NOT_SELECTED in step["calls"]["skipped"])
    ]
    groups, signal, low, high = (_total(steps, key) for key in ("groups", "groups_with_signal", "all_low", "all_high"))
    if signal >= 0.1 * groups:
        return
    evidence = f"In {_during(steps)}, {signal} of {groups} groups had rewards that differed"
    evidence += f"; in {low} they were all 0 or less, and in {high} all above 0." if low or high else "."
    easier = "--reference, --teacher, partial credit or a larger --group-size, and check --answer and --reward"
    if _total(steps, "episodes") + _total(steps, "branches") == groups:
        name, cause, setting = "no_signal", "each group has one episode", "Raise --group-size."
    elif low > 2 * high:
        name, cause, setting = "all_fail", "a task's episodes all fail", f"Try {easier} against an episode."
    elif high > 2 * low and max(_values(steps, "reward"), default=0) >= 0.9 * full_marks:
        name, cause = "all_pass", "a task's episodes all pass"
        setting = "If there is more to learn, try harder tasks, a stricter --reward or a larger --group-size."
    else:
        name, cause = "no_signal", "a task's episodes all score the same"
        setting = f"If the scores are high, try harder tasks. If not, try a higher temperature, {easier}."
    yield Finding(name, f"No signal: {cause}, so there is nothing to prefer.", evidence, setting)


def _nothing_to_add(steps: list[Step]) -> Iterator[Finding]:
    changes = [step["prompt"] for step in steps if "prompt" in step]
    if not (_mostly_failed(steps[-1]) or any(each["new_examples"] or each["has_new_instructions"] for each in changes)):
        yield Finding(
            "nothing_to_add",
            "The prompt is as it was, because no episode has given an example or a lesson.",
            f"In {_during(steps)}, the best mean reward was {max(_values(steps, 'reward'), default=0):.3g}.",
            "Give right answers, by --reference, --teacher or corrections. If some were right, lower success_above.",
        )


def _cut_off(steps: list[Step]) -> Iterator[Finding]:
    steps = steps[-WINDOW:]
    cut, sampled = _total(steps, "cut_off"), _total(steps, "sampled_calls")
    if cut > 0.25 * sampled:
        yield Finding(
            "cut_off",
            "Replies end before the model has finished.",
            f"In {_during(steps)}, {cut:,} of {sampled:,} replies were cut off by a token limit.",
            "If right replies are that long, raise the lower of the agent's own limit and --max-tokens.",
        )


def _is_imitation(step: Step) -> bool:
    return bool(step.get("guided")) and step["episodes"] == step["groups"]


def _entropy(steps: list[Step]) -> Iterator[Finding]:
    """Entropy also falls when the tasks have been learnt, so it counts only while the reward is stuck.

    Imitation lowers it on purpose, so only the steps after the last of those count.
    """
    steps = list(takewhile(lambda step: not _is_imitation(step), reversed(steps)))[::-1]
    (early, late), rewards, recent = _ends(_values(steps, "entropy")), _values(steps, "reward"), steps[-WINDOW:]
    first, last = _ends(rewards)
    unsolved = _total(recent, "all_low") >= 0.25 * _total(recent, "groups")
    if late < 0.25 * early and (last <= first or (unsolved and last <= median(rewards[-2 * WINDOW :]))):
        yield Finding(
            "entropy_collapse",
            "Entropy has collapsed: the model has stopped exploring, and the reward has stopped rising.",
            f"Entropy went from {early:.2g} to {late:.2g} per token, and the reward from {first:.3g} to {last:.3g}.",
            "Try a lower learner.learning_rate, a higher temperature, or learner.kl = 0.01.",
        )


def _gap(steps: list[Step]) -> Iterator[Finding]:
    gaps, alarm = _values(steps, "logprob_gap"), steps[-1].get("gap_alarm") or 0.1
    early, late = _ends(gaps)
    if gaps and gaps[-1] > alarm:
        yield Finding(
            "gap",
            "The engine may have other weights or sampling than the learner.",
            f"The engine and the learner differ by {gaps[-1]:.2g} per token in log-probability, where rounding "
            f"explains {alarm:.2g} at most.",
            RUN_DOCTOR,
        )
    elif late > max(4 * early, alarm / 2):
        yield Finding(
            "gap_growing",
            "The engine and the learner are drifting apart.",
            f"Their gap in log-probability grew from {early:.2g} to {late:.2g} per token. The alarm is at {alarm:.2g}.",
            "Try a lower learner.learning_rate, or learner.kl = 0.01 with LoRA.",
        )


def _length(steps: list[Step]) -> Iterator[Finding]:
    correlations = _values(steps[-WINDOW:], "length_correlation")
    short, long = _ends([step["tokens_sampled"] / max(step["episodes"], 1) for step in steps])
    first, last = _ends(rewards := _values(steps, "reward"))
    if len(correlations) > 2 and fmean(correlations) > 0.7 and long > 1.3 * short and _rose(rewards):
        yield Finding(
            "length",
            "The reward is rising with length alone: the model may be learning to write more, not better.",
            f"Episodes grew from {short:,.0f} to {long:,.0f} sampled tokens as the reward went from {first:.3g} to "
            f"{last:.3g}. Within groups, the two correlate by {fmean(correlations):.2f}.",
            "Read the longest episodes, then tighten --reward, lower --max-tokens or set shaping = overlong.",
        )


def _overfit(steps: list[Step], evals: list[Evaluation]) -> Iterator[Finding]:
    scored = [
        (each["step"], each["reward"], (interval[1] - interval[0]) / 2)
        for each in comparable(evals)
        if each["reward"] is not None and (interval := each.get("interval"))
    ]
    if not scored:
        return
    best_step, best, best_margin = max(scored, key=lambda each: each[1])
    last_step, last, last_margin = scored[-1]
    since = [step for step in steps if best_step <= step["step"] <= last_step]
    before, after = _ends(rewards := _values(since, "reward"))
    if best - last > hypot(best_margin, last_margin) and _rose(rewards):
        yield Finding(
            "overfit",
            "The training reward is rising while the held-out reward falls.",
            f"From step {best_step} to step {last_step}, training went from {before:.3g} to {after:.3g}, and "
            f"held-out from {best:.3g} to {last:.3g}, which is more than chance explains.",
            "Try more varied --tasks, fewer --steps or learner.kl = 0.01, and look for a loophole in --reward.",
        )


def _slow(steps: list[Step]) -> Iterator[Finding]:
    steps = [step for step in steps[-WINDOW:] if step.get("episode_seconds")]
    lost = 0.0
    for step in steps:
        usual, longest = step["episode_seconds"]["median"], step["episode_seconds"]["longest"]
        if longest > max(4 * usual, 10):  # an asynchronous step may not have waited for it
            lost += max(0, min(longest, step["seconds"] - step["learner_seconds"]) - usual)
    if lost > 0.4 * _total(steps, "seconds"):
        worst = max((step["episode_seconds"] for step in steps), key=lambda each: each["longest"])
        yield Finding(
            "slow_episodes",
            "Steps spend their time waiting for a few slow episodes.",
            f"In {_during(steps)} that took up to {lost:,.0f} of {_total(steps, 'seconds'):,.0f} s. The longest "
            f"episode ran for {worst['longest']:,.0f} s, against a median of {worst['median']:,.1f} s.",
            "Raise --staleness, so that steps overtake them, or lower --timeout.",
        )
