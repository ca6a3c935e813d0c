import csv
import json
from contextlib import closing

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from lightning_rl.config import Settings
from lightning_rl.episodes.logs.reading import read_logs
from lightning_rl.episodes.logs.storing import Importer
from lightning_rl.errors import InputError
from lightning_rl.gateway.tracing import otlp
from lightning_rl.gateway.tracing.spans import CONTENT_VARIABLE
from lightning_rl.learning.demonstrations import best_calls
from lightning_rl.observe.exports import traces
from lightning_rl.records import Phase, Skip, Span, Status
from lightning_rl.store import Store
from lightning_rl.store.redaction import Redactor

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
USE = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CONVERSATION = [
    {"role": "system", "content": "You are a forecaster."},
    {"role": "user", "content": "Oslo?"},
    {"role": "assistant", "content": None, "tool_calls": [USE]},
    {"role": "tool", "content": "rain", "tool_call_id": "c1"},
]
ANSWER = {"role": "assistant", "content": "Wet."}
TRACE = "ab" * 16


class Run:
    def __init__(self, store, folder):
        self.store, self.folder = store, folder

    def add(self, *files):
        """Each file is a path, or its rows."""
        paths = [
            write(self.folder / f"{n}.jsonl", each) if isinstance(each, list) else each for n, each in enumerate(files)
        ]
        return Importer(self.store, [Redactor(Settings())]).add(read_logs(paths, self.store.call))

    @property
    def episodes(self):
        return [episode for group in self.store.groups_with_details() for episode in group]


@pytest.fixture
def run(tmp_path):
    with closing(Store(tmp_path, create=True)) as store:
        yield Run(store, tmp_path)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def line(*texts, id=None, **beside):
    *messages, reply = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    response = {"id": id, "choices": [{"message": reply, "finish_reason": "stop"}]}
    return {"request": {"model": "m", "messages": messages}, "response": response, **beside}


def span(attributes, number=1, parent=None, error=None, trace=TRACE):
    ids = {"trace_id": trace, "span_id": f"{number:016x}", "parent_id": parent and f"{parent:016x}"}
    return Span(**ids, name="s", started=1.7e9 + number, ended=1.7e9 + 9, attributes=attributes, error=error)


def said(question, answer):
    return {"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": question, "gen_ai.completion.0.content": answer}


def generation(id, prompt="Hi", reply="Hello", **more):
    return {"id": id, "traceId": "t", "type": "GENERATION", "input": prompt, "output": reply, **more}


def llm_run(inputs, outputs, **more):
    return {"id": "r", "run_type": "llm", "inputs": inputs, "outputs": outputs, **more}


def serialised(kind, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", kind], "kwargs": fields}


ANTHROPIC = {
    "system": "You are a forecaster.",
    "tools": [{"name": "weather", "input_schema": SCHEMA}],
    "messages": [
        {"role": "user", "content": "Oslo?"},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "rain"}]},
    ],
}
ANTHROPIC_REPLY = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "Wet."}]}
RESPONSES = {
    "instructions": "You are a forecaster.",
    "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
    "input": [
        {"role": "user", "content": "Oslo?"},
        {"type": "function_call", "call_id": "c1", **USE["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "rain"},
    ],
}
RESPONSES_REPLY = {
    "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wet."}]}]
}
CHAT, CHAT_REPLY = {"messages": CONVERSATION, "tools": [TOOL]}, {"choices": [{"message": ANSWER}]}
CHUNKS = [
    {"choices": [{"delta": {"content": "We"}}]},
    {"choices": [{"delta": {"content": "t."}, "finish_reason": "stop"}]},
]
GEN_AI = {
    "gen_ai.operation.name": "chat",
    "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "You are a forecaster."}]),
    "gen_ai.tool.definitions": json.dumps(RESPONSES["tools"]),
    "gen_ai.input.messages": json.dumps(
        [
            {"role": "user", "parts": [{"type": "text", "content": "Oslo?"}]},
            {
                "role": "assistant",
                "parts": [{"type": "tool_call", "id": "c1", "name": "weather", "arguments": {"city": "Oslo"}}],
            },
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "rain"}]},
        ]
    ),
    "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [{"type": "text", "content": "Wet."}]}]),
}


