"""Applies the redaction plugins to records, before they are stored or exported."""

from typing import Any

from msgspec.structs import replace

from lightning_rl.config import RewardSettings
from lightning_rl.hooks import Method
from lightning_rl.records import Call, Reward, Skip

_STRUCTURAL = ("role", "type", "id", "tool_call_id")


class Redactor:
    """The run's redaction plugins, applied one after another."""

    def __init__(self, settings: RewardSettings) -> None:
        self._plugins = [Method("redact", name, settings.methods) for name in settings.redaction]

    def __call__(self, value: Any) -> Any:
        """A copy of any JSON value, with its text redacted."""
        if not self._plugins:
            return value
        if isinstance(value, dict):
            return {
                key: item if key in _STRUCTURAL and isinstance(item, str) else self(item) for key, item in value.items()
            }
        if isinstance(value, list):
            return list(map(self, value))
        if not isinstance(value, str):
            return value
        for plugin in self._plugins:
            if not isinstance(value := plugin(text=value), str):
                raise TypeError(f"the redaction plugin {plugin.name!r} returned no text")
        return value

    def call(self, call: Call) -> None:
        """The ids spell the text, so they go with any of it."""
        parts = [call.messages, call.tools, call.response, call.error]
        if self._plugins and (redacted := self(parts)) != parts:
            call.messages, call.tools, call.response, call.error = redacted
            call.prompt_ids, call.response_ids, call.logprobs = [], [], []
            call.skipped = call.skipped or Skip.REDACTED

    def reward(self, reward: Reward) -> Reward:
        """A judge or a user may quote anything."""
        reason, comment, correction = self([reward.reason, reward.comment, reward.correction])
        return replace(reward, reason=reason, comment=comment, correction=correction)
