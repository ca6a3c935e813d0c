"""What `POST /v1/rewards` does, at a gateway and under `ui`."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from lightning_rl.gateway.attribution import MAX_NAME, checked_name
from lightning_rl.gateway.errors import ApiError, outage
from lightning_rl.records import MAX_REWARD, Episode, Json, Reward
from lightning_rl.store import Store
from lightning_rl.store.redaction import Redactor
from lightning_rl.system.wire import given_reply

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME)]
FindEpisode = Callable[[str], Episode | None]


class PostedReward(msgspec.Struct, forbid_unknown_fields=True):
    """A request's body."""

    value: Annotated[float, msgspec.Meta(ge=-MAX_REWARD, le=MAX_REWARD)]
    episode_id: str | None = None
    response_id: str | None = None
    name: _Name | None = None
    agent: _Name | None = None
    comment: str | None = None
    correction: str | Json | None = None

    def put(self, store: Store, episode: Episode, redact: Redactor) -> Json:
        """Stores it, and returns the reply's body."""
        reward = Reward(self.value, self.name or "reward", self.response_id, self.agent)
        words = {name: given for name in ("comment", "correction") if (given := getattr(self, name))}
        try:
            reward = redact.reward(msgspec.structs.replace(reward, **words))
        except Exception as error:
            raise outage(f"The reward could not be redacted, so it was not stored: {type(error).__name__}") from None
        store.add_episode(episode)  # its first call may still be under way
        store.put_rewards(episode.id, [reward])
        stored = {name: getattr(reward, name) for name in ("value", "response_id", "name", "agent", *words)}
        return stored | {"episode_id": episode.id}


def known_episode(episode_id: str, find: FindEpisode) -> Episode:
    if (episode := find(episode_id)) is None:
        raise ApiError(404, f"There is no episode with the id {episode_id!r}.")
    return episode


def read_reward(body: Json, in_path: str | None, store: Store, find: FindEpisode) -> tuple[PostedReward, Episode]:
    """The reward, and the episode that the body or else the request's path names for it."""
    try:
        posted = msgspec.convert(body, PostedReward)
    except msgspec.ValidationError as error:
        form = "a finite number as its `value`, a target, and text in any `comment` or `correction`"
        raise ApiError(400, f"A reward needs {form}: {error}.") from None
    try:
        given_reply(posted.correction)
    except ValueError as error:
        raise ApiError(400, f"The `correction` cannot be used: {error}.") from None
    episode_id = posted.episode_id or checked_name(in_path, "An episode's id")
    if posted.response_id:
        call = store.call(posted.response_id)
        if call is None or episode_id not in (None, call.episode_id):
            raise ApiError(404, f"There is no reply with the id {posted.response_id!r}.")
        episode_id = call.episode_id
    if not episode_id:
        raise ApiError(400, "A reward needs an `episode_id` or a `response_id`.")
    return posted, known_episode(episode_id, find)
