"""Calls with images, in the learner and the embedded engine, against each family's own forward pass."""

import queue
import re

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoTokenizer

from lightning_rl import InputError
from lightning_rl.engines.embedded.chat import Chat
from lightning_rl.engines.embedded.model import CachedModel
from lightning_rl.engines.embedded.scheduler import Scheduler
from lightning_rl.engines.modeling import vision
from lightning_rl.engines.modeling.loading import load_model
from lightning_rl.engines.template import renderable, run_template
from lightning_rl.ids import Ids
from lightning_rl.images import Image, images_in
from lightning_rl.learning.learner import images
from lightning_rl.learning.learner.distillation import Teacher
from lightning_rl.learning.learner.packing import pack
from lightning_rl.records import Sample, Skip
from lightning_rl.system import service
from support.reference import learner_for, packed, relative_error
from support.tiny import END
from support.vision import picture, saying

CPU = torch.device("cpu")
A, B, TALL = picture(1), picture(2), picture(3, (32, 96))
REPLY = {"role": "assistant", "content": "Next"}
CONVERSATIONS = [
    [saying("Look", A, "Well?")],
    [saying("Look", B, "Well?")],  # the same ids
    [saying("Look", A, "Well?"), REPLY, saying(TALL, B, "And?")],
    [saying("Look", A, "Well?"), REPLY, saying(TALL, A, "And?")],
    [saying("Look, no image")],
]


def own_inputs(folder, model, messages):
    """As the family's processor makes them of the whole conversation."""
    processor, pixels = vision._processor(str(folder), model.config), [each.pixels() for each in images_in(messages)]
    text = processor.tokenizer.apply_chat_template(
        list(map(renderable, messages)),
        chat_template=run_template(str(folder), None),
        tokenize=False,
        add_generation_prompt=True,
    )
    return processor(text=[text], images=[pixels] if pixels else None, add_special_tokens=False, return_tensors="pt")


def own_logprobs(model, inputs, reply):
    """One call as one row, with the pixels, through the model's own attention, positions and head."""
    inputs, ours = dict(inputs), model.config.get_text_config()._attn_implementation
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([reply])], 1)
    inputs.pop("attention_mask")
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(reply)))
    model.get_decoder().set_attn_implementation("eager")
    model.base_model.rope_deltas = None
    logits = model(**inputs, use_cache=False).logits[0, -len(reply) - 1 : -1]
    model.get_decoder().set_attn_implementation(ours)
    return logits.log_softmax(-1)[range(len(reply)), reply]


def calls(folder, model):
    for place, messages in enumerate(CONVERSATIONS * 2):
        inputs, reply = own_inputs(folder, model, messages), [5, 6 + place, 7]
        ids, advantage = inputs["input_ids"][0].tolist(), (-1) ** place * (1 + place)
        values = {"logprobs": [-50.0] * 3, "advantage": advantage, "weight": 0.1, "images": images_in(messages)}
        yield inputs, Sample(prompt_ids=ids, response_ids=reply, **values)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"token_budget": 11}),  # so passes begin and end inside images
        ("idefics3", {"weights": "full"}),
        ("llava", {}),
        ("qwen2_5_vl", {"token_budget": 11}),
        ("qwen3_vl", {"token_budget": 11, "gradient_checkpointing": True}),
        ("qwen3_5", {}),
    ],
)
def test_the_trees_gradient_is_that_of_a_row_per_call_and_each_image_is_encoded_once(
    vision_model, tmp_path, family, options
):
    learner = learner_for(vision_model(family), tmp_path, **options)
    model, parameters = learner.policy.model, learner.policy.parameters.values()
    made = list(calls(vision_model(family), model))
    for inputs, sample in made:  # every importance ratio is at its cap of 2
        (-2 * sample.advantage * sample.weight * own_logprobs(model, inputs, sample.response_ids).sum()).backward()
    expected = torch.cat([each.grad.flatten() for each in parameters])
    model.zero_grad()

    assert learner.vision.refusal is None
    samples = [images.placed(learner.vision, sample) for _, sample in made]
    assert samples[0].prompt_ids == samples[1].prompt_ids
    for _ in range(2):
        assert relative_error(packed(learner, samples)[1], expected) < 1e-4
    assert learner.vision.encoded_images == 1 + 3  # with the trial's


@pytest.mark.parametrize(("family", "is_refused"), [("qwen3_vl", False), ("gemma3", True)])
def test_the_trial_tells_exact_models_from_others_in_bfloat16_too(vision_model, tmp_path, family, is_refused):
    refusal = learner_for(vision_model(family), tmp_path, "bfloat16").vision.refusal
    assert "more than features and positions" in refusal if is_refused else refusal is None


def test_features_that_do_not_fit_their_bound_are_made_again(vision_model, tmp_path, monkeypatch):
    monkeypatch.setattr(vision, "FEATURE_BYTES", 1)
    learner = learner_for(vision_model(), tmp_path)
    for inputs, sample in calls(vision_model(), learner.policy.model):
        expected = own_logprobs(learner.policy.model, inputs, sample.response_ids).tolist()
        assert learner.score(images.placed(learner.vision, sample), "policy") == pytest.approx(expected, abs=1e-4)
    assert learner.vision.encoded_images > 10


