"""A step of 2 tasks by 8 episodes of ten calls with a tool, beside the tool loop of TRL's GRPOTrainer.

The untrained model calls no tool, so both sides start from one that has imitated a few such episodes. Its cities are
random, so a group's episodes part at their first call. It has Qwen2.5's chat template, which TRL can parse.
"""

import json
import subprocess
from pathlib import Path
from random import Random

from benchmarks.beside_trl import Workload, compared
from benchmarks.chat_agent import TOOL, weather
from benchmarks.harness import Options, Result, in_process_of_its_own, lightning

CITIES = ["Oslo", "Lima", "Cairo", "Delhi", "Perth", "Quito", "Rome", "Seoul", "Tunis", "Paris", "Miami", "Berlin"]
REQUEST = "I start in {}. Check the weather in one city after another, to plan my trip."


def demonstration(random: Random, calls: int) -> dict[str, object]:
    messages: list[dict[str, object]] = [{"role": "user", "content": REQUEST.format(random.choice(CITIES))}]
    for city in random.choices(CITIES, k=calls):
        call = {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": weather(city)}]
    return {"messages": messages[:-1], "tools": [TOOL]}


def write_warm_model(model: str, device: str, folder: str, conversations: int, calls: int) -> str:
    """Returns where it is."""
    from trl.chat_template_utils import qwen2_5_chat_template as template

    from lightning_rl.learning.learner.merge import write_merged

    scratch, random = Path(folder), Random(0)
    (scratch / "template.jinja").write_text(template)
    rows = [json.dumps(demonstration(random, calls)) for _ in range(conversations)]
    (scratch / "demonstrations.jsonl").write_text("\n".join(rows))
    argv = lightning("sft", "--model", model, "--data", "demonstrations.jsonl", "--out", "adapter")
    argv += ["--set", "chat_template=template.jinja", "--set", f"learner.device={device}"]
    subprocess.run(argv, cwd=scratch, check=True)
    write_merged(model, None, scratch / "adapter", template, scratch / "warm")
    return str(scratch / "warm")


def run(options: Options) -> Result:
    group_size, calls, conversations = options.size((8, 10, 32), (2, 2, 2))
    given = {"model": options.model, "device": options.device, "folder": str(options.scratch)}
    model = in_process_of_its_own("tools:write_warm_model", {}, conversations=conversations, calls=calls, **given)
    work = Workload(model, [REQUEST.format(city) for city in CITIES[:2]], group_size, tokens=48, calls=calls)
    return compared(options, work, "Step of a tool agent", 12)
