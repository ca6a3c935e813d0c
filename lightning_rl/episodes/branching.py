"""Chooses where a group's episodes branch, and checks afterwards that each branch got there."""

from random import Random
from statistics import fmean

from lightning_rl.config import BranchSettings
from lightning_rl.records import Call, Episode, Status


def branches(roots: list[Episode], settings: BranchSettings, random: Random) -> list[Episode]:
    """The episodes to run next, within the budget of `settings.branches`."""
    if not settings.branches:
        return []
    points = [(root, call) for root in roots for call in _forkable(root)]
    random.shuffle(points)
    uncertain = settings.branch_at == "uncertain"
    if uncertain:
        points.sort(key=lambda point: fmean(point[1].logprobs))
    chosen = [point for point in points for _ in range(settings.branch_width)]
    budget = settings.branches - settings.branches % settings.branch_width
    return [branch_of(root, call.index, uncertain) for root, call in chosen[:budget]]


def _forkable(root: Episode) -> list[Call]:
    """Not the first call, whose siblings are the other roots, nor a request for several choices."""
    if root.status == Status.OUTAGE or (root.error and not root.fault):
        return []
    several = {call.response_id for call in root.calls if call.choice}
    return [call for call in root.calls if call.skipped is None and call.response_id not in several and call.index]


def branch_of(parent: Episode, point: int, by_surprise: bool = False) -> Episode:
    return Episode(
        task_id=parent.task_id,
        phase=parent.phase,
        group_id=parent.group_id,
        policy_version=parent.policy_version,
        call_limit=parent.call_limit,
        parent_id=parent.id,
        branch_point=point,
        by_surprise=by_surprise,
    )


def diverged(branch: Episode, parent: Episode) -> bool:
    """Whether it failed to repeat the parent's calls up to its point, and then to ask the same policy the same."""
    point = branch.branch_point or 0
    record = [call for call in parent.calls if call.delivered]
    to_replay = {call.response_id for call in record if call.index < point}
    if to_replay != {call.replay_of for call in branch.calls if call.replay_of is not None}:
        return True
    original = next((call for call in record if call.index >= point), None)
    fresh = [call for call in branch.calls if call.delivered and not call.replay_of]
    if original is None:
        return bool(fresh)
    return not any(
        (call.sibling_of, call.policy_version) == (original.response_id, original.policy_version) for call in fresh
    )
