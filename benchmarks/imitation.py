"""TRL's SFTTrainer on a file of chats, with our LoRA. Its rate and batch size have not been tuned."""

from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from benchmarks.grpo import Clock, common_arguments, plain_model
from lightning_rl.config import Settings
from lightning_rl.learning.learner.policy import lora_config

BATCH_SIZE, LEARNING_RATE, UPDATES_BETWEEN_ADAPTERS = 12, 1e-3, 8


def train(model: str, device: str, chats: str, passes: int, seed: int, folder: str) -> list[float]:
    """The seconds that each adapter in `folder` took after the one before."""
    network = plain_model(model, device)
    rows = Dataset.from_json(chats).map(
        lambda row: {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}, remove_columns="messages"
    )
    config = SFTConfig(
        **common_arguments(network, folder),
        per_device_train_batch_size=BATCH_SIZE,
        train_sampling_strategy="group_by_length",  # so that little is padding
        num_train_epochs=passes,
        learning_rate=LEARNING_RATE,
        seed=seed,
    )
    SFTTrainer(
        network,
        config,
        train_dataset=rows,
        processing_class=AutoTokenizer.from_pretrained(model),
        peft_config=lora_config(Settings(), network),
        callbacks=[clock := Clock(folder, UPDATES_BETWEEN_ADAPTERS)],
    ).train()
    return clock.seconds
