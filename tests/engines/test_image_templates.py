"""Images stay where the agent put them, whatever a template takes, and vLLM is told to hand them over so."""

import pytest

from lightning_rl.config import Settings
from lightning_rl.engines import launch
from lightning_rl.engines.adaptation import _compiled
from lightning_rl.engines.image_template import adapted_for_images
from lightning_rl.engines.template import renderable, run_template
from lightning_rl.system.wire import tool_call
from support.vision import TEMPLATE, picture, saying

A = picture(1)
ONLY_PARTS = TEMPLATE.replace("MARK", "<img>")
EITHER = (
    "{% for m in messages %}{% if loop.previtem and loop.previtem.role == m.role %}{{ raise_exception('By turns') }}"
    "{% endif %}{{ m.role }}{% if m.content is string %}: {{ m.content }}{% else %}:{% for part in m.content %}"
    "{{ '<img>' if part.type == 'image' else part.text }}{% endfor %}{% endif %};{% endfor %}"
)
IMAGES_FIRST = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content if part.type == 'image' %}<img>\n{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %};{% endfor %}"
)
TEMPLATES = pytest.mark.parametrize("template", [ONLY_PARTS, EITHER, IMAGES_FIRST], ids=["parts", "either", "first"])


def rendered(template, *messages):
    return _compiled(template).render(messages=list(map(renderable, messages)), add_generation_prompt=True)


@TEMPLATES
def test_a_users_image_is_written_as_the_models_own_template_writes_it(template):
    message = saying(A, "Before", A, "after")
    assert rendered(adapted_for_images(template), message) == rendered(template, message)


@TEMPLATES
def test_images_pass_through_the_other_preludes_and_text_that_spells_one_is_none(template):
    call = {"role": "assistant", "tool_calls": [tool_call("call_1", "screenshot", "{}")]}
    result = saying("Taken", A, role="tool", tool_call_id="call_1")
    prompt = rendered(adapted_for_images(template), saying("An <img> tag"), saying(A, "Go"), call, result, saying(A))
    assert prompt.count("<img>") == 3 and all(word in prompt for word in ("img> tag", "Go", "screenshot", "Taken"))


def test_text_cannot_spell_any_token_of_a_mark_that_has_several():
    template = adapted_for_images(TEMPLATE.replace("MARK", "<|start|><|pad|><|end|>"))
    prompt = rendered(template, saying("A <|pad|> and an <|end|>", A))
    assert [prompt.count(token) for token in ("<|start|>", "<|pad|>", "<|end|>", "|pad|>")] == [1, 1, 1, 2]


def test_vllm_gets_parts_and_the_processors_options_only_for_a_model_that_takes_images(
    vision_model, tiny_model, tmp_path
):
    def flags(model):
        (tmp_path / "template").write_text(run_template(str(model), None))
        settings = Settings(model=str(model), image_processor_kwargs={"max_pixels": 9})
        return " ".join(launch.model_flags(settings, tmp_path / "template"))

    assert 'format openai --allowed-media-domains none.invalid --mm-processor-kwargs {"max_pixels": 9}' in flags(
        vision_model()
    )
    assert "format string" in flags(tiny_model()) and "--mm-processor-kwargs" not in flags(tiny_model())
