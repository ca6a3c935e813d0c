import msgspec
from hypothesis import given
from hypothesis import strategies as st

from lightning_rl.episodes import reward_worker
from lightning_rl.ids import Ids, packed, shared_prompt
from lightning_rl.records import Call, Episode, Phase, Sample
from lightning_rl.system.compact import CompactEpisode
from lightning_rl.system.service import decode, encode

LONG = list(range(400))
sequences = st.builds(lambda cut, rest: LONG[:cut] + rest, st.integers(0, 400), st.lists(st.integers(-2, 300)))


@given(sequences, sequences)
def test_ids_act_as_the_lists_that_they_hold(one, other):
    ids = Ids.of(one)
    assert (list(ids), len(ids), ids[3:200], ids + other) == (one, len(one), one[3:200], one + other)
    assert ids.extended(packed(other)) is Ids.of(one + other)
    common = ids.common_length(Ids.of(other))
    assert one[:common] == other[:common] and (common == min(len(one), len(other)) or one[common] != other[common])


@given(st.lists(sequences, max_size=6))
def test_samples_cross_between_processes_whole(prompts):
    samples = [Sample(prompt_ids=prompt, response_ids=[1]) for prompt in prompts]
    assert [each.prompt_ids.tolist() for each in decode(encode(samples), list[Sample])] == prompts


def conversation(turns):
    messages = [{"role": "user", "content": f"{turn} " * 500} for turn in range(turns)]
    calls = [
        Call(episode_id="e", response_id="r", messages=messages[:turn], prompt_ids=list(range(1000 * turn)))
        for turn in range(1, turns + 1)
    ]
    return Episode(id="e", task_id="t", phase=Phase.TRAIN, calls=calls)


def test_what_crosses_grows_with_a_conversations_length_and_not_its_square():
    def sizes(episode):
        samples = [Sample(prompt_ids=shared_prompt(call), response_ids=[1]) for call in episode.calls]
        return len(encode(samples)), len(encode(CompactEpisode.of(episode)))

    assert all(
        large < 4.5 * small for small, large in zip(sizes(conversation(10)), sizes(conversation(40)), strict=True)
    )


def test_an_episode_that_has_crossed_gives_its_ids_as_plain_lists():
    crossed = decode(encode(CompactEpisode.of(episode := conversation(3))), CompactEpisode).episode()
    assert crossed == episode and type(crossed.calls[0].prompt_ids) is list


def test_a_reward_function_can_serialise_its_episode():
    episode = Episode(
        task_id="t",
        group_id="g",
        phase=Phase.TRAIN,
        calls=[Call(episode_id="e", response_id="r", messages=[], prompt_ids=[1, 2, 3])],
    )
    sent = msgspec.json.decode(msgspec.json.encode(CompactEpisode.of(episode)))
    assert msgspec.to_builtins(reward_worker._OFFERED["episode"](sent)) == msgspec.to_builtins(episode)
    assert msgspec.to_builtins(CompactEpisode.of(episode).episode(), enc_hook=list) == msgspec.to_builtins(episode)
