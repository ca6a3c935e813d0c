"""The plugin that turns tool spans into rewards."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from lightning_rl import Call, Episode, Reward, Span
from lightning_rl.config import Settings
from lightning_rl.gateway.tracing import otlp
from lightning_rl.hooks import Method
from lightning_rl.learning.credit import Credit
from lightning_rl.records import Phase


def episode(*tools, phase=Phase.TRAIN, first_id=0):
    """Call i ends at second i, and asks for the i-th tool under the id c<i>."""
    made = Episode(task_id="t", phase=phase, turns=len(tools), rewards=[Reward(1.0)])
    for i, name in enumerate(tools):
        response = {"tool_calls": [{"id": f"c{i}", "function": {"name": name}}]} if name else {"content": "code"}
        call = Call(episode_id=made.id, response_id=f"r{i}", messages=[], response=response, ended=i, id=first_id + i)
        call.started = i - 0.1
        made.calls.append(call)
    return made


def use(at, failed, name="sql", call_id=None, operation="execute_tool"):
    attributes = {"gen_ai.operation.name": operation, "gen_ai.tool.name": name}
    attributes |= {"gen_ai.tool.call.id": call_id} if call_id else {}
    ids = {"trace_id": "a" * 32, "span_id": f"{int(at * 10):016}", "parent_id": None}
    return Span(**ids, name=name, started=at, ended=at, attributes=attributes, error="" if failed else None)


def shape(made, spans, **settings):
    return Method("shape", "tool-errors", {"tool-errors": settings})(episode=made, spans=spans)


def values(rewards):
    return pytest.approx({reward.response_id: reward.value for reward in rewards})


def test_two_successes_and_a_failure():
    made = episode("sql", "sql", "sql")
    made.rewards += shape(made, [use(0.5, False), use(1.5, False), use(2.5, True)])
    assert made.total({}) == pytest.approx(1.0333, abs=1e-4)
    assert [made.total({}, response_id=f"r{i}") for i in range(3)] == pytest.approx([0.1 / 3, 0.1 / 3, -0.1 / 3])


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ([use(9, True, call_id="c0")], "r0"),
        ([use(9, True)], "r1"),
        ([use(0.5, True)], "r0"),
        ([use(9, True, name="python")], "r2"),
        ([use(8, True, call_id="c1"), use(9, False, call_id="c1")], "r1"),
    ],
    ids=["by id", "by name", "by time", "written as code", "reported twice"],
)
def test_the_call_that_caused_it(spans, cause):
    assert values(shape(episode("sql", "sql", None), spans)) == {cause: -0.1, None: -0.1}


def test_other_spans_and_tools_used_before_any_call_earn_nothing():
    assert shape(episode("sql"), [use(1, True, operation="retrieval"), use(-1, True)]) == []


def test_the_episodes_reward_can_be_left_alone():
    assert values(shape(episode("sql"), [use(1, True)], in_episode_reward=False, weight=1)) == {"r0": -1}


def test_it_ranks_equally_scored_episodes_under_the_default_credit():
    group = [episode("sql", first_id=place) for place in range(2)]
    for made, failed in zip(group, (False, True), strict=True):
        made.rewards += shape(made, [use(1, failed)])
    assert Credit(Settings()).assign([group], {}).advantages == pytest.approx({0: 0.7071, 1: -0.7071}, abs=1e-3)


def scored(made, spans, **settings):
    """As the scorer and the store leave it."""
    made.rewards += [replace(each, shaped=True) for each in shape(made, spans, **settings)]
    for call in made.calls:
        call.reward = made.total({}, None, call.response_id)
    return made


@pytest.mark.parametrize("in_episode_reward", [True, False])
@pytest.mark.parametrize("method", ["discounted", "mars"])
def test_a_method_that_uses_call_rewards_counts_a_use_once(method, in_episode_reward):
    group = [scored(episode("sql", first_id=n), [use(1, n)], in_episode_reward=in_episode_reward) for n in (0, 1)]
    assert Credit(Settings(credit=method)).assign([group], {}).advantages == pytest.approx({0: 0.1, 1: -0.1})


def test_shaping_that_repeats_no_call_reward_still_counts():
    group = [scored(episode("sql", first_id=n), [use(1, False)]) for n in (0, 1)]
    group[1].rewards.append(Reward(-0.5, "overlong", shaped=True))
    assert Credit(Settings(credit="discounted")).assign([group], {}).advantages == pytest.approx({0: 0.25, 1: -0.25})


@pytest.mark.parametrize(("in_episode_reward", "ignored"), [(True, 0), (False, 1)])
def test_the_default_credit_says_when_shaping_cannot_reach_it(in_episode_reward, ignored):
    made = scored(episode("sql"), [use(1, True)], in_episode_reward=in_episode_reward)
    assert Credit(Settings(shaping="tool-errors")).assign([[made]], {}).ignored_call_rewards == ignored


def nested(*spans):
    """Each is the child of the one before."""
    return [spans[0], *(replace(inner, parent_id=outer.span_id) for outer, inner in pairwise(spans))]


@pytest.mark.parametrize(
    "failure",
    [
        nested(use(2, True, call_id="c0"), use(3, True)),
        nested(use(2, True), use(3, True, call_id="c0")),
        nested(use(2, False), use(3, True, operation="http"), use(4, True, name="server.sql")),
    ],
    ids=["the id outside", "the id inside", "no id, and a span between"],
)
def test_nested_spans_that_report_one_failure_count_once(failure):
    assert values(shape(episode("sql"), [use(1, False), *failure])) == {"r0": 0, None: 0}


def test_a_wrapper_adds_no_use_to_those_that_it_holds():
    wrapper = use(1, True, name="batch")
    inside = [nested(wrapper, use(2 + n, n, call_id=f"x{n}"))[1] for n in (0, 1)]
    assert values(shape(episode("sql"), [wrapper, *inside])) == {"r0": 0, None: 0}


def test_the_tools_of_a_sub_agent_are_its_own_uses():
    spans = nested(use(0.5, False, name="helper", call_id="c0"), use(1.5, True))
    assert values(shape(episode("helper", "sql"), spans)) == {"r0": 0.05, "r1": -0.05, None: 0}


def test_spans_that_are_each_others_parents_still_end():
    first, second = nested(use(1, True), use(2, True))
    spans = [replace(first, parent_id=second.span_id), second, nested(second, use(3, True))[1]]
    assert values(shape(episode("sql"), spans)) == {"r0": -0.1, None: -0.1}


def test_an_agents_failed_span_rewards_its_call_and_leaves_an_evaluations_score(project, engine):
    project.tasks(1)
    agent = project.agent(f"""
        ask("first")
        spans = {otlp.encode([use(4e9, True, name="python")])!r}
        headers = {{"x-api-key": os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}}
        url = os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] + "/v1/traces"
        urllib.request.urlopen(urllib.request.Request(url, json.dumps(spans).encode(), headers))
        print(42)
    """)
    flags = ["--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "exact", "--set", "shaping=tool-errors"]
    assert project.run("eval", *flags, "--json", *agent).json["reward"] == 1
    assert [(line["reward"], line["episode_reward"]) for line in project.export()] == [(-0.1, 1)]
