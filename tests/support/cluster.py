"""A Ray cluster of several nodes on loopback, in a process of its own."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile

import psutil

from lightning_rl.episodes.remote.cluster import ON_LOOPBACK, QUIET, without_dashboard


class Cluster:
    """`env` lets a run join it. Each node has room for two workers."""

    def __init__(self, env, nodes=2):
        self.env = QUIET | ON_LOOPBACK | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._folder = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
        own = env | self.env | {"RAY_TMPDIR": self._folder.name}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, "-P", __file__, str(nodes)], env=own, **pipes)
        self.address, self._raylets = json.loads(self._process.stdout.readline())
        self.env["RAY_TMPDIR"] = self._folder.name

    def processes(self, node):
        raylet = psutil.Process(self._raylets[node])
        return [raylet, *raylet.children(recursive=True)]

    def kill_node(self, node):
        """As a power cut would: its workers and their agents too."""
        _kill(self.processes(node))

    def close(self):
        _kill(psutil.Process(self._process.pid).children(recursive=True))
        self._process.kill()
        self._process.communicate()
        self._folder.cleanup()


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def listening(processes):
    """The addresses on which they accept connections."""
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            own = process.net_connections()
            found |= {each.laddr.ip.removeprefix("::ffff:") for each in own if each.status == psutil.CONN_LISTEN}
    return found


def main(count):
    from ray.cluster_utils import Cluster

    out, _ = os.fdopen(os.dup(1), "w"), os.dup2(2, 1)
    with without_dashboard():
        cluster = Cluster()
        sizes = {"num_cpus": 2, "object_store_memory": 80 * 2**20, "include_dashboard": False}
        nodes = [cluster.add_node(node_ip_address="127.0.0.1", **sizes) for _ in range(count)]
    raylets = [node.all_processes["raylet"][0].process.pid for node in nodes]
    print(json.dumps([cluster.address, raylets]), file=out, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(int(sys.argv[1]))
