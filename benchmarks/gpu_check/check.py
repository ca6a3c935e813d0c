"""Runs the parts of the check. Each result is shown and saved as it comes, so a time limit loses only the rest."""

import json
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from benchmarks.gpu_check import gradients, speed, training
from benchmarks.gpu_check.finding import Finding


class Report:
    def __init__(self, file: Path, head: dict[str, Any]) -> None:
        self._file, self._head, self._began = file, head, time.monotonic()
        self.findings: list[dict[str, Any]] = []

    def add(self, part: str, find: Callable[[], Iterable[Finding]]) -> None:
        """A part that raises has failed, and the others still run."""
        try:
            for finding in find():
                self._note(part, finding)
        except Exception as error:
            trace = traceback.format_exc()
            print(trace, flush=True)
            self._note(part, Finding(f"stopped by {type(error).__name__}, as shown above", False, {"traceback": trace}))

    def _note(self, part: str, finding: Finding) -> None:
        seconds = round(time.monotonic() - self._began)
        print(f"{seconds:4} s  {'ok' if finding.passed else 'FAILED':6}  {part}: {finding.text}", flush=True)
        self.findings.append({"part": part, "at_second": seconds, **vars(finding)})
        self._file.write_text(json.dumps(self._head | {"findings": self.findings}, indent=1) + "\n")


def run(parts: list[str], scratch: Path, out: Path, toy: bool) -> bool:
    """Whether everything passed."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    toy = toy or device == "cpu"
    versions = {name: version(name) for name in ("torch", "transformers", "peft")}
    name = torch.cuda.get_device_name() if device == "cuda" else "No GPU that torch can use"
    print(f"{name}{', at toy sizes' * toy}.", ", ".join(map(" ".join, versions.items())), flush=True)
    out.mkdir(parents=True, exist_ok=True)
    head = {"device": name, "toy": toy, "hardware": harness.hardware(device), "versions": versions}
    report = Report(out / "gpu-check.json", head)

    # What is not timed runs side by side, since most of its time goes to importing and compiling.
    with ThreadPoolExecutor() as pool:
        if "training" in parts:
            training.prepare(scratch / "training")
            trained = pool.submit(training.run, scratch / "training", out / "training.log", device, toy)
        if "gradients" in parts:
            report.add("gradients", lambda: gradients.run(scratch, device, toy))
        if "training" in parts:
            report.add("training", trained.result)
    if "speed" in parts:
        report.add("speed", lambda: speed.run(scratch / "speed", device, toy))

    failures = sum(not finding["passed"] for finding in report.findings)
    print(f"{f'{failures} failed' if failures else 'All passed'}. The figures are in {out / 'gpu-check.json'}.")
    return not failures
