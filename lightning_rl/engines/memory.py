"""Estimates, from a model's config.json alone, the memory that serving and training it take."""

from dataclasses import dataclass

from lightning_rl.config import EngineSettings
from lightning_rl.engines import template
from lightning_rl.engines.launch import Placement
from lightning_rl.errors import InputError
from lightning_rl.records import Json
from lightning_rl.system.logs import log
from lightning_rl.system.machine import memory_bytes
from lightning_rl.text import parse_json, read_text

GIB = 2**30


@dataclass(frozen=True)
class Estimate:
    """What the engine and the learner need of a device, in GiB."""

    parameters: float
    engine: float
    learner: float
    device: float  # the size of one GPU, or of the machine's memory
    shared: bool
    engine_share: float  # of the device
    longest_call: int  # the tokens whose keys and values the learner can hold in the rest
    longest_row: int  # the same for a model that cannot take a tree, and so holds every layer's input

    @property
    def fits(self) -> bool:
        together = self.engine + self.learner if self.shared else max(self.engine, self.learner)
        return together <= self.device and self.engine <= self.engine_share * self.device

    def __str__(self) -> str:
        where = "of the same" if self.shared else "each, on devices of"
        return (
            f"about {self.parameters / 1e9:.2g}B parameters; the engine needs {self.engine:.1f} GiB "
            f"and the learner {self.learner:.1f} GiB {where} {self.device:.0f} GiB"
        )


def estimate(
    config: Json, settings: EngineSettings, placement: Placement, gpus: dict[str, float], learns: bool
) -> Estimate | None:
    """None if the configuration does not describe an ordinary transformer."""
    text = config.get("text_config") or config
    try:
        width, layers, heads = text["hidden_size"], text["num_hidden_layers"], text["num_attention_heads"]
        inner, vocabulary = text["intermediate_size"], text["vocab_size"]
        head = text.get("head_dim") or width // heads
        keys = (text.get("num_key_value_heads") or heads) * head
        experts = text.get("num_experts") or text.get("num_local_experts") or text.get("n_routed_experts") or 1
        feed_forward = 3 * width * (text.get("moe_intermediate_size") or inner) * experts
        per_layer = 2 * width * (heads * head + keys) + feed_forward
    except (KeyError, TypeError):
        return None
    parameters = layers * per_layer + vocabulary * width * (1 if text.get("tie_word_embeddings", True) else 2)

    used = placement.learner + [gpu for replica in placement.replicas for gpu in replica]
    size = 2 if settings.dtype == "bfloat16" or (settings.dtype == "auto" and used) else 4
    context = settings.max_context or min(text.get("max_position_embeddings") or 8192, 8192)
    cache = settings.cache_gb * GIB if placement.kind == "embedded" else 2 * layers * keys * size * context
    copy = 2 if placement.kind == "embedded" and size == 4 and not used else 0  # a CPU decodes from 16-bit weights
    wide_head = 4 * vocabulary * width if size == 2 else 0  # our own processes keep it in float32
    cache += wide_head if placement.kind == "embedded" else 0
    engine = (parameters * (size + copy) + cache) / settings.vllm.tensor_parallel if placement.replicas else 0

    # Full training holds float32 weights, gradients and two moments. A GPU keeps only each layer's input.
    weights: float = parameters * 16 if settings.learner.weights == "full" else parameters * size + wide_head
    if used and settings.learner.sharded:  # only the layers are divided
        weights *= 1 - layers * per_layer / parameters * (1 - 1 / settings.learner.ranks)
    tokens = settings.learner.budget(bool(used))
    layer = size * (10 * width + 5 * inner)
    learner = (weights + tokens * (layer + layers * (size * width if used else layer)) + GIB) * learns
    learner *= 1 if used else settings.learner.ranks
    device = min(gpus[gpu] for gpu in used) if used else memory_bytes() / GIB
    share = settings.vllm.shared_memory_fraction if placement.shared and placement.kind == "vllm" else 1
    shared = placement.shared or not used
    if not device:
        return None

    others = 0 if not shared else share * device * GIB if share < 1 else engine
    room = max(device * GIB - others - learner, 0) / (1 if used else settings.learner.ranks)
    # A call's keys and values, their gradient, and on a CPU the copy of them that a pass keeps.
    per_token = (2 if used else 3) * size * (2 * layers * keys + width)
    call, row = (tokens + int(room / cost) for cost in (per_token, layer + layers * size * width))
    return Estimate(parameters, engine / GIB, learner / GIB, device, shared, share, call, row)


def checked(settings: EngineSettings, placement: Placement, gpus: dict[str, float], learns: bool) -> Estimate | None:
    """Refuses a model that cannot fit, before its weights are downloaded."""
    config = template.model_file(str(settings.model), "config.json")
    found = estimate(parse_json(read_text(config)), settings, placement, gpus, learns) if config else None
    if found and not found.fits:
        message = f"{settings.model} may not fit: {found}. "
        message += "Use a smaller model, --dtype bfloat16, a lower learner.token_budget, or more GPUs."
        if max(found.engine, found.learner) > 1.5 * found.device:
            raise InputError(message)
        log.warning(message)
    return found
