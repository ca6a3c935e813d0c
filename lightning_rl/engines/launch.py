"""Decides which engine to start and on which GPUs, and writes vLLM's command line."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from lightning_rl.config import EngineSettings
from lightning_rl.engines.template import parsers
from lightning_rl.errors import InputError
from lightning_rl.system.torchrun import LOOPBACK_COLLECTIVES

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that --max-lora-rank takes."""
SHARE_IN_TURNS, SHARE_SIDE_BY_SIDE = 0.85, 0.4
"""vLLM's, of a GPU that the learner uses too."""
_NO_VLLM = "vLLM is not installed{}. Install this project's `vllm` extra, or --set vllm.command=PATH."


def gpus() -> dict[str, float]:
    """The GiB of each GPU that this process may use, by its CUDA name, found without importing torch."""
    if not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False)
    rows = [line.split(", ") for line in listing.stdout.splitlines() if listing.returncode == 0]
    sizes = {name: float(size) / 1024 if size.isdigit() else 0.0 for *names, size in rows for name in names}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(row[0] for row in rows))
    names = visible.replace(" ", "").split(",") if rows else []
    return {name: sizes.get(name, 0.0) for name in names if name not in ("", "-1")}


def _search_path(program: str) -> str:
    """PATH, with the program's own folder first."""
    return os.pathsep.join([str(Path(program).parent), *os.get_exec_path()])


def find_program(command: str) -> str | None:
    return shutil.which(command, path=_search_path(sys.executable))


def vllm_program(settings: EngineSettings) -> str | None:
    return find_program(settings.vllm.command)


class Machine(NamedTuple):
    """What a machine can offer."""

    gpus: list[str]
    has_vllm: bool


@dataclass(frozen=True)
class Share:
    """What runs on one machine."""

    replicas: list[list[str]]
    learner: list[str]
    ranks: int


@dataclass(frozen=True)
class Placement:
    """Which engines a run has, and which GPUs they and the learner use."""

    kind: str  # embedded, vllm, attached, or none
    replicas: list[list[str]]  # the GPUs of each server that we start; none on a CPU
    learner: list[str]
    nodes: list[Share] = field(default_factory=list)  # the fields above are about this machine
    takes_turns: bool = False  # vLLM and the learner each have the whole of their GPUs in turn

    @property
    def shared(self) -> bool:
        return any(gpu in self.learner for replica in self.replicas for gpu in replica)

    @property
    def starts_engines(self) -> bool:
        return bool(self.replicas or any(node.replicas for node in self.nodes))

    def vllm_share(self, settings: EngineSettings) -> float | None:
        """Of a GPU that the learner uses too."""
        if not (self.shared and self.kind == "vllm"):
            return None
        return settings.vllm.shared_memory_fraction or (SHARE_IN_TURNS if self.takes_turns else SHARE_SIDE_BY_SIDE)


def chosen_gpus(settings: EngineSettings, available: list[str]) -> list[str]:
    if settings.gpus == "0" and available:
        raise InputError("--gpus 0 would be no GPU. For the first write `0,`; for none, --set learner.device=cpu.")
    if settings.learner.device == "cpu" and settings.engine[0] != "vllm":
        return []
    if settings.gpus and "," in settings.gpus:
        chosen = settings.gpus.strip(",").split(",")
        enough = set(chosen) <= set(available)
    else:
        chosen = available[: int(settings.gpus)] if settings.gpus else available
        enough = int(settings.gpus or 0) <= len(available)
    if not enough:
        present = ", ".join(available) or "none"
        raise InputError(f"--gpus {settings.gpus} asks for more than this machine has: {present}.")
    return chosen


def _learners_gpus(settings: EngineSettings, available: list[str]) -> list[str]:
    """The last one for each rank."""
    chosen, ranks = chosen_gpus(settings, available), settings.learner.ranks
    if 0 < len(chosen) < ranks and settings.learner.device != "cpu":
        raise InputError(f"learner.ranks is {ranks}, but there are only {len(chosen)} GPUs to use.")
    return chosen[-ranks:]


def place(
    settings: EngineSettings,
    learns: bool,
    available: list[str],
    nodes: Sequence[Machine] = (),
    has_own_teacher: bool = False,
    serves: bool = True,
) -> Placement:
    """Servers take the GPUs that the learner leaves. With too few, they share this machine's."""
    chosen = chosen_gpus(settings, available)
    machines = [Machine(chosen, bool(vllm_program(settings))), *nodes]
    with_gpus = [machine for machine in machines if machine.gpus]
    kind = "none" if not serves else "attached" if settings.attached else settings.engine[0]
    starts_engines = kind not in ("none", "attached")
    if kind == "auto":
        kind = "vllm" if any(machine.has_vllm for machine in with_gpus) else "embedded"
    width = settings.vllm.tensor_parallel if kind == "vllm" else 1
    if nodes:
        here, *elsewhere = _shares(machines, settings.learner.ranks * learns, width, starts_engines)
    else:
        learner, elsewhere = _learners_gpus(settings, available) if learns else [], []
        left = _in_groups(chosen[: len(chosen) - len(learner)], width) if kind == "vllm" else []
        here = Share(left, learner, settings.learner.ranks)
    replicas = here.replicas
    if starts_engines and not any(share.replicas for share in (here, *elsewhere)):
        if width > max(len(chosen), 1):
            raise InputError(f"vllm.tensor_parallel is {width}, but there are only {len(chosen)} GPUs to use.")
        replicas = _in_groups(chosen if kind == "vllm" else chosen[:1], width) or [[]]
    serving = [replicas, *(share.replicas for share in elsewhere)]
    for where, machine, own in zip(["", *(f" on {url}" for url in settings.nodes)], machines, serving, strict=False):
        if own and kind == "vllm" and not machine.has_vllm:
            raise InputError(_NO_VLLM.format(where))
    placement = Placement(kind, replicas, here.learner, elsewhere)
    is_synchronous = not (settings.staleness or settings.learn)
    stays_loaded = settings.vllm.shared_memory_fraction or settings.learner.sharded or has_own_teacher
    stays_loaded = stays_loaded or settings.learner.device == "cpu"
    takes_turns = placement.shared and kind == "vllm" and is_synchronous and not stays_loaded
    return replace(placement, takes_turns=takes_turns)


