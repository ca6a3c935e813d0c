"""What an episode's example is, which examples a call gets, and where they go."""

import asyncio

import pytest

from lightning_rl.config import Settings
from lightning_rl.gateway.additions import EpisodeAdditions, Insertion
from lightning_rl.learning.corrections import as_corrected
from lightning_rl.learning.prompt.examples import examples_of, size_of
from lightning_rl.learning.prompt.nearest import unit_vector
from lightning_rl.learning.prompt.retrieval import Retrieval
from lightning_rl.records import Additions, Call, Episode, Phase, PolicyVersion, Reward, Serving
from lightning_rl.store import examples
from lightning_rl.system.wire import tool_call

SYSTEM = {"role": "system", "content": "You are a clerk."}


def user(text):
    return {"role": "user", "content": text}


def said(text, *calls):
    return {"role": "assistant", "content": text} | ({"tool_calls": list(calls)} if calls else {})


def call(messages, reply=None, index=0, agent="clerk", **more):
    return Call(
        episode_id="", response_id=f"r{index}", messages=messages, response=reply, index=index, agent=agent, **more
    )


def episode(*calls, task="new", phase=Phase.TRAIN, **more):
    return Episode(task_id=task, phase=phase, calls=list(calls), **{"policy_version": 1} | more)


def fill(store, answers, opening=(SYSTEM,), additions=None, agent="clerk", vector=None):
    """Adds a version that has these examples, each of the task that is named by its answer."""
    if not store.state.versions.read():
        store.state.versions.append(PolicyVersion(0))
    store.state.versions.append(
        PolicyVersion(number := store.state.latest_version + 1, prompt=additions or Additions())
    )
    for question, answer in answers.items():
        store.add_episode(solved := episode(call([*opening, user(question)], said(answer), agent=agent), task=answer))
        (example,) = examples_of(solved, Settings())
        example.vector = vector and unit_vector(vector(question)).tobytes()
        examples.add(store, [example], number)


def prompted(store, messages, of=None, embed=None, agent="clerk", **prompt):
    retrieval, of = Retrieval(Settings(prompt=prompt), store, embed), of or episode()
    shown = asyncio.run(retrieval.choose(of.policy_version, of, call(messages, agent=agent)))
    return retrieval.insertion(shown).into_chat(messages)


def replies(messages):
    return [each["content"] for each in messages if each["role"] == "assistant"]


def test_an_example_is_each_agents_thread_with_every_tool_call_answered():
    uses = [tool_call("a", "add", '{"x": 1}'), tool_call("b", "add", "")]
    first, result = (
        [SYSTEM, user("shot"), said("fixed"), user("Sum?")],
        {"role": "tool", "tool_call_id": "a", "content": "2" * 9999},
    )
    solved = episode(
        call(first, said(None, *uses) | {"reasoning": "Hm"}),
        call([user("Check it.")], said("Fine."), 1, "checker"),
        call([*first, said(None, *uses), result], said("Two."), 2),
        call([user("A title?")], said("Sums"), 3, skipped="side_call"),
        call([user("Go on")], said("And th"), 4, "rambler", finish_reason="length"),
    )
    clerk, checker = examples_of(solved, Settings())
    assert [each["role"] for each in clerk.turns] == ["user", "assistant", "tool", "tool", "assistant"]
    assert (clerk.question, clerk.turns[1]["tool_calls"][1]["function"]["arguments"]) == ("Sum?", "{}")
    assert "reasoning" not in clerk.turns[1] and len(clerk.turns[2]["content"]) < 700
    assert (checker.agent, checker.turns) == ("checker", [user("Check it."), said("Fine.")])


def test_a_corrected_example_ends_at_its_correction():
    calls = [call([user("One?")], said("7")), call([user("One?"), said("7"), user("Two?")], said("8"), 1)]
    for response_id, expected in (("r0", ["right"]), (None, ["7", "right"])):
        wrong = episode(*calls, rewards=[Reward(0, response_id=response_id, correction="right")])
        (example,) = examples_of(as_corrected(wrong), Settings())
        assert replies(example.turns) == expected


def test_a_users_correction_of_a_later_turn_is_found_by_that_turn():
    calls = [call([user("Hi")], said("Hello")), call([user("Hi"), said("Hello"), user("Refund?")], said("No"), 1)]
    chat = episode(*calls, phase=Phase.LIVE, rewards=[Reward(0, correction="Yes")])
    (example,) = examples_of(as_corrected(chat), Settings())
    assert (example.question, example.task_id, replies(example.turns)) == ("Refund?", "", ["Hello", "Yes"])


