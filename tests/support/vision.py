"""Tiny random models that take images, each with its family's real architecture and processor."""

import io
import json
from random import Random

from lightning_rl.images import data_url
from support.tiny import END, START, write_model

VOCABULARY = 320
_TOKENS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    + [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
    "llava": ["<image>"],
    "qwen": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
}
_MARKS = {"qwen": "<|vision_start|><|image_pad|><|vision_end|>", "gemma3": "<start_of_image>"}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""Like those of many such models, it takes only lists of parts, and knows nothing of tools."""


def picture(seed, size=(64, 48), mode="RGB"):
    """The `data:` URL of some coloured squares."""
    from PIL import Image

    squares, file = Image.frombytes(mode, (4, 4), Random(seed).randbytes(16 * len(mode))), io.BytesIO()
    squares.resize(size, Image.Resampling.NEAREST).save(file, "PNG")
    return data_url(file.getvalue())


def saying(*parts, role="user", **more):
    """A message of texts and of pictures."""
    content = [
        {"type": "image_url", "image_url": {"url": part}}
        if part.startswith(("data:", "http"))
        else {"type": "text", "text": part}
        for part in parts
    ]
    return {"role": role, "content": content, **more}


def _settings(family, ids):
    """Of the model, of its image processor, and of its processor."""
    text = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 4096}
    text |= {"bos_token_id": START, "eos_token_id": END, "pad_token_id": None, "initializer_range": 0.1}
    tower = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}
    square = tower | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    if family == "idefics3":
        model = {"text_config": text | {"model_type": "llama"}, "vision_config": square, "pad_token_id": None}
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        return model | {"image_token_id": ids[0], "scale_factor": 2}, ("Idefics3", sizes), {"image_seq_len": 4}
    if family == "llava":
        model = {"text_config": text | {"model_type": "llama"}, "vision_config": square, "image_token_id": ids[0]}
        sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
        own = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        return model, ("CLIP", sizes), own
    if family == "gemma3":
        model = {"text_config": text, "vision_config": square, "mm_tokens_per_image": 16, "initializer_range": 0.1}
        model |= dict(zip(("image_token_index", "boi_token_index", "eoi_token_index"), ids, strict=True))
        return model, ("Gemma3", {"size": {"height": 32, "width": 32}}), {"image_seq_length": 16}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    tower |= {"depth": 2, "num_heads": 2, "patch_size": 8, "out_hidden_size": 64}
    tower |= {"fullatt_block_indexes": [1], "window_size": 32} if family == "qwen2_5_vl" else {}
    tower |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 64} if family == "qwen3_vl" else {}
    if family == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
        text["rope_parameters"] |= {"partial_rotary_factor": 1.0}
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    sizes = {"patch_size": 8, "size": {"shortest_edge": 256, "longest_edge": 64 * 64}}
    return {"text_config": text, "vision_config": tower} | dict(zip(names, ids, strict=True)), ("Qwen2VL", sizes), {}


def write_vision_model(folder, family):
    import torch
    import transformers

    kind = "qwen" if family.startswith("qwen") else family
    named = dict(zip(("image_token", "boi_token", "eoi_token"), _TOKENS[kind], strict=True)) if kind == "gemma3" else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_model(folder), extra_special_tokens=named)
    tokenizer.add_tokens(_TOKENS[kind], special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("MARK", _MARKS.get(kind, "<image>"))
    tokenizer.save_pretrained(folder)

    settings, (name, sizes), own = _settings(family, tokenizer.convert_tokens_to_ids(_TOKENS[kind]))
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for layer, parameter in model.named_parameters():
        if "mm_input_projection" in layer:  # it starts at 0, so that all images would look alike
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    own |= {"processor_class": transformers.PROCESSOR_MAPPING[type(config)].__name__}
    (folder / "preprocessor_config.json").write_text(
        json.dumps(sizes | {"image_processor_type": f"{name}ImageProcessor"})
    )
    (folder / "processor_config.json").write_text(json.dumps(own))
    return folder
