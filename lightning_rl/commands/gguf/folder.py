"""Has llama.cpp's own converter make the weights, and writes beside them what its server and Ollama need."""

import json
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from lightning_rl.commands.gguf.ollama import modelfile, ollama_template
from lightning_rl.config import PolicySettings
from lightning_rl.engines.template import TEMPLATE_FILE, model_file, parsers
from lightning_rl.errors import InputError, RunError
from lightning_rl.records import Json

CONVERTER, WEIGHTS_FILE = "convert_hf_to_gguf.py", "model.gguf"
LONGEST_USUAL_CONTEXT = 32_768
"""Both servers set aside memory for the whole context."""


def find_converter() -> str:
    converter, missing = shutil.which(CONVERTER), []
    if not converter:
        missing.append(
            f"llama.cpp's {CONVERTER} on PATH. It is at the top of a clone of llama.cpp, "
            "and in conda-forge's package llama.cpp=8646"
        )
    if not (find_spec("gguf") and find_spec("sentencepiece")):
        missing.append("the converter's libraries. Install this project's `gguf` extra")
    if missing or not converter:
        raise InputError("\n".join(f"--format gguf needs {each}." for each in missing))
    return converter


def write_gguf(converter: str, merged: Path, settings: PolicySettings, out: Path) -> list[str]:
    """`merged` is an ordinary model folder. Returns the commands that serve the result."""
    if vocabulary := model_file(str(settings.model), "tokenizer.model"):  # transformers no longer saves it
        shutil.copyfile(vocabulary, merged / vocabulary.name)
    command = [sys.executable, converter, str(merged), "--outtype", "f32", "--outfile", str(merged / WEIGHTS_FILE)]
    done = subprocess.run([*command, "--model-name", "policy"], capture_output=True, text=True, errors="replace")
    if done.returncode:
        ending = "\n".join(f"    {line}" for line in done.stderr.strip().splitlines()[-6:])
        raise RunError(
            f"{converter} could not convert {settings.model}:\n{ending}\n"
            "A newer llama.cpp may know this model. --format merged needs no converter."
        )
    config = json.loads((merged / "config.json").read_text())
    longest = (config.get("text_config") or config).get("max_position_embeddings") or LONGEST_USUAL_CONTEXT
    context, variables = settings.max_context or min(longest, LONGEST_USUAL_CONTEXT), settings.chat_template_kwargs
    for_ollama = _modelfile(merged, variables, context)
    for name in (WEIGHTS_FILE, TEMPLATE_FILE):
        (merged / name).replace(out / name)
    server = [
        *("llama-server", "--model", str(out / WEIGHTS_FILE), "--alias", "policy", "--host", "127.0.0.1", "--jinja"),
        *("--ctx-size", str(context), "--top-k", "0", "--top-p", "1", "--min-p", "0", "--repeat-penalty", "1"),
        *(("--chat-template-kwargs", json.dumps(variables)) if variables else ()),
    ]
    if not for_ollama:
        return [shlex.join(server)]
    (out / "Modelfile").write_text(for_ollama)
    return [shlex.join(server), shlex.join(["ollama", "create", "policy", "--file", str(out / "Modelfile")])]


def _modelfile(merged: Path, variables: Json, context: int) -> str | None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(merged)
    added_by_ollama = tokenizer.bos_token if tokenizer.encode("")[:1] == [tokenizer.bos_token_id] else ""

    def render(messages: list[Json], tools: list[Json] | None) -> str:
        prompt = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False, **variables)
        return prompt.removeprefix(added_by_ollama)

    template = ollama_template(render, has_tagged_calls=parsers(tokenizer.chat_template)[0] == "hermes")
    if not template:
        print("This chat template cannot be rewritten for Ollama, so there is no Modelfile.", file=sys.stderr)
        return None
    if not template.has_tools:
        print("This tool format cannot be rewritten for Ollama, which will refuse tools.", file=sys.stderr)
    generation = merged / "generation_config.json"
    ends = json.loads(generation.read_text()).get("eos_token_id") if generation.exists() else None
    ids = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    return modelfile(WEIGHTS_FILE, template.text, context, tokenizer.convert_ids_to_tokens(sorted(ids)))
