"""The picture of a run's reward."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_rl.store.history import Evaluation, RunStatus, Step


def save(status: RunStatus, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    draw(status, figure.subplots())
    figure.savefig(path, dpi=120)


def draw(status: RunStatus, axes: Any) -> None:
    # A step's episodes were sampled before its update.
    series: list[tuple[Sequence[Step | Evaluation], int, dict[str, str]]] = [
        (status["steps"], 1, {"label": "training, sampled", "color": "#94a3b8", "marker": "."}),
        (status["evals"], 0, {"label": "held out", "color": "#2563eb", "marker": "o"}),
    ]
    for entries, lag, style in series:
        points = [entry for entry in entries if entry["reward"] is not None]
        axes.plot([point["step"] - lag for point in points], [point["reward"] for point in points], **style)
    axes.set(xlabel="steps trained", ylabel="mean reward")
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, loc="lower right")
