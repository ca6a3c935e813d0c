"""Writes out a version's weights as an adapter, a merged model or a GGUF, and says how to serve them."""

import shlex
import shutil
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from lightning_rl.commands.gguf.folder import find_converter, write_gguf
from lightning_rl.commands.gguf.jinja import for_llama_cpp
from lightning_rl.config import Settings
from lightning_rl.engines.launch import lora_flags, model_flags
from lightning_rl.engines.template import TEMPLATE_FILE, takes_images
from lightning_rl.errors import InputError, suggest
from lightning_rl.records import NOT_THE_POLICYS
from lightning_rl.store import Store, queries
from lightning_rl.versions.catalogue import Versions


def write_model(store: Store, arguments: Namespace) -> None:
    settings, run_dir, out = Settings.model_validate(store.state.settings), arguments.run_dir, arguments.out
    if out is None or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise InputError(f"--format {arguments.format} needs --out, with a new or empty folder.")
    version = Versions(store, run_dir).get(arguments.policy_version)
    if not (version.adapters or version.weights):
        advice = "--format prompt gives what it adds to prompts." if version.prompt else ""
        raise InputError(f"Version {version.number} of {run_dir} is the base model: no step has changed it. {advice}")
    if version.prompt:
        print("These weights were trained with additions to the prompt, which --format prompt gives.", file=sys.stderr)
    if version.weights and arguments.format == "adapter":
        raise InputError(f"{run_dir} trained full weights, so it has no adapter. Use --format merged.")
    role = settings.role(arguments.agent) if arguments.agent or len(settings.roles) > 1 else settings.roles[0]
    if role is None:
        raise InputError(
            f"Name one of the trained agents with --agent. {suggest(arguments.agent or '', settings.train_agents)}"
        )
    adapter = run_dir / version.adapters[role] if version.adapters else None
    weights = run_dir / version.weights if version.weights else None
    template, out = (run_dir / TEMPLATE_FILE).read_text(), out.absolute()
    if arguments.format == "gguf":
        converter = find_converter()
        _check_loss_of_vision(store, settings, version.number)
        commands = _write_gguf(converter, settings, weights, adapter, template, out)
    else:
        if adapter and arguments.format == "adapter":
            served = _write_adapter(settings, adapter, template, out)
        else:
            served = _write_merged(settings, weights, adapter, template, out)
        flags = ["--host", "127.0.0.1", *model_flags(settings, out / TEMPLATE_FILE)]
        commands = [shlex.join(["vllm", "serve", *served, *flags])]
    print(
        f"Wrote version {version.number} to {out}. To serve it as the model `policy`, without lightning-rl:",
        file=sys.stderr,
    )
    print("\n".join(commands))


def _write_adapter(settings: Settings, adapter: Path, template: str, out: Path) -> list[str]:
    """Returns what vLLM is told to serve."""
    out.mkdir(parents=True, exist_ok=True)
    for file in adapter.iterdir():
        shutil.copyfile(file, out / file.name)  # without its mode
    (out / TEMPLATE_FILE).write_text(template)
    return [str(settings.model), *lora_flags(settings.learner.lora_rank), "--lora-modules", f"policy={out}"]


def _write_merged(
    settings: Settings, weights: Path | None, adapter: Path | None, template: str, out: Path
) -> list[str]:
    """Returns what vLLM is told to serve."""
    from lightning_rl.learning.learner.merge import write_merged

    write_merged(str(settings.model), weights, adapter, template, out)
    for file in out.glob("*.safetensors"):  # their library makes them private, whatever the umask
        shutil.copymode(out / TEMPLATE_FILE, file)
    return [str(out), "--served-model-name", "policy"]


def _check_loss_of_vision(store: Store, settings: Settings, version: int) -> None:
    """The converter keeps only the language model."""
    if not takes_images(str(settings.model)):
        return
    others = ", ".join(f"'{reason}'" for reason in NOT_THE_POLICYS)
    trained_images = f"""WITH RECURSIVE chain (node) AS (
            SELECT messages FROM calls JOIN episodes ON episodes.id = episode_id
            WHERE trained_step IS NOT NULL AND episodes.policy_version < :version
                AND coalesce(skipped, '') NOT IN ({others})
            UNION SELECT parent FROM nodes JOIN chain ON nodes.id = node)
        SELECT 1 FROM image_uses WHERE node IN (SELECT node FROM chain) LIMIT 1"""
    advice = "--format merged and --format adapter keep its vision."
    if queries.select(store, trained_images, version=version):
        raise InputError(
            f"Version {version} was trained on calls with images, and a GGUF would take text only. {advice}"
        )
    print(f"Warning: {settings.model} takes images, but this GGUF takes text only. {advice}", file=sys.stderr)


def _write_gguf(
    converter: str, settings: Settings, weights: Path | None, adapter: Path | None, template: str, out: Path
) -> list[str]:
    """Returns the commands that serve it. The merged model is made inside `out`, whose disk is meant for a model."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".merged-", dir=out) as merged:
        _write_merged(settings, weights, adapter, for_llama_cpp(template), Path(merged))
        return write_gguf(converter, Path(merged), settings, out)
