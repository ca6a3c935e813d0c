"""What is recorded about a step's episodes, for `status`, the dashboard and the diagnosis."""

from collections import Counter
from contextlib import suppress
from statistics import StatisticsError, correlation, fmean, median

from lightning_rl.learning.improver import own_attempts
from lightning_rl.records import Advantages, Batch, Episode, Skip
from lightning_rl.store.history import BatchFigures, Step
from lightning_rl.versions.tally import Tally


def of_batch(groups: list[list[Episode]], advantages: Advantages, skips: dict[int, Skip]) -> BatchFigures:
    guided, groups = sum(bool(group[0].guide) for group in groups), own_attempts(groups)
    episodes = [episode for group in groups for episode in group]
    calls = [call for episode in episodes for call in episode.calls]
    sampled = [call for call in calls if call.response_ids and not call.replay_of]
    logprobs = [value for call in sampled for value in call.logprobs]
    skipped = Counter(str(reason) for call in calls if (reason := call.skipped or skips.get(call.id)))
    flat = [values[0] for values in map(Batch.returns, groups) if len(set(values)) == 1]
    seconds = [episode.ended - episode.started for episode in episodes if episode.ended] or [0.0]
    return {
        # Branches begin where they were chosen to, so only roots say how good the policy is.
        **Tally().add([episode for episode in episodes if not episode.parent_id]).summary(),
        "guided": guided,
        "corrections": sum(bool(each.correction) for episode in episodes for each in episode.rewards),
        "groups": len(groups),
        "groups_with_signal": sum(_has_signal(group, advantages) for group in groups),
        "all_low": sum(value <= 0 for value in flat),
        "all_high": sum(value > 0 for value in flat),
        "branches": sum(bool(episode.parent_id) for episode in episodes),
        "diverged": sum(episode.diverged for episode in episodes),
        "calls": {"recorded": len(calls), "trainable": len(advantages), "skipped": skipped},
        "sampled_calls": len(sampled),
        "cut_off": sum(call.finish_reason == "length" for call in sampled),
        "reply_tokens": fmean(len(call.response_ids) for call in sampled) if sampled else None,
        # Estimated from the sampled tokens, since the learner never sees the groups that have collapsed.
        "entropy": -fmean(logprobs) if logprobs else None,
        "length_correlation": _length_correlation(groups),
        "tokens_sampled": sum(len(call.response_ids) for call in sampled),
        "episode_seconds": {"median": median(seconds), "longest": max(seconds)},
    }


def prompt_changes(step: Step) -> str:
    """For a step's line of progress."""
    if not (prompt := step.get("prompt")):
        return ""
    examples = f", {prompt['new_examples']:,} new examples, {prompt['examples']:,} in all" if prompt["examples"] else ""
    return examples + (", new instructions" if prompt["has_new_instructions"] else "") or ", nothing new for the prompt"


def _has_signal(group: list[Episode], advantages: Advantages) -> bool:
    """Some methods give advantages even where all the rewards are equal, but those prefer no episode to another."""
    outcomes = {frozenset((each.name, each.agent, each.value) for each in episode.rewards) for episode in group}
    moved = any(advantages.get(call.id) for episode in group for call in episode.calls)
    return moved and (len(outcomes) > 1 or len(group) == 1)


def _length_correlation(groups: list[list[Episode]]) -> float | None:
    """Of reward with sampled tokens, within groups."""
    rewards, lengths = list[float](), list[float]()
    for scored in ([episode for episode in group if episode.reward is not None] for group in groups):
        tokens = [sum(len(call.response_ids) for call in episode.calls) for episode in scored]
        for values, centred in ((Batch.returns(scored), rewards), (tokens, lengths)):
            centred += [value - fmean(values) for value in values]
    with suppress(StatisticsError, OverflowError):
        return correlation(rewards, lengths)
    return None
