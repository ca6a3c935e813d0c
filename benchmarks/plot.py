"""One picture of every result in a folder: how far each figure is from its target."""

import json
from pathlib import Path

from benchmarks.harness import Target


def save(folder: Path, names: list[str]) -> None:
    from matplotlib.figure import Figure

    files = [file for name in names if (file := folder / f"{name}.json").exists()]
    targets = [Target(**target) for file in files for target in json.loads(file.read_text())["targets"]]
    if not targets:
        return
    figure = Figure(figsize=(10, 1 + 0.28 * len(targets)), layout="constrained")
    axes = figure.subplots()
    reached = [min(max(target.attainment, 1 / 4), 64) for target in targets]
    colours = ["#2a7ab0" if value >= 1 else "#d9822b" for value in reached]
    axes.barh([target.name for target in targets], [value - 1 for value in reached], 0.6, left=1, color=colours)
    for row, (target, value) in enumerate(zip(targets, reached, strict=True)):
        shown = f"{target.ratio:.3g}" if target.ratio else "not reached"
        label = f"  {shown} (target {'≤' if target.at_most else '≥'} {target.goal:.3g})"
        axes.text(max(value, 1), row, label, va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlim=(min(*reached, 1) / 1.3, max(*reached, 1) * 3), ylim=(len(targets) - 0.4, -0.6))
    axes.set_xlabel("Times better than the target (left of the line is a miss)")
    axes.tick_params(axis="y", labelsize=9, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(folder / "performance.png", dpi=100)
