"""The picture of a run's reward."""

from pathlib import Path
from typing import Any

from lightning_rl.records import Json


def save(status: Json, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    draw(status, figure.subplots())
    figure.savefig(path, dpi=120)


def draw(status: Json, axes: Any) -> None:
    # A step's episodes were sampled before its update.
    series = [("steps", 1, "training, sampled", "#94a3b8", "."), ("evals", 0, "held out", "#2563eb", "o")]
    for key, lag, label, colour, marker in series:
        points = [entry for entry in status[key] if entry["reward"] is not None]
        axes.plot(
            [p["step"] - lag for p in points], [p["reward"] for p in points], label=label, color=colour, marker=marker
        )
    axes.set(xlabel="steps trained", ylabel="mean reward")
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, loc="lower right")
