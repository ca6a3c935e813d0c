"""Branching: the expected gradient on a task small enough to enumerate, then the real command."""

import itertools
import math
from collections import defaultdict
from random import Random

import pytest

from lightning_rl import Batch, Call, Episode, InputError
from lightning_rl.config import Settings
from lightning_rl.episodes import branching
from lightning_rl.gateway.replay import Replay
from lightning_rl.hooks import Method
from lightning_rl.learning.credit import Credit
from lightning_rl.records import Phase, Status
from support.scripted import Say

# Three calls, each a choice of 0 or 1. The policy has one logit for each history.
WAYS = [way for length in range(4) for way in itertools.product((0, 1), repeat=length)]
CHANCE_OF_1 = {way: Random(str(way)).uniform(0.15, 0.85) for way in WAYS}
REWARD = {way: Random(f"reward {way}").random() for way in WAYS}


def chance(way, start=0):
    return math.prod(CHANCE_OF_1[way[:k]] if way[k] else 1 - CHANCE_OF_1[way[:k]] for k in range(start, len(way)))


def endings(begun):
    return [way for way in WAYS if len(way) == 3 and way[: len(begun)] == begun]


def value(begun):
    return sum(chance(way, len(begun)) * REWARD[way] for way in endings(begun))


def true_gradient(state):
    p = CHANCE_OF_1[state]
    return chance(state) * p * (1 - p) * (value((*state, 1)) - value((*state, 0)))


def played(way, blank, numbers):
    start = blank.branch_point or 0
    blank.status, blank.reward = Status.COMPLETED, REWARD[way]
    blank.calls = [
        Call(
            id=(number := next(numbers)),
            index=k,
            episode_id=blank.id,
            response_id=str(number),
            messages=list(way[: k + 1]),
            logprobs=[math.log(chance(way[: k + 1], k))],
            sibling_of="parent" if blank.parent_id and k == start else None,
        )
        for k in range(start, 3)
    ]
    return blank


def expected_gradient(settings, orders, **own):
    """Over every pair of roots, every choice of points that the orders give, and every way that the branches go."""
    credit, total, numbers = Method("credit", "branch", {"branch": own}), defaultdict(float), itertools.count()
    for first, order in itertools.product(itertools.product(endings(()), repeat=2), orders):
        roots = [played(way, Episode(task_id="t", phase=Phase.TRAIN), numbers) for way in first]
        blanks = branching.branches(roots, settings, Random(order))
        starts = [first[blank.parent_id == roots[1].id][: blank.branch_point] for blank in blanks]
        for ways in itertools.product(*map(endings, starts)):
            group = roots + [played(way, blank, numbers) for way, blank in zip(ways, blanks, strict=True)]
            weight = math.prod(map(chance, first)) * math.prod(map(chance, ways, map(len, starts))) / len(orders) / 2
            given = credit(batch=Batch([group]), state={})
            for call in (call for episode in group for call in episode.calls):
                state, action = tuple(call.messages[:-1]), call.messages[-1]
                total[state] += weight * given[call.id] * (action - CHANCE_OF_1[state])
    return total


STATES = [way for way in WAYS if len(way) < 3]


@pytest.mark.parametrize(("branches", "width"), [(1, 1), (2, 2), (3, 1)])
def test_with_uniform_points_the_expected_gradient_is_the_policy_gradient(branches, width):
    found = expected_gradient(Settings(branches=branches, branch_width=width), orders=range(3))
    assert [found[state] for state in STATES] == pytest.approx(list(map(true_gradient, STATES)), abs=1e-12)


def test_uncertain_points_add_to_a_states_gradient_and_never_turn_it():
    found = expected_gradient(Settings(branches=2, branch_at="uncertain"), orders=[0])
    assert found[()] == pytest.approx(true_gradient(()), abs=1e-12)
    ratios = [found[state] / true_gradient(state) for state in STATES[1:]]
    assert all(1 - 1e-9 < ratio < 2 + 1e-9 for ratio in ratios) and max(ratios) > 1.2


