"""TRL's GRPOTrainer, with our recipe and the settings under which it is fastest."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import chat_agent, demo
from benchmarks.beside_trl import Workload, variety
from lightning_rl.config import Settings
from lightning_rl.engines.modeling.loading import choose_dtype
from lightning_rl.learning.learner.learner import default_learning_rate
from lightning_rl.learning.learner.policy import lora_config

MICRO_BATCH = {"cpu": 8, "cuda": 64}
CONTINUOUS_BATCHING = {"cpu": {"page_size": 16, "num_blocks": 1024, "max_batch_tokens": 96}, "cuda": {}}
"""It shares cached prefixes, in whole pages, and on a CPU it samples a batch sooner than `generate` does."""


@dataclass
class Work:
    prompts: list[demo.Messages]
    score: Callable[[str, str], float]  # of a prompt's last message, and the text that follows it
    batch_size: int
    group_size: int
    tokens: int  # most in a reply
    calls: int = 1  # most in an episode


class Clock(TrainerCallback):
    """Times each stretch of so many steps, and saves its adapter while the clock is stopped."""

    def __init__(self, folder: str, steps: int = 1) -> None:
        self._folder, self._steps, self._moments = folder, steps, list[float]()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._moments.append(time.perf_counter())

    def on_step_end(self, arguments: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if state.global_step % self._steps and state.global_step < state.max_steps:
            return
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._moments.append(time.perf_counter())
        model.save_pretrained(f"{self._folder}/{len(self._moments) // 2}", save_embedding_layers=False)
        self._moments.append(time.perf_counter())

    @property
    def seconds(self) -> list[float]:
        return [end - start for start, end in pairwise(self._moments)][::2]


def plain_model(model: str, device: str) -> Any:
    """In the dtype that we would choose, but without our float32 head, which would only slow it."""
    return AutoModelForCausalLM.from_pretrained(model, dtype=choose_dtype("auto", torch.device(device))).to(device)


def common_arguments(network: Any, folder: str) -> dict[str, Any]:
    """For any of TRL's trainers: it computes where the model is, and recomputes, saves and reports nothing."""
    return {
        "output_dir": folder,
        "use_cpu": network.device.type == "cpu",
        "bf16": network.dtype == torch.bfloat16,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def train(model: str, device: str, prompts: list[demo.Messages], size: int, folder: str) -> dict[str, Any]:
    """Steps of `size` prompts by `size` samples, through the prompts in their order."""
    tasks = {task["question"]: task for task in demo.tasks("train")}
    stop_ids = demo.stop_ids(AutoTokenizer.from_pretrained(model))
    work = Work(prompts, lambda question, reply: demo.score(tasks[question], reply), size, size, demo.MAX_TOKENS)
    return _timed(model, device, work, folder, CONTINUOUS_BATCHING[device], stop_ids)


def train_on_workload(device: str, folder: str, steps: int, is_continuous: bool, **fields: Any) -> dict[str, Any]:
    """The benchmarks `replies` and `tools`."""
    given = Workload(**fields)
    prompts = [[{"role": "user", "content": request}] for request in given.requests] * steps
    work = Work(prompts, variety, len(given.requests), given.group_size, given.tokens, given.calls)
    batching = CONTINUOUS_BATCHING[device] if is_continuous else None
    return _timed(given.model, device, work, folder, batching)


def _timed(
    model: str, device: str, work: Work, folder: str, batching: dict[str, int] | None, stop_ids: list[int] | None = None
) -> dict[str, Any]:
    network, tokenizer = plain_model(model, device), AutoTokenizer.from_pretrained(model)
    network.generation_config.eos_token_id = stop_ids or tokenizer.eos_token_id

    calls = list[int]()

    def reward(prompts: list[demo.Messages], completions: list[demo.Messages], **_: Any) -> list[float]:
        calls.extend(sum(message.get("role") == "assistant" for message in said) for said in completions)
        pairs = zip(prompts, completions, strict=True)
        return [work.score(asked[-1]["content"], chat_agent.text_of(said)) for asked, said in pairs]

    samples = work.batch_size * work.group_size
    micro_batch = min(MICRO_BATCH[device] // (2 if work.calls > 1 else 1), samples)  # 8 whole episodes pass 24 GB
    config = GRPOConfig(
        **common_arguments(network, folder),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=samples // micro_batch,
        num_generations=work.group_size,
        max_completion_length=work.tokens * (2 * work.calls - 1),  # it counts the tools' results too
        generation_kwargs={"max_new_tokens": work.tokens},
        max_tool_calling_iterations=work.calls - 1,
        max_steps=len(work.prompts) // work.batch_size,
        shuffle_dataset=False,
        beta=0.0,
        loss_type="grpo",
        learning_rate=default_learning_rate("lora", network.config.get_text_config().hidden_size),
        lr_scheduler_type="constant",
        logging_steps=1,
        seed=0,
        use_transformers_continuous_batching=batching is not None,
        transformers_continuous_batching_config=batching,
    )
    trainer = GRPOTrainer(
        network,
        reward,
        config,
        Dataset.from_list([{"prompt": prompt} for prompt in work.prompts]),
        processing_class=tokenizer,
        peft_config=lora_config(Settings(), network),
        tools=[chat_agent.weather] if work.calls > 1 else None,
        callbacks=[clock := Clock(folder)],
    )
    trainer.train()
    logs = [log for log in trainer.state.log_history if "reward" in log]
    return {
        "seconds": clock.seconds,
        "reward": [log["reward"] for log in logs],
        "sampled_tokens": fmean(log["completions/mean_length"] for log in logs),
        "calls": fmean(calls),
    }
