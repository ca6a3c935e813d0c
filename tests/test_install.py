"""Installs the project outside the checkout. Its dependencies come from this environment, less those of the extras."""

import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support import require

ROOT = Path(__file__).parents[1]


def run(*argv, cwd):
    result = subprocess.run(list(map(str, argv)), cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stderr


def plain_dependencies():
    found, wanted = {}, [Requirement("lightning-rl")]
    for requirement in wanted:
        package = distribution(requirement.name)
        if found.setdefault((package.name, *sorted(requirement.extras)), package) is package:
            needs = map(Requirement, package.requires or [])
            extras = ["", *requirement.extras]
            wanted += [n for n in needs if not n.marker or any(n.marker.evaluate({"extra": each}) for each in extras)]
    return list(found.values())[1:]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_init_and_train_work_from_a_plain_install(tmp_path, tiny_model, source):
    require(shutil.which("git"), "git")
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    target = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", target, cwd=tmp_path)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    for name in {file.parts[0] for package in plain_dependencies() for file in package.files} - {"..", "__pycache__"}:
        (site / name).symlink_to(Path(sysconfig.get_path("purelib"), name))

    command = tmp_path / "env/bin/lightning-rl"
    run(command, "init", "starter", cwd=tmp_path)
    quick = ["--model", tiny_model(), "--steps", 1, "--batch-size", 1, "--set", "evaluation.max_holdout=2"]
    assert "Held-out reward:" in run(command, "train", *quick, cwd=tmp_path / "starter")