def test_without_inheritance_only_forks_have_credit():
    numbers = itertools.count()
    root = played((0, 0, 0), Episode(task_id="t", phase=Phase.TRAIN), numbers)
    sibling, stray = (played(way, branching.branch_of(root, 1), numbers) for way in ((0, 1, 1), (0, 1, 0)))
    stray.diverged = True
    given = Method("credit", "branch", {"branch": {"inherit": False}})(batch=Batch([[root, sibling, stray]]), state={})
    half = (REWARD[0, 1, 1] - REWARD[0, 0, 0]) / 2
    assert list(given.values()) == pytest.approx([0, -half, 0, half, 0, 0, 0])


def test_a_fork_at_a_teammates_call_counts_and_siblings_outlive_their_root():
    numbers, credit = itertools.count(), Method("credit", "branch", {})
    root = played((0, 0, 0), Episode(task_id="t", phase=Phase.TRAIN), numbers)
    siblings = [played(way, branching.branch_of(root, 1), numbers) for way in ((0, 1, 1), (0, 1, 0))]
    half = (REWARD[0, 1, 1] - REWARD[0, 1, 0]) / 2
    assert list(credit(batch=Batch([siblings]), state={}).values()) == pytest.approx([half, half, -half, -half])
    whole = credit(batch=Batch([[root, *siblings]]), state={})
    for episode in (root, *siblings):
        episode.calls = [call for call in episode.calls if call.index != 1]
    assert credit(batch=Batch([[root, *siblings]]), state={}).items() < whole.items()


def test_what_branches_cannot_go_with():
    for settings in ({"credit": "gigpo"}, {"selection": "resample-correct"}):
        with pytest.raises(InputError, match="would misjudge branches"):
            Credit(Settings(branches=2, **settings))


def asking(text, index=0):
    messages = [{"role": "user", "content": text}]
    return Call(episode_id="e", response_id=f"r{index}", index=index, messages=messages, response={"content": ""})


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("aabcd", ["r0", "r1", "r2", "sibling", None]),
        ("dcbaa", [None, "sibling", "r2", "r0", "r1"]),
        ("axabc", ["r0", None, None, None, None]),
        ("acxab", ["r0", "sibling", None, "r1", "r2"]),
    ],
)
def test_concurrent_calls_match_in_any_order_and_a_strange_one_ends_the_replay(order, expected):
    parent = Episode(task_id="t", phase=Phase.TRAIN, calls=[asking(text, k) for k, text in enumerate("aabcd")])
    replay, branch = Replay(parent, 3), branching.branch_of(parent, 3)
    branch.calls = list(map(asking, order))
    for call in branch.calls:
        replay.match(call, 1)
    assert [call.replay_of or (call.sibling_of and "sibling") for call in branch.calls] == expected
    assert branching.diverged(branch, parent) == ("sibling" not in expected)


CHAIN = """
said = [sys.argv[1]]
for turn in range(3):
    said += [ask(*said), "and?" + (os.urandom(4).hex() if os.path.exists("noisy") or said[0] == "clock" else "")]
print(said[-2][:2])
"""


