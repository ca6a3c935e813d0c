"""What vLLM must be told about a family, which its config.json alone shows. It imports no torch."""

import json
from pathlib import Path

from lightning_rl.engines.template import model_folder
from lightning_rl.errors import InputError
from lightning_rl.records import Json
from lightning_rl.text import parse_json, read_text

BESIDE_EXPERTS = (
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"),
    *("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "in_proj_qkvz", "in_proj_ba", "in_proj", "out_proj"),
    *("gate_proj", "up_proj", "gate_up_proj", "down_proj"),
)
"""The layers that LoRA adapts in a mixture of experts, both in the learner and in vLLM."""


def has_experts(config: Json) -> bool:
    text = config.get("text_config") or config
    return any(text.get(name) for name in ("num_experts", "num_local_experts", "n_routed_experts"))


def vllm_flags(model: str, max_context: int | None) -> list[str]:
    """For a model whose config.json is on this machine, as it is once a run has its template."""
    if not ((folder := model_folder(model)) and (folder / "config.json").is_file()):
        return []
    config, flags = parse_json(read_text(folder / "config.json")), []
    if has_experts(config):  # or vLLM sets memory aside for an adapter on every expert
        flags += ["--lora-target-modules", *BESIDE_EXPERTS]
    if config.get("model_type", "").startswith(("mistral", "ministral", "mixtral")):
        # These come in Mistral's own format too, which vLLM prefers. It has no chat template, and other layer names.
        flags += ["--tokenizer-mode", "hf", "--config-format", "hf", "--load-format", "hf"]
        flags += ["--ignore-patterns", "consolidated*"]
    if config.get("model_type", "").startswith("glm"):
        flags += ["--tool-parser-plugin", str(Path(__file__).with_name("free_tool_calls.py"))]
    text = config.get("text_config") or config
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    short = text.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings") or 0
    if beta := rope.get("llama_4_scaling_beta"):  # Ministral's queries grow past that length. vLLM looks elsewhere.
        scaling = {"llama_4_scaling": {"beta": beta, "original_max_position_embeddings": short}}
        flags += ["--hf-overrides", json.dumps(scaling if text is config else {"text_config": scaling})]
    if max_context and max_context <= short and rope.get("long_factor") != rope.get("short_factor"):
        raise InputError(
            f"With a context of up to {short:,} tokens, vLLM would encode positions in {model} otherwise than the "
            f"learner does. Set --max-context above {short:,}, and cap replies with --max-tokens."
        )
    return flags
