"""The run's one chat template, and the parsers that read what a model writes under it."""

from pathlib import Path

from lightning_rl.engines.adaptation import adapted
from lightning_rl.engines.image_template import adapted_for_images
from lightning_rl.errors import InputError
from lightning_rl.images import parts_of, url_of
from lightning_rl.records import Json
from lightning_rl.text import message_text, parse_json, read_text

TEMPLATE_FILE, TEACHERS_TEMPLATE_FILE = "chat_template.jinja", "teachers_template.jinja"

# vLLM's parser for each family, known by what its template tells the model to write. The first match wins.
_TOOL_PARSERS = [
    ("Added by lightning-rl: the template below knows nothing of tools", "hermes"),
    ("<function=", "qwen3_xml"),
    ("<arg_key>", "glm45"),
    ("<tool_call>", "hermes"),
    ("[TOOL_CALLS]", "mistral"),
    ('"parameters": dictionary of argument name', "llama3_json"),
    ("<|channel|>", "openai"),
    ("<|tool_call>", "gemma4"),
    ("<|tool_call_start|>", "lfm2"),
    ("<function_calls>", "olmo3"),
    ("tool\u2581calls\u2581begin", "deepseek_v3"),
]
_REASONING_PARSERS = [
    (["<|channel|>"], "openai_gptoss"),
    (["<|channel>"], "gemma4"),
    (["[THINK]"], "mistral"),
    (["<think>", "<arg_key>"], "glm45"),
    (["<think>", "enable_thinking"], "qwen3"),
]


def parsers(template: str) -> tuple[str | None, str | None]:
    """vLLM's names for the tool parser and the reasoning parser that fit a template."""
    tools = next((name for marker, name in _TOOL_PARSERS if marker in template), None)
    for markers, reasoning in _REASONING_PARSERS:
        if all(marker in template for marker in markers):
            return tools, reasoning
    # Some templates strip old reasoning though their model never reasons. Only one that opens it counts.
    opens_reasoning = "<think>" in template.rpartition("add_generation_prompt")[2]
    return tools, "deepseek_r1" if opens_reasoning else None


def model_file(model: str, name: str) -> Path | None:
    """One small file of a model, from its folder or from the hub. None if the model has no such file."""
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).is_file() else None
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(model, name))
    except hub.errors.EntryNotFoundError:
        return None
    except (OSError, ValueError, hub.errors.HfHubHTTPError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"--model {model} is neither a folder nor a model that the hub gives us: {reason}") from None


def model_folder(model: str) -> Path | None:
    """Where the model's files are, if they are on this machine."""
    if Path(model).is_dir():
        return Path(model)
    import huggingface_hub as hub

    try:
        config = hub.try_to_load_from_cache(model, "config.json")
    except ValueError:  # it is no name that the hub could have
        return None
    return Path(config).parent if isinstance(config, str) else None


def model_template(model: str) -> str:
    if model_file(model, "config.json") is None:
        raise InputError(f"--model {model} has no config.json here or on the hub. Check its name, and the network.")
    if file := model_file(model, TEMPLATE_FILE):
        return read_text(file)
    processors = model_file(model, "chat_template.json") if takes_images(model) else None
    file = processors or model_file(model, "tokenizer_config.json")
    template = parse_json(read_text(file)).get("chat_template") if file else None
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    if not template:
        raise InputError(f"{model} has no chat template. Use an instruction-tuned model, or --set chat_template=FILE.")
    return template


def run_template(model: str, users_file: Path | None) -> str:
    template = read_text(users_file) if users_file else model_template(model)
    return adapted_for_images(template) if takes_images(model) else adapted(template)


def takes_images(model: str) -> bool:
    file = model_file(model, "config.json")
    return bool(file and parse_json(read_text(file)).get("vision_config"))


def _renderable_part(part: Json) -> Json:
    if (url := url_of(part)) is not None:
        return {"type": "image", "image": url}
    if part.get("type") != "text":
        raise ValueError(f"A message can hold only text and images, and not {part.get('type')!r:.100}.")
    return {"type": "text", "text": message_text({"content": [part]})}


def renderable(message: Json) -> Json:
    """As templates expect it: plain text unless it has images, and tool arguments as objects. Raises ValueError."""
    parts = [_renderable_part(part) for part in parts_of([message])]
    result = {key: value for key, value in message.items() if value is not None}
    result["content"] = parts if any(part["type"] == "image" for part in parts) else message_text(message)
    if message.get("reasoning"):
        result["reasoning_content"] = message["reasoning"]
    if calls := result.pop("tool_calls", None):
        result["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": parse_json(call["function"].get("arguments") or "{}")}}
            for call in calls
        ]
    return result
