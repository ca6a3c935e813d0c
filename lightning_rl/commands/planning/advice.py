"""Says whether a run can learn, as far as a trial can tell, and which flags would help."""

import math
from collections import Counter
from typing import NamedTuple

from lightning_rl.commands.planning.findings import Findings
from lightning_rl.commands.planning.trial import MOST_ROUNDS, NONSENSE, WEAK_SIGNAL
from lightning_rl.config import Settings
from lightning_rl.engines.memory import Estimate
from lightning_rl.observe.failures import cause_of

MANY = 0.25
"""The share of replies or episodes at which a limit that stops them is worth raising."""
WORTH_A_TRY = 0.001
"""Successes expected of a whole run. Tasks' chances span many powers of ten, so a few tasks seldom show the best."""


class Verdict(NamedTuple):
    """`will_learn` is None where the trial cannot tell."""

    will_learn: bool | None
    sentence: str


class Recommendation(NamedTuple):
    """Flags to add to the command, and why."""

    flags: list[str]
    reason: str


def tells_answers_apart(found: Findings) -> bool | None:
    """None if every answer scored alike and low, since a right one may not have been among them."""
    guided = found.guided.episodes if found.guided else []
    episodes = found.attempts + found.nonsense + found.by_reference + guided
    if _accepts_nonsense(found) or found.is_mostly_noise:
        return False
    return len({found.score(each) for each in episodes if each.reward is not None and not each.fault}) > 1 or None


def _accepts_nonsense(found: Findings) -> bool:
    return found.passed(found.nonsense) == len(found.nonsense) and found.pass_rate == 1


def _usual_failure(found: Findings) -> str | None:
    """If most attempts have a fault, a line that quotes the commonest cause."""
    causes = [cause_of(each) or str(each.fault) for each in found.attempts if each.fault]
    if 2 * len(causes) <= len(found.attempts):
        return None
    ((kind, _),) = Counter(cause.partition(":")[0] for cause in causes).most_common(1)
    ((cause, _),) = Counter(cause for cause in causes if cause.partition(":")[0] == kind).most_common(1)
    return f"The agent failed in {len(causes)} of {len(found.attempts)} attempts, most often with: {cause}"


def verdict(found: Findings, settings: Settings) -> Verdict:
    will_learn, sentence = _by_failures_and_scores(found, settings)
    if (share := _cut_off(found, settings).by_the_agent) >= MANY:
        sentence += f"\nThe agent's own token limit cut off {share:.0%} of the replies. No flag can raise that one."
    return Verdict(will_learn, sentence)


class _CutOff(NamedTuple):
    """Shares of the replies."""

    by_us: float
    by_the_agent: float


def _cut_off(found: Findings, settings: Settings) -> _CutOff:
    """A call has the lower of the two limits. A reply that stopped short of it had filled the context."""
    calls = [call for episode in found.attempts for call in episode.calls]
    cut, ours = [call for call in calls if call.finish_reason == "length"], settings.max_tokens or math.inf
    by_us = sum(call.output_tokens >= ours for call in cut)
    by_the_agent = sum(call.sampling.get("max_tokens", ours) <= call.output_tokens < ours for call in cut)
    return _CutOff(by_us / len(calls), by_the_agent / len(calls))


def _by_failures_and_scores(found: Findings, settings: Settings) -> Verdict:
    """An untrained model can make a sound agent fail. Only an episode that passed shows that the agent is sound."""
    by_scores = _by_scores(found, settings)
    if not (failure := _usual_failure(found)):
        return by_scores
    if found.reference or (found.guided and found.guided.groups):
        blame = "It passes when it is given a right reply, so the model's replies are the likely cause."
    elif found.passed(found.attempts) or found.has_signal:
        blame = "Unless the model's replies cause that, mend it first."
    else:
        return Verdict(False, f"{failure}\nThis run will not learn until that is mended.")
    return Verdict(by_scores.will_learn, f"{failure}\n{blame} {by_scores.sentence}")


def _by_scores(found: Findings, settings: Settings) -> Verdict:
    tried, passed = len(found.attempts), found.passed(found.attempts)
    if all(each.reward is None for each in found.attempts):
        return Verdict(False, f"This run will not learn: the reward scored none of {tried} attempts.")
    if _accepts_nonsense(found) and not found.has_signal:
        return Verdict(False, f"This run will not learn: the reward passes anything, even the reply {NONSENSE!r}")
    if found.guided and found.imitation and found.imitation.has_changed and passed < tried:
        source = " and ".join(sorted({f"the {each.guide}" for each in found.guided.episodes}))
        how = f"{source} solved {len(found.guided.groups)} of {found.guided_tasks} tasks"
        return Verdict(True, f"This run will learn: {how}, and the policy passed {passed} of {tried} attempts.")
    if found.is_mostly_noise:
        noise = "its scores are mostly noise, since the same replies to a task score differently. Check the reward."
        if found.has_signal:
            return Verdict(None, f"This run may not learn: {noise}")
        return Verdict(False, f"This run will not learn: {noise}")
    if settings.improves_weights and found.has_signal:
        return _with_signal(found)
    if passed == tried:
        return Verdict(False, f"There is nothing to learn here: all {tried} attempts passed. Use harder tasks.")
    if settings.improves_prompt:
        if found.update and "prompt" in found.update.record and found.update.has_changed:
            return Verdict(True, f"The prompt will learn: {passed} of {tried} attempts passed, and a step added to it.")
        if not settings.improves_weights:
            outcome = f"{passed} of {tried} attempts passed, and a step found nothing to add"
            return Verdict(None if passed else False, f"The prompt {'may' if passed else 'will'} not learn: {outcome}.")
    return _without_signal(found, settings)


