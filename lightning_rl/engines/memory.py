"""Plans, from a model's config.json and the length of its calls, the memory that serving and training it take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from lightning_rl.config import EngineSettings
from lightning_rl.engines import launch, template
from lightning_rl.engines.launch import Machine, Placement, Share
from lightning_rl.errors import InputError
from lightning_rl.records import Json
from lightning_rl.system.logs import log
from lightning_rl.system.machine import memory_bytes
from lightning_rl.text import parse_json, read_text

GIB = 2**30
USUAL_LENGTH = 8192
"""Of the longest call, for as long as nothing says what it is."""
LEAST_BUDGET = 1024
_GEMMA_3 = {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_LEFT_OUT = {"gemma3_text": _GEMMA_3 | {"max_position_embeddings": 131072}}
"""Sizes that a family's published configurations leave to its class in transformers."""


@dataclass(frozen=True)
class Shape:
    """The sizes of a transformer that decide its memory."""

    width: int
    layers: int
    inner: int  # of the feed-forward layers that one token goes through
    cached: int  # the numbers that a token's keys and values take, in all layers
    cached_by_vllm: int  # fewer with latent attention, which it keeps compressed
    vocabulary: int
    in_layers: int  # parameters
    parameters: int
    context: int

    @staticmethod
    def of(config: Json) -> "Shape | None":
        """None if the configuration does not describe an ordinary transformer."""
        given = config.get("text_config") or config
        text: Json = _LEFT_OUT.get(given.get("model_type", ""), {}) | given
        try:
            width, layers, heads = text["hidden_size"], text["num_hidden_layers"], text["num_attention_heads"]
            vocabulary, head = text["vocab_size"], text.get("head_dim") or width // heads
            keys = (text.get("num_key_value_heads") or heads) * head
            experts = text.get("num_experts") or text.get("num_local_experts") or text.get("n_routed_experts") or 1
            inner = (experts > 1 and text.get("moe_intermediate_size")) or text["intermediate_size"]
            in_layers = layers * (2 * width * (heads * head + keys) + 3 * width * inner * experts)
            cached = compressed = 2 * keys
            if rank := text.get("kv_lora_rank"):
                cached = heads * (text["qk_nope_head_dim"] + text["qk_rope_head_dim"] + text["v_head_dim"])
                compressed = rank + text["qk_rope_head_dim"]
        except (KeyError, TypeError):
            return None
        attending = layers - sum(kind in ("linear_attention", "conv") for kind in text.get("layer_types") or [])
        is_tied = text.get("tie_word_embeddings", config.get("tie_word_embeddings", True))
        return Shape(
            width=width,
            layers=layers,
            inner=inner * ((experts > 1 and text.get("num_experts_per_tok")) or 1),
            cached=attending * cached,
            cached_by_vllm=attending * compressed,
            vocabulary=vocabulary,
            in_layers=in_layers,
            parameters=in_layers + vocabulary * width * (1 if is_tied else 2),
            context=text.get("max_position_embeddings") or USUAL_LENGTH,
        )


@dataclass(frozen=True)
class Estimate:
    """What the engine and the learner need of a device, in GiB, for calls of `length` tokens."""

    parameters: float
    weight_bytes: float  # in the run's dtype
    length: int
    engine: float
    learner: float
    weights: float  # the larger of the two's, without any call
    device: float  # the size of one GPU, or of the machine's memory
    engine_room: float
    learner_room: float
    token_budget: int  # the user's, or else the largest that leaves room for such a call
    longest_call: int  # the tokens whose keys and values the learner can hold in the rest
    longest_row: int  # the same for a model that cannot take a tree, and so holds every layer's input

    @property
    def fits(self) -> bool:
        return self.engine <= self.engine_room and self.learner <= self.learner_room

    @property
    def is_hopeless(self) -> bool:
        """Beyond any error of the estimate, and even if the longest calls are skipped."""
        return self.weights > 1.5 * self.device

    def __str__(self) -> str:
        needs = {"engine": (self.engine, self.engine_room), "learner": (self.learner, self.learner_room)}
        parts = [f"the {name} needs {need:.1f} of its {room:.1f} GiB" for name, (need, room) in needs.items() if need]
        size = f"about {self.parameters / 1e9:.2g}B parameters"
        return f"{size}. For calls of {self.length:,} tokens, {' and '.join(parts)}" if parts else size


