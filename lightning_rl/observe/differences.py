"""Which settings set some runs apart."""

from collections.abc import Iterator
from typing import Any

from lightning_rl.records import Json

_PLUMBING = {
    *("run_dir", "directory", "store", "host", "port", "public_host", "gateways", "adapter_dir", "sinks", "keep_days"),
    *("runner.address", "methods.tensorboard", "methods.wandb"),
}
"""Where a run is kept and reached, which decides nothing about its result."""


def _dotted(settings: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if (name := prefix + key) not in _PLUMBING:
            yield from _dotted(value, f"{name}.") if isinstance(value, dict) else [(name, value)]


def differing_settings(settings_by_run: dict[str, Json]) -> dict[str, dict[str, Any]]:
    """Each run's value, by the dotted name of each setting on which the runs disagree. None where a run has none."""
    flat = {run: dict(_dotted(settings)) for run, settings in settings_by_run.items()}
    names = sorted({name for own in flat.values() for name in own})
    values = {name: {run: own.get(name) for run, own in flat.items()} for name in names}
    return {name: by_run for name, by_run in values.items() if not _are_equal(list(by_run.values()))}


def _are_equal(values: list[Any]) -> bool:
    return all(value == values[0] for value in values)
