"""Draws the reward curves of finished runs side by side.

python benchmarks/curves.py docs/curves.png runs/text_to_sql runs/text_to_sql_team runs/calculator runs/retrieval
"""

import sys
from contextlib import closing
from pathlib import Path

from matplotlib.figure import Figure

from lightning_rl.observe.plot import draw
from lightning_rl.store import Store


def main(out, *runs):
    figure = Figure(figsize=(3 * len(runs), 3), layout="constrained")
    for axes, run in zip(figure.subplots(1, len(runs), sharey=True, squeeze=False)[0], map(Path, runs), strict=True):
        with closing(Store(run)) as store:
            draw(store.status(), axes)
        axes.set(title=run.name, ylim=(0, 1.05))
        axes.label_outer()
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
