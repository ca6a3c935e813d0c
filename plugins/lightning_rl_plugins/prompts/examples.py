"""Keeps each solved task as an example. A call is shown those whose questions are nearest to its own."""

from lightning_rl import Episode, PromptChange, hookimpl


@hookimpl(specname="prompt")
def examples(solved: list[Episode]) -> PromptChange:
    return PromptChange(examples=solved)
