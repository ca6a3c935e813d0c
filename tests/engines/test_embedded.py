"""What the contract suite cannot reach: a full cache, sampling's distribution, and text that arrives in any pieces."""

import json
import queue
import random
from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_rl import InputError
from lightning_rl.engines.embedded import blocks
from lightning_rl.engines.embedded.cache import PrefixCache
from lightning_rl.engines.embedded.chat import Chat
from lightning_rl.engines.embedded.model import CachedModel
from lightning_rl.engines.embedded.replies import Reply
from lightning_rl.engines.embedded.sampling import Options, Sampler, draw
from lightning_rl.engines.embedded.scheduler import Scheduler, Sequence
from lightning_rl.engines.embedded.tool_calls import CALL_OPEN, FORMATS
from support.reference import row_logprobs

CPU = torch.device("cpu")


def generate(scheduler, prompts, length, temperature=1.0):
    draws, ended = [[] for _ in prompts], queue.Queue()

    def listener(own):
        def on_token(drawn):
            own.append(drawn)
            if len(own) == length:
                ended.put(None)
            return len(own) < length

        return on_token

    for seed, (prompt, own) in enumerate(zip(prompts, draws, strict=True)):
        scheduler.submit(
            Sequence(
                list(prompt),
                None,
                Sampler(random.Random(seed), Options(temperature=temperature)),
                listener(own),
                ended.put,
            )
        )
    assert [ended.get(timeout=120) for _ in prompts] == [None] * len(prompts)
    return draws


@pytest.mark.parametrize("family", ["llama", "qwen", "sliding", "mixed"])
def test_sequences_stay_exact_in_a_cache_too_small_for_them_all(tiny_model, family):
    model = CachedModel(str(tiny_model(family)), CPU, torch.float32, 60 * 768)
    assert model.capacity == 60
    rng, reference = random.Random(0), AutoModelForCausalLM.from_pretrained(tiny_model(family))
    prompts = [[1, 2, 3] * rng.randint(0, 4) + rng.choices(range(3), k=rng.randint(1, 25)) for _ in range(20)]
    for prompt, draws in zip(prompts, generate(Scheduler(model), prompts, 12), strict=True):
        expected = row_logprobs(reference, prompt, [drawn.token for drawn in draws])
        assert [drawn.logprob for drawn in draws] == pytest.approx(expected.tolist(), abs=1e-3)


def test_weights_published_in_16_bits_stay_exact_and_so_do_those_that_replace_them(tiny_model, tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.bfloat16).save_pretrained(tmp_path)
    model = CachedModel(str(tmp_path), CPU, torch.float32, 2**20)
    for weights in (tmp_path, tiny_model()):
        reference = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32)
        (draws,) = generate(Scheduler(model), [[1, 2, 3]], 12)
        expected = row_logprobs(reference, [1, 2, 3], [drawn.token for drawn in draws])
        assert [drawn.logprob for drawn in draws] == pytest.approx(expected.tolist(), abs=2e-5)
        model.reload(str(tiny_model()))


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("family", ["llama", "sliding", "mixed"])
def test_long_replies_to_short_prompts_attend_apart_and_stay_exact(tiny_model, family, in_place, monkeypatch):
    monkeypatch.setattr("lightning_rl.engines.embedded.in_place.suits", lambda *_: in_place)
    monkeypatch.setattr(blocks, "_apart", apart := Mock(wraps=blocks._apart))
    scheduler = Scheduler(CachedModel(str(tiny_model(family)), CPU, torch.float32, 2**22))
    reference = AutoModelForCausalLM.from_pretrained(tiny_model(family))
    prompts = [[1, 2, 3, *range(10 * n, 11 * n)] for n in range(6)]
    for prompt, draws in zip(prompts, generate(scheduler, prompts, 40), strict=True):
        expected = row_logprobs(reference, prompt, [drawn.token for drawn in draws])
        assert [drawn.logprob for drawn in draws] == pytest.approx(expected.tolist(), abs=1e-3)
    assert apart.called


