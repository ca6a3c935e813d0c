"""Runs the project from its checkout, without installing it. This file needs only the standard library."""

import os
import platform
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
CARRIED = [
    *("annotated-types", "googleapis-common-protos", "llguidance", "msgspec", "opentelemetry-api"),
    *("opentelemetry-proto", "opentelemetry-sdk", "opentelemetry-semantic-conventions", "orjson", "peft", "pluggy"),
    *("prometheus-client", "pydantic", "pydantic-core", "typing-extensions", "typing-inspection"),
    *("iniconfig", "pytest"),  # the check shares the tests' plain computations, whose package imports pytest
]
"""What a machine that was set up for torch and transformers is likely to lack."""
IMPORTED = [
    *("accelerate", "aiohttp", "google.protobuf", "google.rpc", "llguidance", "matplotlib", "msgspec"),
    *("opentelemetry.proto", "opentelemetry.sdk", "orjson", "peft", "pluggy", "prometheus_client", "psutil"),
    *("PIL", "pydantic", "pytest", "rich", "torch", "transformers", "uvloop"),
]
THIS_MACHINE = f"{sys.version_info.major}.{sys.version_info.minor}-{platform.machine()}"


def packages_for(machine: str) -> Path:
    """Some are compiled, so each Python and processor has a folder of its own."""
    return ROOT / "build/packages" / machine


def pack(machine: str) -> Path:
    """Downloads the `CARRIED` packages for a Linux machine that is named like 3.12-x86_64."""
    python, _, processor = machine.partition("-")
    systems = [f"--platform=manylinux{glibc}_{processor}" for glibc in ("2014", *(f"_2_{n}" for n in range(17, 32)))]
    shutil.rmtree(folder := packages_for(machine), ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "--only-binary=:all:"]
    wanted = [f"--python-version={python}", *systems, f"--constraint={ROOT / 'constraints.txt'}", *CARRIED]
    if subprocess.run([*pip, f"--target={folder}", *wanted], check=False).returncode:
        sys.exit(f"pip could not get the packages for {machine}. Its own message is above.")
    return folder


def use(scratch: Path) -> None:
    """Puts the checkout and any carried packages first, for this process and those that it starts."""
    _write_metadata(scratch / "site/lightning_rl-0.dist-info")
    folders = [scratch / "site", ROOT, ROOT / "plugins", ROOT / "adapters", packages_for(THIS_MACHINE)]
    first = [str(folder) for folder in folders if folder.is_dir()]
    sys.path[:0] = [*first, str(ROOT / "tests")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*first, os.environ.get("PYTHONPATH")]))
    if lacking := [name for name in IMPORTED if not _is_importable(name)]:
        print(
            f"{sys.executable} lacks {', '.join(lacking)}. Leave out CHECK_PYTHON, and the check sets itself up. "
            f"Without a network, run `python -m benchmarks.gpu_check --pack {THIS_MACHINE}` where there is one, "
            "and bring build/packages along. That holds only the small packages.",
            file=sys.stderr,
        )
        sys.exit(2)


def _is_importable(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ImportError:  # its parent is missing too
        return False


def _write_metadata(folder: Path) -> None:
    """What installing would write, and the core reads: the release, and the entry points that name the plugins."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    groups = [
        f"[{group}]\n" + "".join(f"{name} = {module}\n" for name, module in entries.items())
        for group, entries in project["entry-points"].items()
    ]
    (folder / "entry_points.txt").write_text("\n".join(groups))
