"""TRL's SFTTrainer on a file of chats, with our LoRA.

`python -m benchmarks.imitation` tunes its settings on GeoQuery's development split.
"""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.grpo import Clock, common_arguments, plain_model
from benchmarks.harness import MODEL, ROOT
from lightning_rl.config import Settings
from lightning_rl.learning.learner.policy import lora_config

CHATS_BETWEEN_ADAPTERS = 96
"""As many as one of our steps imitates."""


class Recipe(NamedTuple):
    """What is tuned, by TRL's names. Grouping by length leaves little padding, but makes batches less varied."""

    per_device_train_batch_size: int
    learning_rate: float
    train_sampling_strategy: str


TRIES = [
    *(Recipe(size, rate, "group_by_length") for size, rate in [(12, 1e-3), (4, 1e-3), (4, 2e-3), (2, 1e-3)]),
    *(Recipe(size, 1e-3, "random") for size in (4, 2)),
]
BEST, PASSES_OF_A_TRY = Recipe(2, 1e-3, "random"), 0.25


class StopWellPastTheMark(TrainerCallback):
    """Saves the time of the last quarter of a pass, whose adapters are never needed."""

    def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop = state.global_step * arguments.train_batch_size >= 4 * CHATS_BETWEEN_ADAPTERS


def _rows(chats: list[list[dict[str, str]]]) -> Dataset:
    return Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])


def _read(file: Path) -> list[Any]:
    return list(map(json.loads, file.read_text().splitlines()))


def _trainer(
    model: str, device: str, chats: Path, folder: str, recipe: Recipe, passes: float, seed: int = 42
) -> SFTTrainer:
    network = plain_model(model, device)
    return SFTTrainer(
        network,
        SFTConfig(**common_arguments(network, folder), **recipe._asdict(), num_train_epochs=passes, seed=seed),
        train_dataset=_rows([row["messages"] for row in _read(chats)]),
        processing_class=AutoTokenizer.from_pretrained(model),
        peft_config=lora_config(Settings(), network),
    )


def train(model: str, device: str, chats: str, seed: int, folder: str) -> list[float]:
    """The rate falls over one pass. Returns the seconds that each adapter in `folder` took after the one before."""
    trainer = _trainer(model, device, Path(chats), folder, BEST, 1, seed)
    trainer.add_callback(clock := Clock(folder, CHATS_BETWEEN_ADAPTERS // BEST.per_device_train_batch_size))
    trainer.add_callback(StopWellPastTheMark())
    trainer.train()
    return clock.seconds


def tune() -> None:
    chats = ROOT / "examples/geoquery/demonstrations.jsonl"
    system = _read(chats)[0]["messages"][0]
    development = [
        [system, {"role": "user", "content": task["question"]}, {"role": "assistant", "content": task["sql"]}]
        for task in _read(chats.with_name("dev.jsonl"))
    ]
    for recipe in TRIES:
        with tempfile.TemporaryDirectory() as folder:
            trainer = _trainer(MODEL, "cpu", chats, folder, recipe, PASSES_OF_A_TRY)
            seconds = trainer.train().metrics["train_runtime"]
            loss = trainer.evaluate(_rows(development))["eval_loss"]
        print(f"{recipe}: {seconds:.0f} s, and a development loss of {loss:.3f}")


if __name__ == "__main__":
    tune()
