"""What each part of the check yields."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Finding:
    text: str
    passed: bool
    figures: dict[str, Any] = field(default_factory=dict)
