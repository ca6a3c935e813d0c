"""The adapter that a run starts from. The learner and the engines must all compute with it what PEFT does."""

import filecmp
import json
import re
from pathlib import Path

from lightning_rl.config import Settings
from lightning_rl.errors import InputError
from lightning_rl.records import Json
from lightning_rl.store import directory
from lightning_rl.system.logs import log
from lightning_rl.system.tensor_files import START_ADAPTER, damage, tensor_names
from lightning_rl.versions.catalogue import ADAPTER_FILES

_UNSERVED = (
    *("modules_to_save", "trainable_token_indices", "use_dora", "lora_bias", "rank_pattern", "alpha_pattern"),
    *("layer_replication", "alora_invocation_tokens", "target_parameters", "use_qalora", "arrow_config"),
)
_CHANGES_THE_MODEL = re.compile("pissa|olora|corda|loftq|lora_ga")
_PLAIN_TENSOR = re.compile(r"(?!.*\blm_head\b).*\.lora_[AB]\.weight")


def with_rank_of_start(settings: Settings) -> Settings:
    """An adapter to start from decides the rank. A run that has begun goes on from its own copy."""
    if not (source := settings.learner.start_from):
        return settings
    if settings.run_dir and directory.has_begun(settings.run_dir):
        own = settings.run_dir / START_ADAPTER
        _, different, unreadable = filecmp.cmpfiles(source, own, ADAPTER_FILES, shallow=False)
        if different or (unreadable and source.exists()):
            log.warning(f"This run did not start from what is now in {source}. For one that does, change --run-dir.")
        if not own.is_dir():
            return settings
        source = own
    config = _checked_config(source)
    shape = {"lora_rank": config["r"], "lora_alpha": config["lora_alpha"]}
    return settings.model_copy(update={"learner": settings.learner.model_copy(update=shape)})


def _checked_config(folder: Path) -> Json:
    for name in ADAPTER_FILES:
        if problem := damage(folder / name):
            pickled = (folder / "adapter_model.bin").exists()
            raise InputError(
                f"learner.start_from must be a folder with a PEFT LoRA adapter in safetensors: {folder / name} "
                f"{problem}.{' Load adapter_model.bin with PEFT and save it again.' if pickled else ''}"
            )
    config = json.loads((folder / ADAPTER_FILES[0]).read_bytes())
    if not isinstance(config, dict) or not config.keys() >= {"r", "lora_alpha"}:
        config = {"peft_type": config.get("peft_type") if isinstance(config, dict) else None}
    usual = {"peft_type": "LORA", "bias": "none"}
    features = [name for name in usual if config.get(name, usual[name]) != usual[name]]
    features += [name for name in _UNSERVED if config.get(name)]
    features += ["init_lora_weights"] if _CHANGES_THE_MODEL.match(str(config.get("init_lora_weights"))) else []
    others = [name for name in tensor_names(folder / ADAPTER_FILES[1]) if not _PLAIN_TENSOR.fullmatch(name)]
    if features or others or "r" not in config:
        named = ", ".join([f"{name} = {json.dumps(config[name])}" for name in features] or others[:4] or ["no rank"])
        raise InputError(
            f"The adapter in {folder} has {named}, and engines serve only plain LoRA on the model's inner layers. "
            "Merge the adapter into the model first (PEFT's merge_and_unload), and give that as --model."
        )
    return config
