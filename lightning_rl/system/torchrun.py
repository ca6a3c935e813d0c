"""How torchrun starts a service's ranks, on one machine or on each of several."""

import contextlib
import os
import socket
import sys
from random import SystemRandom

from msgspec import Struct

LOOPBACK = "127.0.0.1"
COPIES_VARIABLE = "LIGHTNING_RL_COPIES"
"""On a node, the folder that holds copies of the run's files."""
_UNASSIGNED_PORTS = range(12_000, 20_000)
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
LOOPBACK_COLLECTIVES = dict.fromkeys(_INTERFACE_VARIABLES, "lo0" if sys.platform == "darwin" else "lo")


class Meeting(Struct, frozen=True):
    """Where the ranks of several machines find each other, and one machine's part in that."""

    machines: int
    place: int  # of this machine. The run's own is 0
    first_address: str
    port: int
    own_address: str


def free_port() -> int:
    """For a server that may take minutes to listen, so not one that the system would give to another meanwhile."""
    for port in SystemRandom().sample(_UNASSIGNED_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port
    raise OSError(f"No free port was found from {_UNASSIGNED_PORTS[0]} to {_UNASSIGNED_PORTS[-1]}. Close some servers.")


def _collectives_through(address: str) -> dict[str, str]:
    """gloo would go by the machine's name, which often stands for loopback. The user's own choice is kept."""
    import psutil

    names = [name for name, own in psutil.net_if_addrs().items() if any(each.address == address for each in own)]
    return {variable: name for name in names for variable in _INTERFACE_VARIABLES if variable not in os.environ}


def command(ranks: int, folder: str, meeting: Meeting | None) -> tuple[list[str], dict[str, str]]:
    """What follows `python -m`, up to the service's module, and the environment. `folder` is for scratch files."""
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, (os.cpu_count() or 1) // ranks))
    env = {"PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": threads}
    if meeting:
        flags = [f"--nnodes={meeting.machines}", f"--node-rank={meeting.place}", f"--local-addr={meeting.own_address}"]
        flags += [f"--master-addr={meeting.first_address}", f"--master-port={meeting.port}"]
        meeting_place, env = "env://", env | _collectives_through(meeting.own_address)
    else:  # through files, since torchrun's own meeting place listens on every interface
        flags = [f"--local-addr={LOOPBACK}", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
        flags += [f"--rdzv-endpoint={folder}/agents"]
        meeting_place = f"file://{folder}/ranks"
        env |= LOOPBACK_COLLECTIVES | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    program = ["torch.distributed.run", f"--nproc-per-node={ranks}", f"--log-dir={folder}", *flags]
    return [*program, "-m", "lightning_rl.learning.learner.ranks", meeting_place], env