def estimate(
    config: Json,
    settings: EngineSettings,
    placement: Placement,
    gpus: dict[str, float],
    learns: bool,
    longest_seen: int = 0,
) -> Estimate | None:
    """`gpus` are this machine's, and nodes are taken to have the like. `longest_seen` is of the run's calls so far."""
    used = placement.learner + [gpu for replica in placement.replicas for gpu in replica]
    device = min(gpus[gpu] for gpu in used) * GIB if used else memory_bytes()
    if not (device and (shape := Shape.of(config))):
        return None
    length = min(longest_seen or settings.max_context or USUAL_LENGTH, settings.max_context or shape.context)
    size = 2 if settings.dtype == "bfloat16" or (settings.dtype == "auto" and used) else 4
    wide_head = 4 * shape.vocabulary * shape.width if size == 2 else 0  # our own processes keep it in float32

    engine = served = 0.0
    if placement.starts_engines and placement.kind == "embedded":
        copy = 2 if size == 4 and not used else 0  # a CPU decodes from 16-bit weights
        engine = served = shape.parameters * (size + copy) + wide_head + settings.cache_gb * GIB
    elif placement.starts_engines:
        served = shape.parameters * size / settings.vllm.tensor_parallel
        engine = served + shape.cached_by_vllm * length * size / settings.vllm.tensor_parallel
    share = placement.vllm_share(settings)
    is_side_by_side = (placement.shared and not placement.takes_turns) or bool(placement.replicas and not used)
    beside_learner = (share * device if share else engine) * is_side_by_side
    ranks_here = 1 if used or placement.nodes else settings.learner.ranks
    room = (device - beside_learner) / ranks_here

    # Full training holds float32 weights, gradients and two moments. A GPU keeps only each layer's input.
    weights: float = (
        shape.parameters * 16 if settings.learner.weights == "full" else shape.parameters * size + wide_head
    )
    if settings.learner.sharded:  # only the layers are divided
        weights *= 1 - shape.in_layers / shape.parameters * (1 - 1 / settings.learner.ranks)
    layer = size * (10 * shape.width + 5 * shape.inner)
    in_pass = layer + shape.layers * (size * shape.width if used else layer)
    # Beyond a pass: a call's keys and values, their gradient, and on a CPU the copy of them that a pass keeps.
    in_call = (2 if used else 3) * size * (shape.cached + shape.width)

    def need(budget: int, length: int) -> float:
        return weights + GIB + budget * in_pass + max(length - budget, 0) * in_call

    budget, trained = settings.learner.budget(bool(used)), min(length, settings.learner.max_call_tokens or length)
    # A call for which no budget leaves room will be skipped, and must not slow down the others.
    wanted = trained if need(LEAST_BUDGET, trained) <= room else min(trained, USUAL_LENGTH)
    while not settings.learner.token_budget and budget > LEAST_BUDGET and need(budget, wanted) > room:
        budget //= 2
    spare = max(room - weights - GIB - budget * in_pass, 0)
    return Estimate(
        parameters=shape.parameters,
        weight_bytes=shape.parameters * size,
        length=length,
        engine=engine / GIB,
        learner=need(budget, trained) * learns / GIB,
        weights=max(served, weights * learns) / GIB,
        device=device / GIB,
        engine_room=device * (share or 1) / GIB,
        learner_room=max(room, 0) / GIB,
        token_budget=budget,
        longest_call=budget + int(spare / in_call),
        longest_row=budget + int(spare / (layer + shape.layers * size * shape.width)),
    )


def _changes(settings: EngineSettings, found: Estimate, gpus: int) -> Iterator[tuple[str, Json, int]]:
    """What a user might try, mildest first: its words, the settings that it changes, and the GPUs that it needs."""
    yield "--dtype bfloat16", {"dtype": "bfloat16"}, gpus
    yield "leaving learner.token_budget unset", {"learner": {"token_budget": None}}, gpus
    turns = {"staleness": 0, "vllm": {"shared_memory_fraction": None}}
    yield "--staleness 0 with vllm.shared_memory_fraction unset, so that the two take turns", turns, gpus
    shorter = (found.length >> halvings for halvings in range(1, 6) if found.length >> halvings >= LEAST_BUDGET)
    for length in shorter:
        yield f"--max-context {length}", {"max_context": length}, gpus
    yield "--set learner.weights=lora", {"learner": {"weights": "lora"}}, gpus
    for ranks, width in ((1, 1), (2, 1), (2, 2), (4, 1), (4, 2), (4, 4), (8, 2), (8, 4), (8, 8)) if gpus else ():
        words = [f"learner.ranks={ranks}", "learner.parallel=fsdp"] * (ranks > 1)
        words += [f"vllm.tensor_parallel={width}"] * (width > 1)
        more = {"learner": {"ranks": ranks, "parallel": "fsdp"}, "vllm": {"tensor_parallel": width}, "gpus": None}
        yield f"{ranks + width} such GPUs{' with ' * bool(words)}{', '.join(words)}", more, ranks + width


def remedies(
    config: Json,
    settings: EngineSettings,
    learns: bool,
    found: Estimate,
    gpus: dict[str, float],
    nodes: Sequence[Share] = (),
) -> list[str]:
    """The changes of which each alone would make it fit. Of those that differ only in degree, the mildest."""
    fitting: dict[str, str] = {}
    machines = [Machine([*chain(*node.replicas), *node.learner], has_vllm=True) for node in nodes]
    for words, changes, count in _changes(settings, found, len(gpus)):
        tables = {
            name: getattr(settings, name).model_copy(update=own)
            for name, own in changes.items()
            if isinstance(own, dict)
        }
        changed = settings.model_copy(update=changes | tables)
        assumed = gpus if count == len(gpus) else {str(number): found.device for number in range(count)}
        try:
            placement = launch.place(changed, learns, list(assumed), () if "gpus" in changes else machines)
        except InputError:
            continue
        if (then := estimate(config, changed, placement, assumed, learns, found.length)) and then.fits:
            fitting.setdefault(" ".join(changes), words)
    return list(fitting.values())


def checked(
    settings: EngineSettings,
    placement: Placement,
    gpus: dict[str, float],
    learns: bool,
    longest_seen: int = 0,
    is_strict: bool = False,
) -> Estimate | None:
    """Refuses a model that cannot fit, before its weights are downloaded. Unless strict, a near miss may be tried."""
    if not (file := template.model_file(str(settings.model), "config.json")):
        return None
    config = parse_json(read_text(file))
    found = estimate(config, settings, placement, gpus, learns, longest_seen)
    if not found:
        log.warning(f"No memory is planned for {settings.model}, since its sizes or the device's are unknown.")
    elif not found.fits:
        own = remedies(config, settings, learns, found, gpus, placement.nodes)
        advice = f"It would fit with one of these: {'; '.join(own)}." if own else "Use a smaller model, or larger GPUs."
        message = f"{settings.model} may not fit: it has {found}. {advice}"
        if is_strict or found.is_hopeless:
            raise InputError(message + " --improve prompt needs no learner." * (found.learner > found.learner_room))
        log.warning(message)
    return found
