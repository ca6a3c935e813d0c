"""Routes through the real litellm, to a provider on loopback."""

import asyncio
import importlib.util

import openai
import pytest
from aiohttp import web

from lightning_rl.config import Settings
from lightning_rl.gateway.errors import ApiError
from lightning_rl.gateway.providers import Providers, Refusal
from support import require
from support.command import Project, eventually
from support.gateway import (
    CHAT,
    MESSAGES,
    PATHS,
    TOOL,
    Shared,
    begin_request,
    question,
    read_until,
    stored,
    stored_spans,
    validated,
)
from support.scripted import Say, ScriptedEngine, prompt_ids, refusal, too_long

PROVIDER_KEY = "sk-the-providers-secret"


class Provider(ScriptedEngine):
    """It returns token ids too, which must not make its calls trainable."""

    def __init__(self):
        super().__init__(lambda _: "hosted")
        self.adapters = dict.fromkeys(["gpt-4o", "gpt-4o-mini"])
        self.env = {"OPENAI_BASE_URL": f"{self.url}/v1", "OPENAI_API_KEY": PROVIDER_KEY}
        self.env["OPENAI_API_BASE"] = self.env["OPENAI_BASE_URL"]

    async def _route(self, request):
        if request.path != "/v1/embeddings":
            return await super()._route(request)
        data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
        usage = {"prompt_tokens": 1_000_000, "total_tokens": 1_000_000}
        return web.json_response({"object": "list", "model": "text-embedding-3-small", "data": data, "usage": usage})


@pytest.fixture(scope="module")
def provider():
    require(importlib.util.find_spec("litellm"), "the litellm extra")
    with Provider() as made:
        yield made


@pytest.fixture(scope="module")
def _routed(tmp_path_factory, provider):
    project = Project(tmp_path_factory.mktemp("routed"))
    routes = ["big=openai/gpt-4o", "judge=openai/gpt-4o-mini", "embeddings=openai/text-embedding-3-small"]
    flags = [part for route in routes for part in ("--route", route)]
    with ScriptedEngine() as engine, project.serve("--engine", engine.url, *flags, env=provider.env) as served:
        yield Shared(served.url, served.process, project, engine)
    assert "Traceback" not in project.log("gateway") and PROVIDER_KEY not in project.log("gateway")
    project.close()


@pytest.fixture
def routed(_routed, provider):
    provider.script = lambda _: "hosted"
    return _routed


def test_a_model_name_or_an_agent_is_routed_and_the_rest_reach_the_policy(routed, provider):
    replies = [
        routed.chat(model="big"),
        routed.chat(model="big", headers={"x-lightning-agent": "judge"}),
        routed.chat(),
    ]
    assert [reply.json["choices"][0]["message"]["content"] for reply in replies] == ["hosted", "hosted", "42"]
    assert [request["model"] for request in provider.requests[-2:]] == ["gpt-4o", "gpt-4o-mini"]
    assert provider.headers[-1]["Authorization"] == f"Bearer {PROVIDER_KEY}"
    assert [routed.calls(reply)[0].skipped for reply in replies] == ["hosted_model", "hosted_model", None]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_hosted_call_is_recorded_with_its_cost_and_never_trainable(routed, provider, path, stream):
    provider.script = lambda _: Say("Let me see.", [("multiply", '{"a": 6}')])
    reply = routed.post(path, question(path, model="big", stream=stream, **{"tools": [TOOL]} if path == CHAT else {}))
    validated(path, reply)
    (call,) = routed.calls(reply)
    assert (call.skipped, call.policy_version, call.response["content"]) == ("hosted_model", None, "Let me see.")
    assert call.response["tool_calls"][0]["function"] == {"name": "multiply", "arguments": '{"a": 6}'}
    assert (call.input_tokens, call.output_tokens) == (len(prompt_ids(provider.requests[-1])), 28)
    assert call.cost == pytest.approx(call.input_tokens * 2.5e-6 + 28 * 10e-6)


def test_an_agent_cannot_choose_the_providers_address_or_key(routed, provider):
    history = [{"role": "assistant", "content": "Hi", "reasoning": "Hm"}, {"role": "user", "content": "Hi"}]
    reply = routed.chat(
        model="big", messages=history, api_base=f"{routed.engine.url}/v1", api_key="other", tool_choice="auto"
    )
    assert reply.json["choices"][0]["message"]["content"] == "hosted"
    assert provider.headers[-1]["Authorization"] == f"Bearer {PROVIDER_KEY}"
    assert "reasoning" not in provider.requests[-1]["messages"][0] and "tool_choice" not in provider.requests[-1]


def test_a_client_that_hangs_up_stops_the_providers_stream(routed, provider):
    provider.script = lambda _: Say("abc" * 10_000, pause=0.05)
    with begin_request(routed, CHAT, question(CHAT, model="big", stream=True)) as connection:
        read_until(connection, b'"abc"')
    eventually(lambda: provider.cancelled)


@pytest.mark.parametrize(
    ("answer", "status", "code"),
    [
        (too_long, 400, "context_length_exceeded"),
        (lambda: refusal(400, "No such option."), 400, None),
        (lambda: refusal(429, "Slow down."), 429, "rate_limit_exceeded"),
        (lambda: refusal(401, f"Incorrect API key provided: {PROVIDER_KEY}"), 503, "engine_unavailable"),
    ],
)
def test_a_providers_errors(routed, provider, answer, status, code):
    provider.script, before = lambda _: answer(), len(provider.requests)
    reply = routed.chat(model="big", stream=True)
    assert (reply.status, reply.json["error"]["code"], len(provider.requests) - before) == (status, code, 1)
    assert PROVIDER_KEY not in reply.text + routed.calls(reply)[0].error


