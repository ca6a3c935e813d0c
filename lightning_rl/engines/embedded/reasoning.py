"""Tells a reply's reasoning from the rest, in each family's way, under the name that vLLM has for it."""

from dataclasses import dataclass
from typing import Protocol


def settled(text: str, markers: list[str]) -> str:
    """The text without an ending that could be the start of a marker."""
    held = (
        size for marker in markers for size in range(1, min(len(marker), len(text) + 1)) if text.endswith(marker[:size])
    )
    return text[: len(text) - max(held, default=0)]


class Reasoning(Protocol):
    """How one family marks its reasoning."""

    @property
    def opening(self) -> str:
        """What it begins with, and what a prompt may therefore end with."""

    def is_markup(self, special_token: str) -> bool:
        """Whether `split` needs to see this token."""

    def split(self, text: str, final: bool) -> tuple[str, str]:
        """The reasoning and the rest, as far as they are certain. As the text grows, so do both."""


@dataclass(frozen=True)
class Tagged:
    """Reasoning comes first, between two tags."""

    opening: str
    closing: str

    def is_markup(self, special_token: str) -> bool:
        return self.opening.startswith(special_token) or special_token == self.closing

    def split(self, text: str, final: bool) -> tuple[str, str]:
        start = text.lstrip()  # GLM writes a line break first
        if not start.startswith(self.opening):
            return "", "" if not final and self.opening.startswith(start) else text
        reasoning, closed, rest = start.removeprefix(self.opening).partition(self.closing)
        return reasoning if closed or final else settled(reasoning, [self.closing]), rest


class Harmony:
    """gpt-oss writes a series of messages. Each has a header, which names its channel, and for a call the tool."""

    opening = "<|channel|>analysis<|message|>"

    def is_markup(self, special_token: str) -> bool:
        return special_token in ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")

    def split(self, text: str, final: bool) -> tuple[str, str]:
        """A call stays in the rest, with its header."""
        headers = ("<|channel|>", " to=")
        if not text.startswith(headers):  # as under a grammar, or after the start of a reply
            return "", "" if not final and any(each.startswith(text) for each in headers) else text
        reasoning = rest = ""
        for message in (text if final else settled(text, ["<|end|>"])).split("<|end|>"):
            header, has_body, body = message.removeprefix("<|start|>").partition("<|message|>")
            if has_body and " to=" in header:
                rest += f"<|start|>{header}<|message|>{body}"
            elif "<|channel|>analysis" in header:
                reasoning += body
            else:
                rest += body
        return reasoning, rest


THINK = Tagged("<think>", "</think>")
REASONINGS: dict[str, Reasoning] = {
    "qwen3": THINK,
    "deepseek_r1": THINK,
    "glm45": THINK,
    "mistral": Tagged("[THINK]", "[/THINK]"),
    "gemma4": Tagged("<|channel>thought\n", "<channel|>"),
    "openai_gptoss": Harmony(),
}
