"""Tiny random models, with a tokenizer whose ids below 256 are bytes."""

START, END, TH = 256, 257, 258
"""The last is the one merge, "th", so that a text can be spelt in two ways."""
TOKENIZER_SIZE, VOCABULARY = 259, 272
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FAMILIES = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "qwen": ("qwen3", {}),
    "sliding": ("mistral", {"sliding_window": 5}),
    "mixed": ("gemma3_text", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
    "linear": (
        "qwen3_5_text",
        {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 16},
    ),
    "hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
}


def write_model(folder, family="llama", seed=0, context=4096):
    import tokenizers
    import torch
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary |= {"<|im_start|>": START, "<|im_end|>": END, "th": TH}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("t", "h")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|im_start|>", eos_token="<|im_end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)

    kind, extras = FAMILIES[family]
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=context,
        bos_token_id=START,
        eos_token_id=END,
        pad_token_id=None,
        initializer_range=0.1,
        **sizes | extras,
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith(".A_log"):  # or the layer would forget a token at once
            torch.nn.init.constant_(parameter, -3)
    model.save_pretrained(folder)
    return folder
