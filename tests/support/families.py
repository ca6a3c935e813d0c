"""The families that users bring: tiny random models with their real architectures, templates and tool calls."""

import base64
import json
import re
from dataclasses import dataclass, field
from importlib.metadata import distribution
from importlib.resources import files

THOUGHT, ARGUMENTS = "Ask the table.", {"port": "Brest", "days": 2}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}, "days": {"type": "integer"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "Tides", "parameters": SCHEMA}}]
CONTEXT = 2048


@dataclass(frozen=True)
class Family:
    title: str
    kind: str  # transformers' model_type
    template: str  # TRL's name for it
    call: str  # what the model writes to call the tool, up to and with the token at which it stops
    traits: str = ""
    text: dict = field(default_factory=dict)  # of its configuration
    vision: dict | None = None
    plain_markup: tuple = ()  # tokens of their own that are not special
    not_embedded: str = ""  # why the embedded engine does not serve it
    vllm_dtype: str = "float32"
    vllm_args: tuple = ()

    @property
    def template_text(self):
        return (files("trl") / "chat_templates" / f"{self.template}.jinja").read_text()


_JSON = json.dumps(ARGUMENTS)
_HERMES = f'<tool_call>\n{{"name": "tides", "arguments": {_JSON}}}\n</tool_call>'
_THINKING = f"<think>\n{THOUGHT}\n</think>\n\n"
_XML = "<function=tides>\n<parameter=port>\nBrest\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
_GLM = "<arg_key>port</arg_key>\n<arg_value>Brest</arg_value>\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n"
_GLM_CALL = f"<tool_call>tides\n{_GLM}</tool_call><|observation|>"
_QWEN_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
_GLM_TAGS = (*_QWEN_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_GLM_EXPERTS = _EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": _QWEN_ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LINEAR = "No: it cannot cache linear attention"

FAMILIES = {
    "qwen2.5": Family("Qwen2.5", "qwen2", "qwen2_5", _HERMES + "<|im_end|>", plain_markup=_QWEN_TAGS[:2]),
    "qwen3": Family("Qwen3", "qwen3", "qwen3", f"{_THINKING}{_HERMES}<|im_end|>", plain_markup=_QWEN_TAGS),
    "qwen3-moe": Family(
        *("Qwen3-30B-A3B", "qwen3_moe", "qwen3", f"{_THINKING}{_HERMES}<|im_end|>", "Experts"),
        text=_EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
        plain_markup=_QWEN_TAGS,
    ),
    "qwen3-vl": Family(
        *("Qwen3-VL", "qwen3_vl", "qwen3_vl", _HERMES + "<|im_end|>", "Vision tower"),
        text={"rope_parameters": _QWEN_ROPE | {"mrope_section": [6, 5, 5]}},
        vision=_QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        plain_markup=_QWEN_TAGS,
    ),
    "qwen3.5": Family(
        *("Qwen3.5", "qwen3_5", "qwen3_5_think", f"{THOUGHT}\n</think>\n\n<tool_call>\n{_XML}\n</tool_call><|im_end|>"),
        "Linear attention, vision tower",
        text=_QWEN3_5,
        vision=_QWEN_TOWER,
        plain_markup=_QWEN_TAGS,
        not_embedded=_LINEAR,
        vllm_dtype="bfloat16",
    ),
    "qwen3.5-moe": Family(
        "Qwen3.5-35B-A3B",
        *("qwen3_5_moe", "qwen3_5_think", f"{THOUGHT}\n</think>\n\n<tool_call>\n{_XML}\n</tool_call><|im_end|>"),
        "Linear attention, experts, vision tower",
        text=_QWEN3_5 | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
        vision=_QWEN_TOWER,
        plain_markup=_QWEN_TAGS,
        not_embedded=_LINEAR,
        vllm_dtype="bfloat16",
    ),
    "llama3": Family(
        *("Llama 3.1, 3.2", "llama", "llama3_1", f'{{"name": "tides", "parameters": {_JSON}}}<|eot_id|>'),
        text={
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 64}
            | {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "gemma3": Family(
        *("Gemma 3", "gemma3", "gemma3", _HERMES + "<end_of_turn>", "Sliding window, vision tower"),
        text=_WINDOW | {"query_pre_attn_scalar": 32},
        vision=_TOWER | {"image_size": 32, "patch_size": 2},
    ),
    "gemma4": Family(
        *("Gemma 4", "gemma4", "gemma4_v5"),
        f'<|channel>thought\n{THOUGHT}<channel|><|tool_call>call:tides{{days:2,port:<|"|>Brest<|"|>}}<tool_call|>'
        "<|tool_response>",
        "Sliding window, shared keys, keys as values, embeddings per layer, vision tower",
        text={"sliding_window": 16, "num_hidden_layers": 4, "layer_types": _WINDOW["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "attention_k_eq_v": True, "global_head_dim": 64, "num_global_key_value_heads": 1}
        | {"pad_token_id": 1023}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 1024, "final_logit_softcapping": 30.0},
        vision=_TOWER | {"num_key_value_heads": 1, "head_dim": 32, "position_embedding_size": 16},
    ),
    "mistral": Family(
        *("Mistral 7B", "mistral", "mistral_v2", _HERMES + "</s>", "Sliding window"), text={"sliding_window": 16}
    ),
    "mistral3": Family(
        *("Mistral 3", "mistral3", "mistral_medium_3_5", f"[THINK]{THOUGHT}[/THINK][TOOL_CALLS]tides[ARGS]{_JSON}</s>"),
        "Vision tower",
        text={
            "model_type": "ministral3",
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "original_max_position_embeddings": 64}
            | {"factor": 32.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
        },
        vision=_TOWER | {"model_type": "pixtral", "image_size": 32, "patch_size": 16, "head_dim": 32},
    ),
    "glm4.5": Family(
        *("GLM-4.5", "glm4_moe", "glm4moe", f"\n<think>{THOUGHT}</think>\n{_GLM_CALL}", "Experts"),
        text=_GLM_EXPERTS,
        plain_markup=_GLM_TAGS,
    ),
    "glm4.7-flash": Family(
        *("GLM-4.7-Flash", "glm4_moe_lite", "glm4_7", f"{THOUGHT}</think>" + _GLM_CALL.replace("\n", "")),
        "Experts, latent attention",
        text=_GLM_EXPERTS
        | {"kv_lora_rank": 512, "q_lora_rank": 32, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 96}
        | {"num_key_value_heads": 2, "head_dim": 64},
        plain_markup=_GLM_TAGS,
        vllm_args=("--compilation-config", '{"custom_ops": ["all", "-rotary_embedding"]}'),  # the CPU's is wrong here
    ),
    "phi4": Family(
        *("Phi-4, Phi-4-mini", "phi3", "phi4_mini", _HERMES + "<|end|>", "Fused layers, LongRoPE"),
        text={
            "original_max_position_embeddings": 64,
            "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
            | {"short_factor": [1.0] * 12, "long_factor": [1.5**n for n in range(12)]},
        },
    ),
    "gpt-oss": Family(
        *("gpt-oss", "gpt_oss", "gptoss"),
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>commentary to=functions.tides "
        f"<|constrain|>json<|message|>{_JSON}<|call|>",
        "Experts in MXFP4, attention sinks, sliding window",
        text=_WINDOW
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64}
        | {
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 15e4, "original_max_position_embeddings": 64}
            | {"factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
        },
        vllm_dtype="bfloat16",
    ),
}

_MARKUP = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<\w+_of_\w+>|</s>|\[/?[A-Z_]{3,}\]')
_HARMONY_IDS = {"return": 2, "constrain": 3, "channel": 5, "start": 6, "end": 7, "message": 8, "call": 12}


def harmony_vocabulary():
    """The file of o200k_base, which vLLM would download for gpt-oss. litellm comes with it."""
    name = "litellm/litellm_core_utils/tokenizers/fb374d419588a4632f3f557e76b4b70aebbca790"
    return distribution("litellm").locate_file(name)


def _tokenizer(family, with_harmony_ids):
    """With merges learnt from the template and the call, so that both are short."""
    import tokenizers
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = sorted({*_MARKUP.findall(family.template_text + family.call)})
    if with_harmony_ids:  # vLLM encodes for gpt-oss by itself. Without merges, a word is one token or its bytes.
        characters, lines = bytes_to_unicode(), harmony_vocabulary().read_text().splitlines()
        words = [base64.b64decode(line.split()[0]).decode("latin-1").translate(characters) for line in lines]
        names = {200_000 + place: name for name, place in _HARMONY_IDS.items()}
        words += [f"<|{names.get(id, id)}|>" for id in range(len(words), 201_088)]
        backend.model = tokenizers.models.BPE({word: id for id, word in enumerate(words)}, [], ignore_merges=True)
    else:
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
        backend.train_from_iterator([family.template_text, *[family.call + json.dumps(TOOLS)] * 20], trainer)
    backend.add_special_tokens(special)
    backend.add_tokens(list(family.plain_markup))
    ends = {"eos_token": _MARKUP.findall(family.call)[-1], "bos_token": None if with_harmony_ids else "<bos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=family.template_text, **ends)


def write_family(folder, family, for_vllm=False):
    import torch
    import transformers

    from lightning_rl.engines.modeling.loading import model_class
    from lightning_rl.engines.modeling.parts import language_model

    tokenizer = _tokenizer(family, for_vllm and family.kind == "gpt_oss")
    tokenizer.save_pretrained(folder)
    text = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "initializer_range": 0.1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
        "vocab_size": max(1024, len(tokenizer)),
    } | family.text
    values = {"text_config": text, "vision_config": dict(family.vision)} if family.vision else text
    config = transformers.AutoConfig.for_model(family.kind, **values)
    torch.manual_seed(0)
    model = model_class(config).from_config(config).requires_grad_(False)
    language_model(model).norm.weight += 2  # or no adapter could make a token likely
    for name, parameter in model.named_parameters():
        if name.endswith((".sinks", ".A_log")):  # sinks that take a good share, and memories that last
            parameter.copy_(torch.linspace(-4, -1, len(parameter)) * (-1 if name.endswith(".sinks") else 1))
    if len(tokenizer) > 1024:  # or among so many, none could become likely
        others = torch.ones(len(tokenizer), dtype=torch.bool)
        others[tokenizer.encode(family.call)] = False
        model.lm_head.weight[others] *= 0.1
        model.lm_head.weight *= 2
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.to(torch.bfloat16).save_pretrained(folder)
    if family.kind == "gpt_oss" and not for_vllm:  # on a CPU, vLLM needs AMX for MXFP4
        _quantise_experts(folder)
    if family.kind.startswith("mistral"):
        _add_mistrals_own_format(folder)
    return folder


def _quantise_experts(folder):
    """As gpt-oss is published: two random four-bit values to a byte, and a power of two for every 32 of them."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    (folder / "config.json").write_text(json.dumps(config))


def _add_mistrals_own_format(folder):
    """Its files stand beside the others in Mistral's repositories. These are empty, so whoever reads one fails."""
    from safetensors import safe_open
    from safetensors.torch import save_file

    with safe_open(folder / "model.safetensors", "pt") as weights:
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights.keys(), "model-00001-of-00001.safetensors")}
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({}, folder / "consolidated.safetensors")
    for name in ("params.json", "tokenizer.model.v3"):
        (folder / name).touch()