def _in_groups(gpus: list[str], width: int) -> list[list[str]]:
    return [gpus[i : i + width] for i in range(0, len(gpus) - width + 1, width)]


def _shares(machines: list[Machine], ranks: int, width: int, serves: bool) -> list[Share]:
    """The learner fills the machines in their order. Where none has a GPU, each machine counts as one device."""
    on_cpus = not any(machine.gpus for machine in machines)
    devices = [1 if on_cpus else len(machine.gpus) for machine in machines]
    if ranks and not devices[0]:
        raise InputError("The learner's first rank runs here, where there is no GPU. Start the run on a node.")
    if ranks > sum(devices):
        kind = "machines without GPUs" if on_cpus else "GPUs"
        raise InputError(f"learner.ranks is {ranks}, but with --nodes there are only {sum(devices)} {kind} to use.")
    shares = []
    for machine, count in zip(machines, devices, strict=True):
        free = max(count - ranks, 0)
        replicas = [list[str]()] * free if on_cpus else _in_groups(machine.gpus[:free], width)
        shares.append(Share(replicas if serves else [], machine.gpus[free:], count - free))
        ranks -= count - free
    return shares


def gpu_environment(devices: list[str]) -> dict[str, str]:
    # nvidia-smi numbers GPUs by bus, and CUDA by speed unless told otherwise. The user's own numbers are CUDA's.
    order = {} if "CUDA_VISIBLE_DEVICES" in os.environ else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return order | {"CUDA_VISIBLE_DEVICES": ",".join(devices)}


def model_flags(settings: EngineSettings, template_file: Path) -> list[str]:
    """The flags with which vLLM reads and answers messages as the run does. The user's own come last, and so win."""
    tools, reasoning = parsers(template_file.read_text())
    variables = settings.chat_template_kwargs
    return [
        *("--generation-config", "vllm", "--max-model-len", str(settings.max_context or "auto")),
        *("--chat-template", str(template_file), "--chat-template-content-format", "string"),
        *(("--enable-auto-tool-choice", "--tool-call-parser", tools) if tools else ()),
        *(("--reasoning-parser", reasoning) if reasoning else ()),
        *(("--default-chat-template-kwargs", json.dumps(variables)) if variables else ()),
        *settings.vllm.args,
    ]


def lora_flags(rank: int) -> list[str]:
    return ["--enable-lora", "--max-lora-rank", str(next((each for each in _LORA_RANKS if each >= rank), rank))]


def vllm_command(
    settings: EngineSettings, placement: Placement, template_file: Path, port: int, served_name: str | None = None
) -> list[str]:
    flags = [
        *("--dtype", settings.dtype, "--logprobs-mode", "processed_logprobs"),
        *("--tensor-parallel-size", str(settings.vllm.tensor_parallel), "--enable-prefix-caching"),
        *("--allowed-origins", "[]", "--disable-uvicorn-access-log"),
    ]
    if settings.learner.weights == "lora":
        # Those that episodes still use, the newest, and one being loaded or tried.
        versions = (settings.learner.keep_versions if settings.learn else settings.staleness) + 2
        flags += [*lora_flags(settings.learner.lora_rank), "--max-loras", str(versions * len(settings.roles))]
    if share := placement.vllm_share(settings):
        flags += ["--gpu-memory-utilization", str(share), *["--enable-sleep-mode"] * placement.takes_turns]
    if served_name:
        flags += ["--served-model-name", served_name]
    flags += [*model_flags(settings, template_file), "--host", "127.0.0.1", "--port", str(port)]
    return [str(vllm_program(settings)), "serve", str(settings.model), *flags]


def vllm_environment(settings: EngineSettings, key: str, sleeps: bool = False) -> dict[str, str]:
    updates = "VLLM_SERVER_DEV_MODE" if settings.learner.weights == "full" else "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
    return {
        updates: "1",
        **({"VLLM_SERVER_DEV_MODE": "1"} if sleeps else {}),
        "VLLM_API_KEY": key,
        "VLLM_HOST_IP": "127.0.0.1",
        **LOOPBACK_COLLECTIVES,
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "PATH": _search_path(str(vllm_program(settings))),  # vLLM runs tools from its own environment, such as ninja
    }