def test_an_unchanged_agent_branches_and_is_replayed(project, engine, scripted_training):
    numbers = itertools.count()
    engine.script = lambda _: f"4{(number := next(numbers)) % 2 + 1} reply {number}"
    project.tasks([{"question": question, "answer": "42"} for question in ("steady", "clock")])
    project.tasks(1, "held.jsonl")
    flags = [*scripted_training, "--eval-tasks", "held.jsonl", "--credit", "branch"]
    assert "needs --branches" in project.run(*flags, *project.agent(CHAIN), code=2).stderr
    result = project.run(*flags, "--branches", 4, "--json", *project.agent(CHAIN))
    (step,) = result.json["steps"]
    assert (step["episodes"], step["branches"], step["diverged"]) == (8, 8, 4)
    assert "4 of 8 branches left their parent's record" in result.stderr

    lines, episodes = project.export(), {each["episode_id"]: each for each in project.export("episodes")}
    fresh = [line for line in lines if line["skipped"] != "replayed"]
    assert len(fresh) == len(engine.requests) < len(lines)
    assert step["tokens_sampled"] == sum(len(line["response_ids"]) for line in fresh if line["phase"] == "train")
    calls = {(line["episode_id"], line["index"]): line for line in lines}
    for (name, index), line in calls.items():
        if (parent := episodes[name]["parent_id"]) and not episodes[name]["diverged"]:
            point, original = episodes[name]["branch_point"], calls[parent, index]
            assert (line["response"] == original["response"]) == (index < point) == (line["advantage"] is None)
            assert (line["messages"] == original["messages"]) == (index <= point)
        elif parent:
            assert not line["advantage"]

    root = next(name for name, each in episodes.items() if each["task_id"] == "0" and each["step"])
    asked = len(engine.requests)
    again = project.run("replay", "run", root, "--json").json
    assert (again["replayed"], again["answer"], len(engine.requests)) == (3, episodes[root]["answer"], asked)
    assert project.run("replay", "run", root, "--from", 1, "--json").json["replayed"] == 1
    project.write("noisy", "")
    assert "left the record at call 1" in project.run("replay", "run", root).stderr
    assert "from 0 to 3" in project.run("replay", "run", root, "--from", 4, code=2).stderr


def test_streams_tool_calls_and_choices_are_replayed_as_they_were(project, engine):
    engine.script = lambda body: [Say("On it", [("add", '{"a": 1}')], "Hm"), Say("Two")][: body.get("n", 1)]
    project.tasks(1)
    agent = project.agent(
        """
        def post(path, **body):
            request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + path, json.dumps(body).encode())
            return urllib.request.urlopen(request).read().decode()

        hello = [{"role": "user", "content": "Hi"}]
        stream = post("/messages", model="m", messages=hello, max_tokens=9, stream=True)
        choices = json.loads(post("/chat/completions", messages=hello, n=2))["choices"]
        print([line for line in stream.splitlines() if "tool_use" in line], [each["message"] for each in choices])
        """
    )
    project.run("eval", "--engine", engine.url, "--tasks", "tasks.jsonl", *agent)
    (original,) = project.export("episodes")
    again = project.run("replay", "run", original["episode_id"], "--json").json
    assert "call_1" in original["answer"] and "Two" in original["answer"]
    assert (again["answer"], again["replayed"], len(engine.requests)) == (original["answer"], 3, 2)


def test_a_schedule_caps_calls_and_a_selection_refills_and_a_loss_takes_several_updates(
    project, engine, scripted_training
):
    turns = defaultdict(lambda: itertools.cycle(["42", "41"]))
    engine.script = lambda body: next(turns[q]) if (q := body["messages"][0]["content"]) in ("q0", "q1") else "0"
    project.tasks(6)
    project.tasks([{"question": "other", "answer": "1"}], "held.jsonl")
    settings = ["schedule=scaling-inter", "methods.scaling-inter.caps=[1]", "selection=refill", "loss=loop"]
    agent = project.agent("print(ask(sys.argv[1]), flush=True); ask('more'); print('too far')")
    result = project.run(
        *scripted_training, "--eval-tasks", "held.jsonl", *(f"--set={each}" for each in settings), "--json", *agent
    )
    (step,) = result.json["steps"]
    assert (step["groups_with_signal"], step["failed"], step["updates"]) == (2, 0, 4)
    assert step["calls"]["skipped"] == {"not_selected": 4 * (step["groups"] - 2)} and step["groups"] > 2
    assert [each["answer"] for each in project.export("episodes") if each["phase"] == "eval"] == ["too far"] * 2


def test_replay_takes_its_task_from_the_file_that_was_evaluated(project, engine, scripted_training):
    project.tasks(6)
    project.run(*scripted_training, *project.agent())
    project.run("eval", "--tasks", project.tasks([{"question": "another", "answer": "42"}], "other.jsonl"))
    replayed = project.run("replay", "run", project.export("episodes")[-1]["episode_id"], "--from", 0, "--json").json
    assert (replayed["diverged"], engine.requests[-1]["messages"][0]["content"]) == (False, "another")