def indexed(pattern, use_pattern):
    flat = {pattern.format(n, key): value for n, each in enumerate(CONVERSATION) for key, value in each.items()}
    flat = {name: value for name, value in flat.items() if isinstance(value, str)}
    uses = {use_pattern.format(key): value for key, value in USE["function"].items()}
    return flat | uses | {use_pattern.replace("function.", "").format("id"): "c1"}


OLDER_GEN_AI = indexed("gen_ai.prompt.{}.{}", "gen_ai.prompt.2.tool_calls.0.{}") | {
    "gen_ai.completion.0.content": "Wet.",
    "llm.request.functions.0.name": "weather",
    "llm.request.functions.0.parameters": json.dumps(SCHEMA),
}
OPENINFERENCE = indexed(
    "llm.input_messages.{}.message.{}", "llm.input_messages.2.message.tool_calls.0.tool_call.function.{}"
) | {
    "openinference.span.kind": "LLM",
    "llm.output_messages.0.message.role": "assistant",
    "llm.output_messages.0.message.contents.0.message_content.type": "text",
    "llm.output_messages.0.message.contents.0.message_content.text": "Wet.",
    "llm.tools.0.tool.json_schema": json.dumps(TOOL),
}
LANGCHAIN = [
    serialised("SystemMessage", content="You are a forecaster."),
    serialised("HumanMessage", content="Oslo?"),
    serialised("AIMessage", content="", tool_calls=[{"id": "c1", "name": "weather", "args": {"city": "Oslo"}}]),
    serialised("ToolMessage", content="rain", tool_call_id="c1"),
]
ONE_CALL = {
    "chat": [{"request": CHAT, "response": CHAT_REPLY}],
    "chat stream": [{"request": CHAT, "response": CHUNKS}],
    "chat stream as text": [{"request": CHAT, "response": "".join(f"data: {json.dumps(each)}\n\n" for each in CHUNKS)}],
    "responses": [{"request": RESPONSES, "response": RESPONSES_REPLY}],
    "responses stream": [
        {"request": RESPONSES, "response": [{"type": "response.completed", "response": RESPONSES_REPLY}]}
    ],
    "anthropic": [{"request": ANTHROPIC, "response": ANTHROPIC_REPLY}],
    "anthropic stream": [
        {
            "request": ANTHROPIC,
            "response": [
                {"type": "message_start", "message": {"id": "msg_1"}},
                {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
                {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Wet."}},
                {"type": "message_stop"},
            ],
        }
    ],
    "batch": [
        {"custom_id": "a", "response": {"status_code": 200, "body": CHAT_REPLY}, "error": None},
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": CHAT},
    ],
    "gen_ai": [otlp.encode([span(GEN_AI)])],
    "older gen_ai": [otlp.encode([span(OLDER_GEN_AI)])],
    "openinference": [otlp.encode([span(OPENINFERENCE)])],
    "langfuse trace": [{"id": "t", "observations": [generation("g", CHAT, ANSWER)], "scores": []}],
    "langfuse page": [{"data": [generation("g", json.dumps(CHAT), "Wet.")], "meta": {"page": 1}}],
    "langfuse of langchain": [generation("g", [*CONVERSATION, {"role": "tool", "content": TOOL}], ANSWER)],
    "langfuse of anthropic": [generation("g", ANTHROPIC, ANTHROPIC_REPLY["content"])],
    "langsmith of langchain": [
        llm_run(
            {"messages": [LANGCHAIN]},
            {"generations": [[{"text": "Wet.", "message": serialised("AIMessageChunk", content="Wet.")}]]},
            extra={"invocation_params": {"tools": [TOOL]}},
        )
    ],
    "langsmith of openai": [{"id": "top", "run_type": "chain", "child_runs": [llm_run(CHAT, CHAT_REPLY)]}],
    "langsmith of responses": [llm_run(RESPONSES, RESPONSES_REPLY)],
}


@pytest.mark.parametrize("rows", ONE_CALL.values(), ids=ONE_CALL)
def test_every_format_gives_the_same_call_and_gives_it_once(run, rows):
    assert run.add(rows).calls == 1
    again = run.add(rows, rows)
    assert (again.episodes, again.calls) == (0, 0)
    (episode,) = run.episodes
    (call,) = episode.calls
    assert (episode.phase, episode.status, episode.answer) == (Phase.IMPORTED, Status.COMPLETED, "Wet.")
    assert (call.messages, call.tools, call.response) == (CONVERSATION, [TOOL], ANSWER)
    assert (call.agent, call.skipped, call.finish_reason) == ("forecaster", Skip.IMPORTED, "stop")


def test_a_log_that_has_grown_extends_its_episodes(empty_store, tmp_path):
    run, start = Run(empty_store, tmp_path), [line("a", "b"), line("x", "y", reward=0)]
    run.add(start)
    added = run.add([*start, line("a", "b", "c", "d", reward=1, comment="good")])
    assert (added.episodes, added.calls, added.calls_already_there, added.scores) == (0, 1, 2, 1)
    assert [(len(each.calls), each.answer, each.reward) for each in run.episodes] == [(2, "d", 1), (1, "y", 0)]


def test_conversations_that_open_alike_stay_apart(run):
    run.add([line("a", "b", id="1"), line("a", "b", id="2"), line("a", "b", "c", "d"), line("a", "b", "e", "f")])
    assert [len(each.calls) for each in run.episodes] == [2, 2]


def test_different_calls_with_one_id_are_both_kept(run):
    run.add([line("a", "b", id="same", reward=1), line("c", "d", id="same", reward=0)])
    assert [(each.answer, each.reward) for each in run.episodes] == [("b", 1), ("d", 0)]
    assert run.store.call("same").response["content"] == "b"


def test_a_response_goes_on_from_one_that_was_imported_earlier(run):
    later = {"request": {"previous_response_id": "resp_1", "input": "Sure?"}, "response": RESPONSES_REPLY}
    assert run.add([later]).passed_over == {"part of the prompt is not in the log": 1}
    run.add([{"request": RESPONSES, "response": RESPONSES_REPLY | {"id": "resp_1"}}])
    run.add([later])
    (episode,) = run.episodes
    assert episode.calls[1].messages == [*CONVERSATION[1:], ANSWER, {"role": "user", "content": "Sure?"}]


def test_a_correction_stays_with_its_reply_and_is_imitated(run):
    run.add([line("a", "b", episode_id=7, correction="better"), line("c", "d", episode_id=7, reward=0)])
    assert [
        (each["prompt"][0]["content"], each["completion"][0]["content"]) for each in best_calls(run.store, None)
    ] == [("a", "better")]


def test_an_old_file_does_not_undo_a_later_score(run):
    run.add(old := [line("a", "b", id="r1", reward=0)])
    run.add([{"response_id": "r1", "reward": 1}])
    assert run.add(old).scores == 0
    assert run.episodes[0].reward == 1


def test_what_is_passed_over_is_counted_by_reason(run):
    failed = [line("a", "b") | {"response": each} for each in ({"error": {"message": "busy"}}, CHUNKS[:1], None)]
    embedding = {"request": {"input": "a"}, "response": {"object": "list", "data": []}}
    spans = [span({"gen_ai.operation.name": "chat"}), span(said("a", "b"), 2, error="no")]
    others = [
        {"custom_id": "alone", "body": CHAT},
        {"episode_id": "nobody", "reward": 1},
        generation("g", {"args": [1]}),
    ]
    assert run.add([*failed, embedding, otlp.encode(spans), line("a", "b", score="fine"), *others]).passed_over == {
        "failed call": 4,
        "not a chat call": 1,
        "no message text recorded": 1,
        "score without a number": 1,
        "batch line without its other half": 1,
        "score for an unknown trace": 1,
        "messages in an unknown form": 1,
    }


def test_a_trace_is_one_episode_in_which_nested_records_count_once(run):
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "planner", "lightning_rl.reward": 0.5}
    spans = [span(said("c", "d"), 5, 1), span(OPENINFERENCE, 2, 1), span({}, 3, 2), span(GEN_AI, 4, 3), span(agent)]
    export = otlp.encode(spans)
    verdict = {
        "gen_ai.evaluation.name": "tone",
        "gen_ai.evaluation.score.value": 1,
        "gen_ai.evaluation.explanation": "ok",
    }
    (event,) = otlp.encode([span(verdict)])["resourceSpans"][0]["scopeSpans"][0]["spans"]
    export["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["events"] = [{"attributes": event["attributes"]}]
    run.add([export])
    (episode,) = run.episodes
    assert [(call.agent, call.response["content"]) for call in episode.calls] == [("planner", "Wet."), ("planner", "d")]
    assert [(each.name, each.value, each.comment) for each in episode.rewards] == [
        ("reward", 0.5, None),
        ("tone", 1, "ok"),
    ]
    assert (episode.started, episode.ended, episode.answer) == (1.7e9 + 4, 1.7e9 + 9, "d")


@pytest.mark.parametrize("with_length", [False, True])
def test_protobuf_holds_the_same_calls_as_json(run, with_length):
    export = otlp.encode([span(GEN_AI)])
    raw = json_format.ParseDict(otlp._with_base64_ids(export), ExportTraceServiceRequest()).SerializeToString()
    (file := run.folder / "traces").write_bytes((len(raw).to_bytes(4) + raw) * 2 if with_length else raw)
    assert run.add(file).calls == 1
    assert run.add([export]).calls == 0


def test_a_runs_own_export_imports(run, tmp_path, monkeypatch):
    monkeypatch.setenv(CONTENT_VARIABLE, "true")
    run.add([{"request": CHAT, "response": CHAT_REPLY, "reward": 1}])
    (folder := tmp_path / "other").mkdir()
    with closing(Store(folder, create=True)) as store:
        (other := Run(store, folder)).add(list(traces(run.store)))
        (episode,) = other.episodes
    assert (episode.calls[0].messages, episode.reward) == (CONVERSATION, 1)


def test_langfuse_scores_in_a_later_table_reach_their_trace(run):
    times = {"start_time": "2025-01-01 00:00:00.000000", "usage_details": {"input": 3, "output": 2}}
    tool = {"id": "tool", "trace_id": "t", "type": "TOOL", "parent_observation_id": "top"}
    run.add([generation("g1", **times), generation("g2", "More", '{"a":1}', startTime="2025-01-01T00:00:05Z"), tool])
    with (file := run.folder / "scores.csv").open("w") as table:
        csv.writer(table).writerows(
            [
                ["id", "trace_id", "observation_id", "name", "value", "string_value", "data_type", "comment"],
                ["1", "t", "", "right", "1", "True", "BOOLEAN", "yes"],
                ["2", "t", "", "right", "0", "False", "BOOLEAN", "no"],
                ["3", "t", "", "mood", "0", "calm", "CATEGORICAL", ""],
                ["4", "t", "g1", "output", "0", "Good day", "CORRECTION", ""],
                ["5", "t", "tool", "output", "0", "sunny", "CORRECTION", ""],
            ]
        )
    assert run.add(file).passed_over == {"score without a number": 1, "correction that is not for a reply": 1}
    assert run.add(file).scores == 0
    (episode,) = run.episodes
    score, correction = episode.rewards
    assert (score.name, score.value, score.comment) == ("right", 0.5, "yes\nno")
    assert (correction.response_id, correction.correction["content"]) == (episode.calls[0].response_id, "Good day")
    assert (episode.started, episode.calls[0].input_tokens, episode.answer) == (1735689600, 3, '{"a":1}')


def test_langsmith_feedback_needs_only_the_id_of_a_run(run):
    cut_short = {"choices": [{"message": ANSWER, "finish_reason": "length"}], "id": "chatcmpl-1"}
    top = {"id": "top", "run_type": "chain", "feedback_stats": {"speed": {"n": 2, "avg": 0.25}}}
    run.add([top, llm_run(CHAT, cut_short, parent_run_id="top", trace_id="top")])
    overruled = {"run_id": "r", "key": "right", "score": 0, "correction": {"score": 1}}
    run.add([overruled, {"run_id": "top", "key": "note", "correction": {"output": "Rainy."}}])
    (episode,) = run.episodes
    assert {each.name: each.value for each in episode.rewards} == {"speed": 0.25, "right": 1, "correction": 0}
    assert (episode.calls[0].response_id, episode.calls[0].finish_reason) == ("chatcmpl-1", "length")
    assert episode.rewards[-1].correction["content"] == "Rainy."


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"request": {', "line 2: this is not valid JSON"),
        ('{"question": "q"}', "line 2: this is not a log"),
        ('{"request": {"messages": "hi"}, "response": {"choices": []}}', "line 2: this cannot be read"),
        ('{"resourceSpans": [3]}', "line 2: this cannot be read"),
    ],
)
def test_a_broken_line_is_named(run, text, problem):
    (file := run.folder / "log.jsonl").write_text(json.dumps(line("a", "b")) + "\n" + text + "\n")
    with pytest.raises(InputError, match=problem):
        run.add(file)


def test_the_command_makes_a_run_that_exports_and_keeps_its_redaction(project):
    first = write(
        project.folder / "first.jsonl", [line("I am ann@example.com", "Hi", reward=1), line("a", "b", reward=0)]
    )
    result = project.run("import", first, "--run-dir", "run", "--set", "redaction=['patterns']", "--json")
    assert (result.json["episodes"], result.json["scores"]) == (2, 2)
    assert "lightning-rl sft --data run" in result.stderr
    second = write(project.folder / "second.jsonl", [line("c", "bob@example.com", reward=1, comment="bob@example.com")])
    project.run("import", second, "--run-dir", "run", "--set", "redaction=[]")
    assert len(project.export("sft")) == 2
    assert len(project.export("transitions", "--credit", "grpo")) == 3
    assert not any(b"example.com" in file.read_bytes() for file in project.run_dir.glob("store.*"))


def test_bad_input_stores_nothing(project):
    good = write(project.folder / "good.jsonl", [line("a", "b")])
    assert "no file at gone.jsonl" in project.run("import", good, "gone.jsonl", "--run-dir", "run", code=2).stderr
    assert "has no task" in project.run("import", good, "--run-dir", "run", "--reward", "exact", code=2).stderr
    assert not project.run_dir.exists()


def test_a_served_run_takes_an_import_and_a_judge_scores_it_once(project, gateway):
    project.write(
        "length.py",
        """
        from lightning_rl import hookimpl

        SCORES_LIVE = True

        @hookimpl(specname="reward")
        def score(episode):
            return len(episode.calls)
        """,
    )
    settings = (project.run_dir / "settings.json").read_text()
    rows = [line("a", "b", id="r1"), line("x", "y"), line("a", "b", "c", "d")]
    for count, judged in ((2, 2), (3, 1)):
        file = write(project.folder / "log.jsonl", rows[:count])
        assert (
            project.run("import", file, "--run-dir", "run", "--reward", "length.py", "--json").json["judged"] == judged
        )
    assert gateway.post("/v1/rewards", {"response_id": "r1", "value": 1}).status == 200
    with closing(Store(project.run_dir)) as store:
        assert [each.reward for each in Run(store, None).episodes] == [2, 1]
    assert (project.run_dir / "settings.json").read_text() == settings
