"""Moves a process into a sandbox that is already open, so that a fork of the fork server can run there.

It runs under the agent's own interpreter, so it uses the standard library only.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import resource
import socket
from typing import Any, NamedTuple

_NAMESPACES = ("net", "ipc", "uts", "pid", "mnt")
_NS_GET_USERNS = 0xB701
_CAPBSET_DROP, _NO_NEW_PRIVS, _CAPABILITY_VERSION = 24, 38, 0x20080522
_libc = ctypes.CDLL(None, use_errno=True)


class Entry(NamedTuple):
    """The way into a sandbox."""

    pid: int  # of a process that is inside
    cgroups: list[str]  # the files to which a process writes, to join them
    limits: dict[str, int]  # by their names in `resource`
    port: int | None  # on the sandbox's own loopback, where a listening socket is wanted


def _check(result: int, what: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def enter(fields: list[Any], handover: int | None) -> list[int]:
    """For the keeper. Only its next child is among the sandbox's processes, so nothing inside can see the keeper.

    Sends the listening socket on `handover`. Returns the open files of the cgroups, which are then out of sight.
    """
    entry = Entry(*fields)
    cgroups = [os.open(path, os.O_WRONLY) for path in entry.cgroups]
    namespaces = {name: os.open(f"/proc/{entry.pid}/ns/{name}", os.O_RDONLY) for name in (*_NAMESPACES, "user")}
    is_shared = os.path.samestat(os.fstat(namespaces["net"]), os.stat("/proc/self/ns/net"))
    # Without root, bubblewrap nests two user namespaces, of which the outer one owns all the others.
    owner = fcntl.ioctl(namespaces["mnt"], _NS_GET_USERNS)
    _check(_libc.setns(owner, 0), "entering the sandbox")
    for name in _NAMESPACES[is_shared:]:
        _check(_libc.setns(namespaces[name], 0), f"entering the sandbox's {name} namespace")
    if not os.path.sameopenfile(owner, namespaces["user"]):
        _check(_libc.setns(namespaces["user"], 0), "entering the sandbox's user namespace")
    for descriptor in (owner, *namespaces.values()):
        os.close(descriptor)
    if entry.port and handover is not None:
        with socket.socket(fileno=handover) as trainer, socket.create_server(("127.0.0.1", entry.port)) as listener:
            socket.send_fds(trainer, [b"+"], [listener.fileno()])
    return cgroups


def restrict(fields: list[Any], cgroups: list[int]) -> None:
    """For that child: it takes on the limits, and gives up for good the rights that entering gave it."""
    for descriptor in cgroups:
        os.write(descriptor, b"0")
        os.close(descriptor)
    for name, most in Entry(*fields).limits.items():
        kind = getattr(resource, name)
        hard = resource.getrlimit(kind)[1]
        most = most if hard == resource.RLIM_INFINITY else min(most, hard)
        resource.setrlimit(kind, (most, most))
    with open("/proc/sys/kernel/cap_last_cap") as last:
        for capability in range(int(last.read()) + 1):
            _check(_libc.prctl(_CAPBSET_DROP, capability, 0, 0, 0), "dropping a capability")
    _check(_libc.prctl(_NO_NEW_PRIVS, 1, 0, 0, 0), "refusing new privileges")
    header, none = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    _check(_libc.capset(header, none), "dropping capabilities")