@pytest.mark.parametrize(("theirs", "ours"), [(429, 429), (503, 503)])
@pytest.mark.parametrize("path", [CHAT, MESSAGES], ids=["passed through", "translated"])
def test_the_wait_that_a_provider_asks_for_reaches_the_agent(routed, provider, path, theirs, ours):
    headers = {"Retry-After": "17", "retry-after-ms": "16500", "openai-organization": "the user's"}
    provider.script = lambda _: web.json_response({"error": {"message": "Later."}}, status=theirs, headers=headers)
    reply = routed.post(path, question(path, model="big"))
    assert (reply.status, *map(reply.headers.get, headers)) == (ours, "17", "16500", None)
    assert (reply.json["error"]["type"] == "rate_limit_error") == (ours == 429)
    assert routed.calls(reply)[0].skipped == "engine_error"  # so the policy is not blamed


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, MESSAGES], ids=["passed through", "translated"])
@pytest.mark.parametrize(("said", "cached"), [(20, 20), (10**6, 0)])
def test_cached_input_has_its_own_price_unless_its_count_is_impossible(routed, provider, path, stream, said, cached):
    def with_cache(reply):
        (reply.get("usage") or {})["prompt_tokens_details"] = {"cached_tokens": said}

    provider.script = lambda _: Say("hosted", edit=with_cache)
    reply = routed.post(path, question(path, model="big", stream=stream))
    validated(path, reply)
    (call,) = routed.calls(reply)
    uncached = call.input_tokens - cached
    assert call.cost == pytest.approx(uncached * 2.5e-6 + cached * 1.25e-6 + call.output_tokens * 10e-6)


def test_embeddings_are_passed_on_traced_and_paid_for(routed):
    before = routed.project.status()
    with openai.OpenAI(base_url=f"{routed.url}/e/embeds/v1", api_key="unused") as client:
        assert client.embeddings.create(model="any", input="Hi").data[0].embedding == [0.5, 0.25]
    after = routed.project.status()
    assert after["usage"]["cost"] - before["usage"]["cost"] == pytest.approx(0.02) and after["calls"] == before["calls"]
    routed.chat(episode="embeds")
    (span,) = stored_spans(routed.project, episode := stored(routed.project, "embeds"))
    assert (span.attributes["gen_ai.operation.name"], span.parent_id) == ("embeddings", episode.span_id)


def test_embeddings_that_come_first_are_in_the_trace_that_the_agent_names(routed):
    headers = {"traceparent": f"00-{'7' * 32}-{'8' * 16}-01"}
    routed.post("/v1/embeddings", {"model": "any", "input": "Hi"}, headers)
    routed.chat(headers=headers)
    assert len(stored_spans(routed.project, stored(routed.project, "7" * 32))) == 1


def test_embeddings_without_a_route_say_how_to_add_one(served):
    reply = served.post("/v1/embeddings", {"model": "any", "input": "Hi"})
    assert reply.status == 404 and "--route embeddings=" in reply.text


def test_with_everything_routed_serve_needs_no_engine_and_stops_at_max_cost(project, provider):
    provider.script, before = lambda _: "hosted", len(provider.requests)
    with project.serve("--route", "*=openai/gpt-4o", "--max-cost", 0.001, env=provider.env) as served:
        assert [served.chat(text, model="whatever").status for text in ("short", "long " * 100)] == [200, 200]
        eventually(lambda: served.process.poll() is not None or served.chat().status == 402)
        assert served.process.wait(60) == 0
    assert len(provider.requests) - before == 2 and "--max-cost" in served.process.log.read_text()
    assert project.status()["calls"]["trainable"] == 0


def test_eval_keeps_to_its_budget_with_many_episodes_at_once_and_stops_at_a_wrong_key(project, provider):
    provider.script, before = lambda _: Say("42", delay=0.2), len(provider.requests)
    project.tasks(12)
    command = ["eval", "--route", "*=openai/gpt-4o", "--tasks", "tasks.jsonl", "--reward", "exact", "--json"]
    agent = project.agent("print(ask(sys.argv[1], temperature=0.9))")
    result = project.run(*command, "--max-cost", 0.0002, *agent, env=provider.env).json
    assert (result["stopped_at_max_cost"], len(provider.requests) - before) == (True, 2)
    assert provider.requests[-1]["temperature"] == 0

    provider.script = lambda _: refusal(401, f"Incorrect API key provided: {PROVIDER_KEY}")
    before, project.run_dir = len(provider.requests), project.folder / "refused"
    stderr = project.run(*command, "--concurrency", 1, *agent, env=provider.env, code=1).stderr
    assert ("provider's key" in stderr, PROVIDER_KEY in stderr, len(provider.requests) - before) == (True, False, 1)


def test_an_account_without_credit_is_a_refusal_that_stops_a_run_and_a_rate_limit_is_not(provider):
    async def meet(text):
        with pytest.raises(ApiError):
            async with providers.spending("openai/gpt-4o"):
                raise Refusal(429, text)
        return providers.refusal

    providers = Providers(Settings(route={"*": "openai/gpt-4o"}))
    assert asyncio.run(meet('{"error": {"code": "rate_limit_exceeded"}}')) is None
    assert "credit" in asyncio.run(meet('{"error": {"code": "insufficient_quota"}}'))
