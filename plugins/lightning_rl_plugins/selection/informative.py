"""Keeps only the groups whose rewards differ, so that the loss is averaged over those alone."""

from lightning_rl import Batch, hookimpl


@hookimpl(specname="select")
def informative(batch: Batch) -> Batch:
    return Batch([group for group in batch.groups if len(set(batch.totals(group))) > 1])
