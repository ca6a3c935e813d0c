"""The replies that feedback says would have been right."""

from msgspec.structs import replace

from lightning_rl.records import Call, Episode, Reward
from lightning_rl.system.wire import given_reply, tool_call


def corrected_calls(episode: Episode) -> list[Call]:
    """Each corrected call, in order, with its correction for a reply. That is no sample, so it can only be imitated."""
    corrected: dict[int, Call] = {}
    for reward in (each for each in episode.rewards if each.correction):
        if call := _target(episode, reward):
            reply = given_reply(reward.correction)
            uses = [
                tool_call(f"call_corrected_{place}", each["function"]["name"], each["function"]["arguments"])
                for place, each in enumerate(reply.get("tool_calls", []))
            ]
            response = {"role": "assistant", "content": reply["content"]} | ({"tool_calls": uses} if uses else {})
            unsampled = replace(call, response_ids=[], logprobs=[], guided=True, skipped=None)
            corrected[call.index] = replace(unsampled, response=response, finish_reason="stop")
    return [corrected[index] for index in sorted(corrected)]


def as_corrected(episode: Episode) -> Episode | None:
    """The episode as it should have gone, up to its first correction, after which nothing is known."""
    if not (calls := corrected_calls(episode)):
        return None
    earlier = [call for call in episode.calls if call.index < calls[0].index]
    return replace(episode, calls=[*earlier, calls[0]], guide="correction")


def _target(episode: Episode, reward: Reward) -> Call | None:
    """The reply that the reward names, or else the last one of its agent, or of any."""
    replies = [call for call in episode.calls if call.delivered and not call.choice]
    if reward.response_id:
        return next((call for call in replies if call.response_id == reward.response_id), None)
    return next((call for call in reversed(replies) if not call.is_aside and reward.agent in (None, call.agent)), None)
