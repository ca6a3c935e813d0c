"""The task was solved before: the policy goes on from the first half of that episode, or else all of it is replayed."""

from lightning_rl import Episode, hookimpl
from lightning_rl.records import Guidance


@hookimpl(specname="guide")
def earlier(earlier: Episode | None) -> list[Guidance]:
    replies = [call.response for call in earlier.calls if call.response] if earlier else []
    return [Guidance(replies[:length]) for length in (len(replies) // 2, len(replies)) if length]
