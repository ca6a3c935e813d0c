"""A run directory that was damaged or moved, and the adapters that a run may start from."""

import shutil

import peft
import pytest
from transformers import AutoModelForCausalLM

from lightning_rl import InputError
from lightning_rl.config import Settings
from lightning_rl.learning.learner.learner import Learner
from lightning_rl.records import SHARED_ROLE, PolicyVersion, Sample
from lightning_rl.system.tensor_files import START_ADAPTER
from lightning_rl.versions.start import with_rank_of_start
from support.reference import learner_for, totals
from support.scripts import in_turn


def test_a_damaged_run_is_named_and_left_as_it_is_and_a_moved_model_is_followed(
    project, engine, scripted_training, tiny_model
):
    engine.script = in_turn("42", "no")
    project.tasks(5)
    model, agent = shutil.copytree(tiny_model(), project.folder / "model"), project.agent()

    def train(steps, code, model=model):
        return project.run(*scripted_training, "--model", model, "--steps", steps, *agent, code=code).stderr

    train(2, 0)
    files = ["versions/2/optimiser.safetensors", "versions/2/adapter/adapter_model.safetensors"]
    files += ["versions/2/checkpoint.json", "chat_template.jinja", "store.sqlite"]
    harms = [(name, lambda whole: whole[: len(whole) // 2]) for name in files]
    harms += [(files[1], lambda whole: whole[:-4] + b"oops"), ("store.sqlite", lambda whole: b"")]
    for name, harm in harms:
        whole = (file := project.run_dir / name).read_bytes()
        file.write_bytes(harm(whole))
        said = train(3, 2)
        assert name in said and "Restore" in said and "Traceback" not in said
        file.write_bytes(whole)
    file.rename(kept := project.folder / "store")
    assert "store.sqlite is missing" in train(3, 2)
    kept.rename(file)

    moved = model.rename(project.folder / "moved")
    assert "other weights" in train(3, 2, tiny_model(seed=1))
    (project.run_dir / files[0]).unlink()
    assert "fresh optimiser" in train(3, 0, moved)
    assert [step["step"] for step in project.status()["steps"]] == [1, 2, 3]


def save_adapter(model, folder, config):
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)
    return Settings(learner={"start_from": folder}, run_dir=folder / "run")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, "embed_tokens.*lm_head"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
def test_an_adapter_that_engines_cannot_serve_is_refused_by_name(tiny_model, tmp_path, options, named):
    settings = save_adapter(tiny_model(), tmp_path, peft.LoraConfig(r=4, **{"target_modules": ["q_proj"]} | options))
    with pytest.raises(InputError, match=f"{named}.*Merge the adapter into the model first"):
        with_rank_of_start(settings)


def test_another_kind_of_adapter_is_refused_and_plain_lora_gives_its_rank(tiny_model, tmp_path):
    with pytest.raises(InputError, match="IA3"):
        with_rank_of_start(save_adapter(tiny_model(), tmp_path / "a", peft.IA3Config()))
    settings = save_adapter(tiny_model(), tmp_path / "b", peft.LoraConfig(r=4, use_rslora=True))
    assert with_rank_of_start(settings).learner.lora_rank == 4


def test_the_kl_term_is_against_the_adapter_that_the_run_started_from(tiny_model, tmp_path):
    learner_for(tiny_model(), tmp_path).policy.save_adapter(SHARED_ROLE, tmp_path / START_ADAPTER)
    settings = Settings(model=str(tiny_model()), dtype="float32", learner={"kl": 50, "mask_outliers": False})
    learner = Learner(settings, tmp_path, PolicyVersion(0, {SHARED_ROLE: START_ADAPTER}))
    samples = [Sample(prompt_ids=[1, 2], response_ids=[3, 4], logprobs=[-5.0, -5.0], advantage=1.0, weight=0.5)]
    first, second = (learner.step(samples, totals(samples))[1]["kl"] for _ in range(2))
    assert abs(first) < 1e-9 < second
