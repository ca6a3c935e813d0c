"""The reward that the agent itself posted to AGL_EVENT_URL, as agents written for Agent Lightning do."""

from typing import Any

from lightning_rl import hookimpl
from lightning_rl.records import Span


@hookimpl(specname="reward")
def posted(spans: list[Span]) -> Any:
    events = [span for span in spans if span.name == "event reward"]
    return max(events, key=lambda span: span.started).attributes.get("value") if events else None
