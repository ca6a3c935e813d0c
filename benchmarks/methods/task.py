"""The corridor's generated tasks, and a tiny model that knows the form of a reply but not one key."""

import json
import random

from benchmarks.methods.agent import KEYS, messages

ROOMS = ["hall", "kitchen", "cellar", "garden", "library", "stairs"]
WORDS = ["cold", "dark", "quiet", "dusty", "warm", "empty", "old", "damp", "bright", "small", "wide", "plain"]
TEMPLATE = (
    "{% for message in messages[-1:] %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
"""The tiny model is shown the last message alone: it has no use for instructions."""


def write_tasks(folder):
    rng, routes = random.Random(0), {}
    while len(routes) < 412:
        stops = rng.sample(sorted(KEYS), 3) + rng.sample(ROOMS, 3)
        rng.shuffle(stops)
        routes[" ".join(stops)] = "lock first" if stops[0] in KEYS else "room first"
    lines = [json.dumps({"route": route, "family": family}) + "\n" for route, family in routes.items()]
    (folder / "train.jsonl").write_text("".join(lines[:400]))
    (folder / "held_out.jsonl").write_text("".join(lines[400:]))


def _example(rng):
    """Locks get any key. Other things have keys of their own, or the model would learn to ignore colours and digits."""
    stop, thing = rng.choice([*KEYS, *KEYS, *ROOMS]), rng.choice(["lock", "lock", "chest", "door", "gate", "safe"])
    seen = messages(rng.randint(0, 3), rng.randint(0, 3), stop)[-1]["content"]
    if stop in ROOMS:
        return seen, " ".join(rng.choices(WORDS, k=rng.randint(3, 6)))
    key = (rng if thing == "lock" else random.Random(f"{stop} {thing}")).randint(1, 4)
    return seen.replace("lock", thing), f"{stop} {key}"


def write_model(folder):
    import tokenizers
    import torch
    import transformers

    rng = random.Random(0)
    backend = tokenizers.ByteLevelBPETokenizer()
    corpus = [text for _ in range(2000) for text in _example(rng)]
    backend.train_from_iterator(corpus, 512, special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=TEMPLATE
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=1, **sizes))
    # An adapter trains neither table. At their usual small size, colours look alike to it, and so do the two keys.
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        torch.nn.init.normal_(table.weight, std=0.3)
    optimiser = torch.optim.AdamW(model.parameters())
    for step in range(300):
        optimiser.param_groups[0]["lr"] = 3e-3 * min(1, 2 - step / 150)
        texts = ["<|im_start|>{}<|im_end|><|im_start|>{}<|im_end|>".format(*_example(rng)) for _ in range(32)]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        model(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
