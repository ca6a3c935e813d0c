"""What a run and a node say to each other."""

from importlib.metadata import version

from msgspec import Struct

from lightning_rl.system.torchrun import Meeting

VERSION = f"{version('lightning-rl')} (node protocol 1)"
HEARTBEAT_SECONDS = 20
"""Either side takes the other for lost when it has not answered a ping within half of this."""


class Welcome(Struct):
    """A node's first message to the run that has taken it."""

    lease: str  # names this run's routes
    folder: str  # where the run's files are put, each under its whole path on the run's machine
    gpus: dict[str, float]  # the GiB of each
    has_vllm: bool
    address: str  # at which the run reached it
    runs_address: str  # from which the run came


class RanksJob(Struct):
    """Some ranks of a learner."""

    name: str
    module: str
    gpus: list[str]
    ranks: int
    meeting: Meeting


class Ended(Struct):
    """A process on the node is gone."""

    name: str
    how: str
    failure: str  # with the end of its log