@pytest.mark.parametrize(
    ("heads", "groups", "window", "has_sinks"), [(6, 2, None, False), (4, 4, 3, True), (3, 1, 1, True)]
)
def test_keys_read_in_place_give_what_copied_ones_do(heads, groups, window, has_sinks):
    torch.manual_seed(0)
    slots = torch.randperm(90).tolist()  # after evictions, a path's slots are in no order
    sequences = [(slots[:4] + slots[start:stop], 1) for start, stop in ((4, 5), (5, 40), (40, 70))]
    query, sinks = torch.randn(heads, 3, 8), torch.randn(heads) if has_sinks else None
    key, value = torch.randn(90, groups, 8), torch.randn(90, groups, 12)
    key[slots[70:]] = value[slots[70:]] = torch.nan  # free slots hold anything
    (in_place,), (copying,) = (blocks.blocks_of(sequences, CPU, in_place) for in_place in (True, False))
    assert (type(in_place), type(copying)) == (blocks.InPlaceBlock, blocks.Block)
    arguments = (query, key.transpose(0, 1), value.transpose(0, 1), 0.3 if window else None, window, sinks)
    torch.testing.assert_close(in_place.attend(*arguments), copying.attend(*arguments))


@pytest.mark.parametrize("in_place", [True, False])
def test_short_replies_to_a_long_prompt_read_it_once(in_place):
    (block,) = blocks.blocks_of([([*range(500), 500 + n], 1) for n in range(8)], CPU, in_place)
    assert block.keys.shape == (1, 508)


def test_a_shared_prefix_and_identical_continuations_are_computed_once(tiny_model):
    scheduler = Scheduler(CachedModel(str(tiny_model()), CPU, torch.float32, 2**20))
    generate(scheduler, [list(range(50))] * 8, 5, temperature=0)
    assert scheduler.computed_tokens == 50 + 4
    generate(scheduler, [[*range(50), 99]], 1)
    assert scheduler.computed_tokens == 50 + 4 + 1


def test_a_long_conversation_is_prefilled_in_chunks_and_keeps_its_cache_across_turns(tiny_model, monkeypatch):
    monkeypatch.setattr("lightning_rl.engines.embedded.scheduler.STEP_PAIRS", 30_000)
    model = CachedModel(str(tiny_model()), CPU, torch.float32, 2**22)
    monkeypatch.setattr(model, "run", run := Mock(wraps=model.run))
    scheduler, history = Scheduler(model), random.Random(0).choices(range(256), k=900)
    for length in (600, 750, 900):  # no turn holds the reply before it
        (draws,) = generate(scheduler, [history[:length]], 3)
    assert scheduler.computed_tokens == 900 + 3 * 2
    assert max(len(call.args[0][0].tokens) for call in run.call_args_list) == 30_000 // 600
    reference = AutoModelForCausalLM.from_pretrained(tiny_model())
    expected = row_logprobs(reference, history, [drawn.token for drawn in draws])
    assert [drawn.logprob for drawn in draws] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_full_cache_takes_the_end_of_an_idle_conversation_and_leaves_its_beginning():
    cache, path, again = PrefixCache(100), [], []
    cache.extend("root", path, list(range(100)), 100)
    cache.touch(path)
    cache.evict(10, [])
    assert cache.extend("root", again, list(range(100)), 100) == 10


def test_a_step_that_fails_tells_its_sequences_and_later_ones_run(tiny_model):
    scheduler, errors = Scheduler(CachedModel(str(tiny_model()), CPU, torch.float32, 2**20)), queue.Queue()
    beyond_vocabulary = [10**6]
    scheduler.submit(Sequence(beyond_vocabulary, None, Sampler(random.Random(0), Options()), bool, errors.put))
    assert isinstance(errors.get(timeout=120), IndexError)
    assert len(generate(scheduler, [[1, 2, 3]], 4)[0]) == 4


def test_a_reply_that_cannot_be_read_ends_no_other(tiny_model):
    scheduler, errors = Scheduler(CachedModel(str(tiny_model()), CPU, torch.float32, 2**20)), queue.Queue()
    fails_late = Mock(side_effect=[*[True] * 50, ValueError()])
    scheduler.submit(Sequence([1], None, Sampler(random.Random(0), Options()), fails_late, errors.put))
    assert len(generate(scheduler, [[1, 2, 3]], 60)[0]) == 60
    assert isinstance(errors.get(timeout=120), ValueError)


