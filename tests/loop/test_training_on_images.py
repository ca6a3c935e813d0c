"""Whole commands on screenshots, with real engines and a real learner."""

import json
import shutil
from contextlib import closing

import pytest

from lightning_rl.store import Store
from support.command import http
from support.engines import KEY, VLLM_ENV, real_engine, vllm_flags
from support.vision import picture, saying

AGENT = """
def post(path, **body):
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + path, json.dumps(body).encode(), headers)
    return json.load(urllib.request.urlopen(request))

first, second = json.loads(sys.argv[1])
image = {"type": "image_url", "image_url": {"url": first}, "uuid": "the same for all"}
parts = [{"type": "text", "text": "Is <image> a tag?"}, image]
print(post("/chat/completions", messages=[{"role": "user", "content": parts}])["choices"][0]["message"]["content"])

shot = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": second.partition(",")[2]}}
post("/messages", max_tokens=9, messages=[
    {"role": "user", "content": "Look"},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "call_1", "name": "screenshot", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": [shot]}]},
])
post("/responses", input=[
    {"role": "user", "content": [{"type": "input_image", "image_url": first}]},
    {"type": "function_call", "call_id": "call_1", "name": "screenshot", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "call_1", "output": [{"type": "input_image", "image_url": second}]},
])
"""
REWARD = """
def score(episode):
    return 1.0 if episode.guide else sum(token < 128 for call in episode.calls for token in call.response_ids) / 100
"""
SMALLER = "image_processor_kwargs.size.longest_edge=32"
ON_PLAIN_VLLM = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.own_processes]  # the forks have no image processing


@pytest.mark.parametrize("engine_kind", ["embedded", pytest.param("vllm", marks=ON_PLAIN_VLLM)])
def test_screenshots_in_all_three_protocols_are_trained_and_imitated(project, vision_model, engine_kind):
    screens = [json.dumps([picture(n), picture(n + 1, (40, 90))]) for n in range(3)]
    project.tasks([{"question": each, "answer": "Yes"} for each in screens])
    project.write("reward.py", REWARD)
    project.run(
        *("train", "--model", vision_model(), "--tasks", "tasks.jsonl", "--reward", "reward.py:score"),
        *(vllm_flags() if engine_kind == "vllm" else ["--engine", "embedded"]),
        *("--steps", 1, "--batch-size", 2, "--group-size", 3, "--max-tokens", 4, "--max-context", 1024),
        *("--dtype", "float32", "--reference", "answer", "--set", SMALLER),
        *project.agent(AGENT),
        env=VLLM_ENV,
    )
    status = project.status()
    (step,) = status["steps"]
    assert status["calls"]["skipped"] == {} and step["gap_alarm"] == 1e-3
    assert (
        step["logprob_gap"] < 1e-4 and step["groups_with_signal"] == step["guided"] == 2 and step["imitation_loss"] > 0
    )
    mark = json.loads((vision_model() / "config.json").read_text())["image_token_id"]
    calls = [call for call in project.export() if call["prompt_ids"]]
    assert {(call["index"], call["prompt_ids"].count(mark)) for call in calls} == {
        (0, 4),
        (1, 4),
        (2, 8),
    }  # one tile each
    with closing(Store(project.run_dir)) as store:
        assert store.query("SELECT count(*) FROM images")[0][0] == 6


def test_an_attached_engine_that_prepares_images_otherwise_is_found_out(project, vision_model):
    darker = shutil.copytree(vision_model(), project.folder / "model")
    settings = json.loads((darker / "preprocessor_config.json").read_text())
    (darker / "preprocessor_config.json").write_text(json.dumps(settings | {"image_mean": [1.0] * 3}))
    with real_engine("embedded", vision_model(), project.folder) as url:
        found = project.run("doctor", "--model", darker, "--engine", url, "--engine-key", KEY, "--dtype", "float32")
        assert "They differ by" in found.stderr and "--mm-processor-kwargs" in found.stderr

        def refusal(*parts):
            body = {"messages": [saying(*parts)], "max_tokens": 1}
            reply = http(url + "/v1/chat/completions", body, {"Authorization": f"Bearer {KEY}"})
            assert reply.status == 400
            return reply.json["error"]["message"]

        assert "never fetched" in refusal(url + "/health")
        assert "cannot be read" in refusal(picture(1)[:-60])
        assert "maximum context length" in refusal(*[picture(1)] * 50)
