"""Turns sampled text into an assistant's message, a delta at a time: stop strings, reasoning and tool calls."""

import json
from collections.abc import Callable

from lightning_rl.engines.embedded.reasoning import THINK, Reasoning, settled
from lightning_rl.records import Json
from lightning_rl.system.wire import new_call_id, tool_call

CallParser = Callable[[str], tuple[str, list[Json]]]
"""From the end of a reply to the text that remains of it and its calls, each with a `name` and `arguments`."""


class Reply:
    """Holds back whatever might yet turn out to be markup, so that the deltas add up to the whole message."""

    def __init__(
        self,
        stops: list[str],
        parse_calls: CallParser | None,
        opening: str,
        thinking: bool | None,
        reasoning: Reasoning = THINK,
        most_calls: int | None = None,
    ) -> None:
        """`opening` is the text that every call starts with. `thinking` is None for a model that never reasons,
        and True if the prompt has already opened the reasoning."""
        self._stops, self._parse_calls, self._opening = stops, parse_calls, opening
        self._most_calls = most_calls
        self._reasoning = None if thinking is None else reasoning
        self._lead = reasoning.opening if thinking else ""
        self._text = ""
        self._sent = {"reasoning": 0, "content": 0}
        self.stopped_by: str | None = None

    def add(self, text: str) -> None:
        seen = len(self._text)
        self._text += text
        found = [(self._text.find(stop, max(0, seen - len(stop))), stop) for stop in self._stops]
        if matches := [match for match in found if match[0] >= 0]:
            place, self.stopped_by = min(matches)
            self._text = self._text[:place]

    def delta(self, final: bool) -> Json:
        """What has become certain since the last delta."""
        text = self._lead + (self._text if final else settled(self._text, self._stops))
        reasoning, text = self._reasoning.split(text, final) if self._reasoning else ("", text)
        calls: list[Json] = []
        if self._parse_calls and final:
            text, calls = self._parse_calls(text)
        elif self._parse_calls:
            text = settled(text.partition(self._opening)[0], [self._opening]) if self._opening else ""

        delta: Json = {}
        for name, so_far in (("reasoning", reasoning), ("content", text)):
            if new := so_far[self._sent[name] :]:
                delta[name], self._sent[name] = new, len(so_far)
        if calls:
            delta["tool_calls"] = [_wire_call(place, call) for place, call in enumerate(calls[: self._most_calls])]
        return delta


def _wire_call(place: int, call: Json) -> Json:
    arguments = json.dumps(call.get("arguments", {}), ensure_ascii=False)
    return {"index": place} | tool_call(new_call_id(), call["name"], arguments)
