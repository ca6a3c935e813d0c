"""The benchmarks that need neither a model nor a peer run, at tiny sizes. What they measure is not judged here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks pin cores and read /proc")
def test_benchmarks_write_their_results_and_a_plot(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "gateway", "store", "--quick", "--only-ours", "--out", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    gateway, store = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("gateway", "store"))
    assert {"median", "least", "most"} <= gateway["measured"]["lightning-rl: calls/s"].keys()
    assert store["targets"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gateway.json", "performance.png", "store.json"]