def test_a_request_sets_the_templates_variables_but_not_the_template(tiny_model):
    model = CachedModel(str(tiny_model()), CPU, torch.float32, 2**20)
    chat = Chat(model, AutoTokenizer.from_pretrained(tiny_model()), "{{ mood }}", 100)
    options = {"mood": "calm", "chat_template": "mine"}
    assert chat.prompt({"messages": [{"role": "user"}], "chat_template_kwargs": options}) == list(b"calm")


def test_a_hybrid_model_is_refused_with_the_way_out(tiny_model):
    with pytest.raises(InputError, match="--engine vllm"):
        CachedModel(str(tiny_model("hybrid")), CPU, torch.float32, 2**20)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.9}, [0.526, 0.316, 0.158, 0]),
        ({"min_p": 0.5}, [0.625, 0.375, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_their_reported_probabilities(options, expected):
    sampler, logits = Sampler(random.Random(0), Options(**options)), torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    sampler.adjust(logits, [], 0)
    (draws,) = draw(logits[None], [[sampler] * 10_000])
    counts = Counter(drawn.token for drawn in draws)
    assert [counts[token] / 10_000 for token in range(4)] == pytest.approx(expected, abs=0.015)
    assert all(abs(2.718282**drawn.logprob - expected[drawn.token]) < 1e-3 for drawn in draws)


def read(pieces, streamed):
    reply, message = (
        Reply(["STOP"], lambda text: FORMATS["hermes"].parse(text, []), CALL_OPEN, thinking=False),
        Counter(),
    )
    deltas = []
    for piece in pieces:
        reply.add(piece)
        if reply.stopped_by:
            break
        deltas += [reply.delta(final=False)] if streamed else []
    deltas.append(reply.delta(final=True))
    message = {name: "".join(delta.get(name, "") for delta in deltas) for name in ("reasoning", "content")}
    return message | {"calls": [call["function"] for delta in deltas for call in delta.get("tool_calls", [])]}


def test_reasoning_text_and_calls_are_told_apart():
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    function = {"name": "f", "arguments": '{"a": 1}'}
    assert read(f"<think>hm</think>Sure.{call}\n{call}", True) == {
        "reasoning": "hm",
        "content": "Sure.",
        "calls": [function] * 2,
    }
    assert read(call[:30], True) == {"reasoning": "", "content": call[:30], "calls": []}


MARKUP = [
    "<think>",
    "</think>",
    CALL_OPEN,
    "</tool_call>",
    '{"name": "f"}',
    '{"name": "f", "arguments": ',
    "STOP",
    "ST",
]


@settings(max_examples=400)
@given(
    st.lists(
        st.sampled_from([*MARKUP, "<", "}", "[" * 2000, "NaN", "1e999", '"\\ud800"', "\n"]) | st.text(max_size=3),
        max_size=8,
    )
)
def test_any_text_streams_to_the_message_that_it_is_whole(fragments):
    text = "".join(fragments)
    whole = read([text], False)
    assert read(fragments, True) == whole
    assert len(text) > 200 or read(text, True) == whole
    for call in whole["calls"]:
        json.loads(call["arguments"].encode(), parse_constant=pytest.fail)


def test_rows_that_are_drawn_together_get_what_each_would_alone():
    logits = torch.randn(4, 50, generator=torch.Generator().manual_seed(0))

    def groups():
        shapes = enumerate([(1, 3), (0, 2), (1, 1), (0, 5)])
        return [
            [Sampler(random.Random(f"{row} {n}"), Options(temperature=t, top_logprobs=n)) for n in range(size)]
            for row, (t, size) in shapes
        ]

    together = draw(logits, groups())
    assert together == [draw(row[None], [group])[0] for row, group in zip(logits, groups(), strict=True)]
    assert [drawn.token for drawn in together[1]] == [logits[1].argmax()] * 2