def test_calls_part_at_an_image_that_differs_and_share_one_that_does_not():
    def call(url, reply):
        return Sample(prompt_ids=[1, 9, 9, 2], response_ids=[reply, 0], images=[Image.of(url)], image_starts=[1])

    tree = pack([call(A, 3), call(B, 3), call(A, 4)])
    assert sorted(tree.tokens.tolist()) == [1, 2, 2, 3, 3, 4, 9, 9, 9, 9]
    assert sorted(image.url for image in tree.images.values()) == sorted([A, B])


def test_an_image_crosses_to_the_learner_once_however_many_calls_show_it():
    samples = [Sample(prompt_ids=[n], response_ids=[1], images=[Image.of(A), Image.of(B)][n % 2 :]) for n in range(9)]
    sent = service.encode(samples)
    assert sent.count(A.encode()) == sent.count(B.encode()) == 1
    assert service.decode(sent, list[Sample]) == samples


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_the_embedded_engine_is_exact_for_prompts_that_differ_only_in_an_image(vision_model, family, monkeypatch):
    monkeypatch.setattr("lightning_rl.engines.embedded.scheduler.STEP_TOKENS", 13)
    folder = str(vision_model(family))
    model, reference = CachedModel(folder, CPU, torch.float32, 2**20), load_model(folder, CPU, torch.float32)
    chat = Chat(model, AutoTokenizer.from_pretrained(folder), run_template(folder, None), 1024)
    scheduler, replies, prompts = Scheduler(model), [queue.Queue() for _ in CONVERSATIONS], []
    for messages, reply in zip(CONVERSATIONS, replies, strict=True):
        body = {"messages": messages, "max_tokens": 4, "logprobs": True, "return_token_ids": True, "temperature": 0}
        ids, placed = scheduler.between_steps(chat.prompt_with_images, body, images_in(messages)).result()
        prompts.append(ids)
        scheduler.submit(*chat.sequences(body, ids, None, reply.put, placed))
    for messages, ids, reply in zip(CONVERSATIONS, prompts, replies, strict=True):
        choice, inputs = reply.get(timeout=120), own_inputs(folder, reference, messages)
        assert ids == inputs["input_ids"][0].tolist()
        expected = own_logprobs(reference, inputs, choice["token_ids"]).tolist()
        assert [each["logprob"] for each in choice["logprobs"]["content"]] == pytest.approx(expected, abs=1e-3)
    assert model.vision.encoded_images == 1 + 3


def problem(folder, ids, url, **options):
    seeing = vision.Vision(load_model(str(folder), CPU, torch.float32), str(folder), options)
    return images.problem(seeing, Sample(prompt_ids=ids, response_ids=[1], images=[Image.of(url)]))


def test_images_that_cannot_be_computed_exactly_have_a_reason(vision_model, tiny_model):
    folder = vision_model()
    ids = own_inputs(folder, load_model(str(folder), CPU, torch.float32), [saying(TALL)])["input_ids"][0].tolist()
    assert problem(folder, ids, TALL) is None
    for found, reason, words in [
        (
            problem(folder, ids, TALL, do_image_splitting=False),
            Skip.IMAGE_MISMATCH,
            "12 tokens of the images, and the learner 4",
        ),
        (problem(folder, ids, picture(3, (96, 32))), Skip.IMAGE_MISMATCH, "other rows or tiles"),
        (problem(folder, [], "data:image/png;base64,AAAA"), Skip.IMAGES_UNSUPPORTED, "cannot be read"),
        (problem(vision_model("gemma3"), [], A), Skip.IMAGES_UNSUPPORTED, "more than features and positions"),
        (problem(tiny_model(), [], A), Skip.IMAGES_UNSUPPORTED, "takes only text"),
    ]:
        assert found.reason == reason and words in found.detail
    with pytest.raises(InputError, match=r"no option 'do_split'.*do_image_splitting"):
        problem(folder, ids, TALL, do_split=False)


def test_a_teacher_reads_images_and_has_no_opinion_where_it_would_tile_them_otherwise(vision_model):
    model = load_model(str(vision_model()), CPU, torch.float32)
    inputs, sample = next(calls(vision_model(), model))
    other = replace(sample, prompt_ids=Ids.of([1, 2]))
    none, found = Teacher(str(vision_model()), CPU, torch.float32).logprobs([other, sample], 64)
    assert none == [] and found == pytest.approx(own_logprobs(model, inputs, sample.response_ids).tolist(), abs=1e-4)


def test_sft_imitates_a_file_with_images_on_ranks_that_each_hold_a_shard(project, vision_model):
    folder, prompts = vision_model("qwen3_vl"), CONVERSATIONS[:2]
    project.tasks([{"prompt": each, "completion": "a"} for each in prompts], "chats.jsonl")
    result = project.run(
        *("sft", "--model", folder, "--set", "sft.data=chats.jsonl", "--set", "sft.epochs=2", "--dtype", "float32"),
        *("--set", "learner.ranks=2", "--set", "learner.parallel=fsdp", "--set", "learner.device=cpu"),
    )
    model = load_model(str(folder), CPU, torch.float32)
    own = torch.cat([own_logprobs(model, own_inputs(folder, model, each), [ord("a"), END]) for each in prompts])
    first, second = map(float, re.findall(r"Step \d/2: loss (\S+)", result.stderr))
    assert first == pytest.approx(-own.mean().item(), abs=1e-3) and second < first
