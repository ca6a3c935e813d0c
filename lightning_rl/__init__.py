"""Train the model behind an existing LLM agent with reinforcement learning, without changing the agent."""

from lightning_rl.commands.python_api.episodes import episode
from lightning_rl.commands.python_api.runs import evaluate, train, wrap
from lightning_rl.errors import InputError, RunError
from lightning_rl.hooks import hookimpl
from lightning_rl.records import (
    Advantages,
    Batch,
    Call,
    Episode,
    Feedback,
    Guidance,
    Plan,
    PromptChange,
    Reward,
    Span,
    Tokens,
)

__all__ = [
    "Advantages",
    "Batch",
    "Call",
    "Episode",
    "Feedback",
    "Guidance",
    "InputError",
    "Plan",
    "PromptChange",
    "Reward",
    "RunError",
    "Span",
    "Tokens",
    "episode",
    "evaluate",
    "hookimpl",
    "train",
    "wrap",
]
