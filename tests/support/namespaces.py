"""Machines made of namespaces: each has its own loopback, its own address on one network, and files of its own."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile

from support import require
from support.command import eventually

KEY = "a-secret-of-the-cluster"


def _inside(pid, *argv):
    return ["nsenter", f"--target={pid}", "--net", *map(str, argv)]


class Network:
    """The first machine, 10.77.0.1, is the trainer's, and holds the bridge. Nothing here reaches the real network."""

    def __init__(self):
        can_unshare = shutil.which("ip") and not subprocess.run(["unshare", "--net", "--mount", "true"]).returncode
        require(can_unshare, "network namespaces: root, and iproute2")
        self._stack, self._holders = contextlib.ExitStack(), []
        self._new_namespace()
        self._ip(0, "link add bridge0 type bridge", "addr add 10.77.0.1/24 dev bridge0", "link set bridge0 up")
        self.trainer = _inside(self._holders[0].pid)

    def _new_namespace(self):
        holder = self._process(["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"], **_PIPES)
        holder.stdout.readline()
        self._holders.append(holder)

    def _process(self, argv, **options):
        process = self._stack.enter_context(subprocess.Popen(argv, **options))
        self._stack.callback(process.kill)
        return process

    def _ip(self, machine, *commands):
        argv = _inside(self._holders[machine].pid, "ip", "-batch", "-")
        subprocess.run(argv, input="\n".join(commands), text=True, check=True)

    def add_machine(self):
        self._new_namespace()
        place = len(self._holders) - 1
        cable = f"link add cable{place} type veth peer name eth0 netns {self._holders[place].pid}"
        self._ip(0, cable, f"link set cable{place} master bridge0 up")
        self._ip(place, f"addr add 10.77.0.{place + 1}/24 dev eth0", "link set eth0 up")
        return place

    def start_node(self, machine, hidden, env):
        """`lightning-rl node`, which sees the `hidden` folders as empty. It has its `url`, `log` and `folder`."""
        folder, host = self._stack.enter_context(tempfile.TemporaryDirectory()), f"10.77.0.{machine + 1}"
        hide = "".join(f"mount -t tmpfs none {each} && " for each in (*hidden, "/dev/shm"))
        node = [sys.executable, "-m", "lightning_rl", "node", "--host", host, "--directory", folder]
        argv = _inside(self._holders[machine].pid, "unshare", "--mount", "sh", "-c", hide + 'exec "$@"', "sh", *node)
        log = os.path.join(folder, "stderr")
        with open(log, "w") as stderr:
            process = self._process(argv, cwd=folder, env=env | {"LIGHTNING_RL_API_KEY": KEY}, stderr=stderr)
        eventually(lambda: "waits at" in _read(log))
        process.url, process.folder = f"http://{host}:8770", folder
        return process

    def pull_cable(self, machine):
        """Its packets vanish, and nobody is told."""
        self._ip(0, f"link set cable{machine} nomaster")

    def close(self):
        self._stack.close()


_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


def _read(path):
    with open(path) as file:
        return file.read()