def test_the_nearest_comes_last_and_a_task_never_gets_its_own(empty_store):
    fill(empty_store, {"my card is lost": "lost", "my card has expired": "expired", "the exchange rate": "rate"})
    asked = [SYSTEM, user("I lost my card")]
    assert replies(prompted(empty_store, asked, examples=2)) == ["expired", "lost"]
    assert "lost" not in replies(prompted(empty_store, asked, episode(task="lost")))
    # A held-out task may have a training task's id by chance, so there the question tells.
    assert replies(prompted(empty_store, asked, episode(task="lost", phase=Phase.EVAL)))[-1] == "lost"
    assert "lost" not in replies(prompted(empty_store, [SYSTEM, user("my card is lost")], episode(phase=Phase.EVAL)))


def test_an_example_reaches_only_its_agent_also_under_the_name_that_an_adapter_gives(empty_store):
    fill(empty_store, {"hello": "hi"})
    assert replies(prompted(empty_store, [SYSTEM, user("hello!")], agent="front-desk")) == ["hi"]
    assert not replies(
        prompted(empty_store, [{"role": "system", "content": "You are a cook."}, user("hello!")], agent="cook")
    )


def test_what_is_added_keeps_to_its_budget_and_a_long_example_gives_way(empty_store):
    additions = Additions({"lessons": {"clerk": "Be brief. " * 9}})
    fill(empty_store, {"card lost": "x" * 600, **{f"card {n}": "y" * 60 for n in range(9)}}, additions=additions)
    asked = [SYSTEM, user("card lost today")]
    messages = prompted(empty_store, asked, max_tokens=150)
    assert replies(messages) == 2 * ["y" * 60] and size_of(messages) - size_of(asked) <= 150


def test_examples_follow_the_agents_fixed_opening_and_precede_a_users_history(empty_store):
    opening = [SYSTEM, user("shot"), said("fixed")]
    fill(empty_store, {"hello": "hi"}, opening)
    assert replies(prompted(empty_store, [*opening, user("hello!")])) == ["fixed", "hi"]
    assert replies(prompted(empty_store, [SYSTEM, user("I am Al"), said("history"), user("hello!")])) == [
        "hi",
        "history",
    ]


def test_instructions_leave_the_cached_parts_of_a_system_prompt_as_they_are():
    cached = {"type": "text", "text": "Long.", "cache_control": {"type": "ephemeral"}}
    (system, _) = Insertion("Be brief.").into_chat([{"role": "developer", "content": [cached]}, user("Hi")])
    assert system["content"] == [cached, {"type": "text", "text": "Be brief."}]
    assert Insertion("Be brief.").into_chat([user("Hi")]) == [{"role": "system", "content": "Be brief."}, user("Hi")]


def test_an_episode_keeps_its_additions_at_another_gateway_until_its_version_is_withdrawn(empty_store):
    fill(empty_store, {"cats": "purr", "dogs": "bark"})
    fill(empty_store, {"cats and more": "meow"})
    empty_store.add_episode(running := episode(phase=Phase.LIVE))

    def at_a_new_gateway(messages, *versions):
        made, serving = call(messages, said("ok")), Serving(version=2, adapters={each: {} for each in versions})
        additions = EpisodeAdditions(Retrieval(Settings(prompt={"examples": 1}), empty_store, None), empty_store)
        insertion = asyncio.run(additions.add_to(made, empty_store.episode(running.id), serving))
        made.episode_id = running.id
        empty_store.add_calls([made])
        return insertion.into_chat(messages)

    first = at_a_new_gateway(opening := [SYSTEM, user("about cats")], 1, 2)
    later = [*opening, said("ok"), user("now dogs")]
    assert replies(first) == ["purr"] and at_a_new_gateway(later, 1, 2)[: len(first)] == first
    assert replies(at_a_new_gateway(later, 2)) == ["bark", "ok"]


def test_an_embedding_model_finds_what_shares_no_word(empty_store):
    def vector(text):
        return [3.0, 0.1] if text in ("kitten", "cat") else [0.1, 2.0]

    async def embed(model, texts):
        assert model == "openai/embedder"
        return list(map(vector, texts))

    fill(
        empty_store,
        {"kitten": "purr", "puppy": "bark"},
        additions=Additions(embedding="openai/embedder"),
        vector=vector,
    )
    assert replies(prompted(empty_store, [SYSTEM, user("cat")], embed=embed, examples=1)) == ["purr"]


@pytest.mark.parametrize("question", ["", "?!", "卡丢了", "word " * 100_000], ids=["empty", "signs", "chinese", "long"])
def test_any_question_gets_examples(empty_store, question):
    fill(empty_store, {"我的卡丢了": "lost", "汇率是多少": "rate"})
    found = replies(prompted(empty_store, [SYSTEM, user(question)]))
    assert len(found) == 2 and (question != "卡丢了" or found[-1] == "lost")
