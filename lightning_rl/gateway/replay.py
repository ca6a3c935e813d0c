"""Answers a branch's calls from its parent's record, for as long as its requests are the parent's."""

from collections.abc import AsyncGenerator
from itertools import groupby

from lightning_rl.records import Call, Episode, Json, Skip


class Replay:
    """The parent's calls that a branch has yet to make. They match by content, as concurrent calls have no order."""

    def __init__(self, parent: Episode, point: int) -> None:
        delivered = (call for call in parent.calls if call.delivered)
        self._unmatched = [list(choices) for _, choices in groupby(delivered, lambda call: call.response_id)]
        self._point, self._forked = point, False
        self._fork = next((choices for choices in self._unmatched if choices[0].index >= point), None)

    def match(self, call: Call, choices: int) -> list[Call] | None:
        """The recorded choices that answer this call, or None if it is to be sampled. Notes on it which it is."""
        alike = (each for each in self._unmatched if each[0].request == call.request and len(each) == choices)
        found = next(alike, None)
        if found is None:
            if not self._forked:  # a clock or a random tool has changed the conversation
                self._unmatched = []
            return None
        self._unmatched.remove(found)
        original = found[0]
        if found is self._fork:
            self._forked, call.sibling_of = True, original.response_id
        if original.index >= self._point:
            return None
        call.replay_of, call.skipped = original.response_id, Skip.REPLAYED
        call.policy_version = original.policy_version
        call.sampling, call.constrained = original.sampling, original.constrained
        return found


async def recorded_reply(choices: list[Call], streamed: bool) -> AsyncGenerator[Json]:
    """As an engine would send it."""

    def choice(call: Call) -> Json:
        message = dict(call.response or {})
        if streamed and "tool_calls" in message:
            message["tool_calls"] = [each | {"index": place} for place, each in enumerate(message["tool_calls"])]
        entries: list[Json] = [
            {"token": f"token_id:{token}", "logprob": logprob, "bytes": None, "top_logprobs": []}
            for token, logprob in zip(call.response_ids, call.logprobs, strict=False)
        ]
        return {
            "index": call.choice,
            "delta" if streamed else "message": message,
            "finish_reason": call.finish_reason,
            "token_ids": call.response_ids,
            "logprobs": {"content": entries},
        }

    usage = {"prompt_tokens": choices[0].input_tokens, "completion_tokens": sum(each.output_tokens for each in choices)}
    yield {"choices": list(map(choice, choices)), "prompt_token_ids": choices[0].prompt_ids, "usage": usage}
