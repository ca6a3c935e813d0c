"""A comparison of runs, as the tables and sentences that a person reads."""

from typing import Any

from lightning_rl.records import Json
from lightning_rl.system.logs import brief, duration, figure
from lightning_rl.text import as_text, printable

LISTED_TASKS, WIDEST_SETTING = 8, 40


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _score_cells(run: Json, is_first: bool) -> list[str]:
    if not (paired := run["difference"]):
        return ["", "", "", "", ""] if is_first else ["0", "-", "-", "-", "-"]
    bounds = "{:+.3f} to {:+.3f}".format(*paired["interval"]) if paired["interval"] else "-"
    return [str(paired["tasks"]), f"{paired['mean']:+.3f}", bounds, str(len(paired["won"])), str(len(paired["lost"]))]


def _cost_cells(run: Json) -> list[str]:
    each = run["per_episode"]
    episode = [f"{each['tokens']:,.0f}", f"${1000 * each['cost']:.2f}" if each["cost"] else "-"] if each else ["-", "-"]
    return [str(run["steps"]), duration(run["seconds"]), f"${run['cost']:.4f}" if run["cost"] else "-", *episode]


def _conclusion(run: Json, first: str) -> str:
    if not (paired := run["difference"]):
        return f"{run['name']} shares no scored task with {first}."
    low, high = paired["interval"] or (0, 0)
    verdict = "is better than" if low > 0 else "is worse than" if high < 0 else "cannot be told apart from"
    lines = [f"{run['name']} {verdict} {first}."]
    for kind in (kind for kind in ("won", "lost") if paired[kind]):
        more = f", and {left:,} more" if (left := len(paired[kind]) - LISTED_TASKS) > 0 else ""
        lines.append(f"  Tasks {kind}: {', '.join(brief(task, 40) for task in paired[kind][:LISTED_TASKS])}{more}")
    return "\n".join(lines)


def as_lines(result: Json) -> str:
    runs, paragraphs = result["runs"], list[str]()
    if runs:
        scores = [["run", "version", "reward", "paired", "difference", "95% interval", "won", "lost"]] + [
            [run["name"], str(run["policy_version"]), figure(run["reward"]), *_score_cells(run, run is runs[0])]
            for run in runs
        ]
        costs = [["run", "steps", "their time", "spent", "tokens an episode", "1,000 episodes"]]
        paragraphs += [_table(scores), _table(costs + [[run["name"], *_cost_cells(run)] for run in runs])]
    if settings := result["settings"]:
        rows = [["", *(run["name"] for run in runs)]]
        rows += [[name, *map(shortened, by_run.values())] for name, by_run in settings.items()]
        paragraphs.append(_table(rows if len(settings) > len(runs) else list(map(list, zip(*rows, strict=True)))))
    paragraphs.append("\n".join(_conclusion(run, runs[0]["name"]) for run in runs[1:]))
    paragraphs.append("\n".join(f"Warning: {warning}" for warning in result["warnings"]))
    return printable("\n\n".join(filter(None, paragraphs)))


def shortened(value: Any) -> str:
    """A setting's value. A long path is told from another by its end."""
    if isinstance(value, str) and value.startswith("/") and len(value) > WIDEST_SETTING:
        return f"...{value[3 - WIDEST_SETTING :]}"
    return "-" if value is None else brief(as_text(value), WIDEST_SETTING)