def _with_signal(found: Findings) -> Verdict:
    groups, with_signal = sum(len(each.groups) for each in found.sampled), sum(e.with_signal for e in found.sampled)
    pace = ", but slowly" if found.signal_share < WEAK_SIGNAL else ""
    sentence = f"Plain RL will learn{pace}: {with_signal} of {groups} groups had better and worse episodes."
    if found.greedy and found.passed(greedy := found.greedy.episodes) == len(greedy):
        sentence += (
            f" But all {len(greedy)} tasks passed when decoded as in an evaluation, so the held-out score may have "
            "little room to rise. If so, use harder tasks."
        )
    return Verdict(True, sentence)


def _without_signal(found: Findings, settings: Settings) -> Verdict:
    tried, passed = len(found.attempts), found.passed(found.attempts)
    skipped = Counter(call.skipped for episode in found.samples for call in episode.calls)
    if None not in skipped:
        reasons = ", ".join(f"{count} {reason}" for reason, count in skipped.items())
        return Verdict(False, f"Plain RL will not learn: no call could be trained on. Skipped: {reasons}.")
    if settings.group_size == 1:
        return Verdict(False, "Plain RL will not learn: a group of one has nothing to be compared with.")
    longer = " --seconds 300 tries more." if len(found.sampled) < MOST_ROUNDS else ""
    if passed:
        return Verdict(
            None, f"Plain RL may not learn: {passed} of {tried} attempts passed, but no group was mixed.{longer}"
        )
    odds = ""
    if found.chance is not None:  # other replies may be right too, so the true rate is no lower
        one_in = f"{1 / found.chance:,.0f}" if found.chance > 1e-9 else "over a billion"
        odds = f" On the tasks tried, the model would give the right reply once in {one_in} attempts."
        if found.chance * settings.steps * settings.batch_size * (settings.group_size or 1) >= WORTH_A_TRY:
            return Verdict(None, f"Plain RL may learn, after a slow start: none of {tried} attempts passed.{odds}")
    guidance = f" Its guidance solved none of {found.guided_tasks} tasks either." if found.guided else ""
    return Verdict(
        False,
        f"Plain RL will not learn: none of {tried} attempts passed, and no group had a better answer to prefer."
        f"{odds}{guidance} A trial this short can miss a rare success.{longer}",
    )


def recommendations(found: Findings, settings: Settings, memory: Estimate | None) -> list[Recommendation]:
    """The most useful first."""
    advice, is_stuck = list[Recommendation](), not verdict(found, settings).will_learn and found.pass_rate < 1
    is_scored = any(each.reward is not None for each in found.attempts)
    if found.is_mostly_noise:  # what passed did so by chance
        is_stuck = False
    elif found.reference:
        tried = f"{found.passed(found.by_reference)} of {len(found.by_reference)} tasks"
        reason = f"Given as the model's reply, that field passed the reward on {tried}."
        advice.append(Recommendation(["--reference", found.reference], reason))
    elif is_stuck and is_scored and not (settings.teacher or _usual_failure(found)):
        reason = "A stronger model can show it successes. So can --reference, if you give tasks their right replies."
        advice.append(Recommendation(["--teacher", "MODEL"], reason))
    if settings.improve == "weights" and memory and not memory.fits:
        advice.append(Recommendation(["--improve", "prompt"], "The learner may not fit, and a prompt needs none."))
    elif settings.improve == "weights" and is_stuck and found.passed(found.attempts):
        advice.append(Recommendation(["--improve", "prompt"], "It learns from single successes, as examples."))
    if settings.group_size == 1 and settings.improves_weights and not found.has_signal:
        advice.append(Recommendation(["--group-size", "8"], "A task's episodes are compared with each other."))
    return advice + _higher_limits(found, settings)


def _higher_limits(found: Findings, settings: Settings) -> list[Recommendation]:
    episodes, advice = found.attempts, []
    faults = Counter(str(episode.fault) for episode in episodes)
    limits = [
        ("--max-tokens", settings.max_tokens, _cut_off(found, settings).by_us, "of the replies were cut off"),
        (
            "--max-calls",
            settings.max_calls,
            faults["too_many_calls"] / len(episodes),
            "of the episodes ran out of calls",
        ),
        ("--timeout", settings.timeout, faults["timeout"] / len(episodes), "of the episodes ran out of time"),
    ]
    for flag, limit, share, what in limits:
        if limit and share >= MANY:
            advice.append(Recommendation([flag, f"{2 * limit:g}"], f"{share:.0%} {what} at {limit:g}."))
    return advice
