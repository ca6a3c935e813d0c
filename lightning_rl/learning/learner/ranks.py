"""What the ranks of a learner do together. Alone, each of these is what one process would do anyway.

torchrun starts this module. Every rank then carries out every request, and the first one answers.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rl.system import service
from lightning_rl.system.torchrun import COPIES_VARIABLE

T = TypeVar("T")


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


def is_first_on_machine() -> bool:
    return count() == 1 or os.environ["LOCAL_RANK"] == "0"


def own_copy(path: str | Path) -> str:
    """A path of the run's machine, as this rank reads it. Anything else, such as a hub's name, stays as it is."""
    copies = os.environ.get(COPIES_VARIABLE)
    return f"{copies}{path}" if copies and os.path.exists(f"{copies}{path}") else str(path)


def gathered(value: T) -> list[T]:
    """Every rank's value. No rank goes on before all have come."""
    values = [value] * count()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def by_kind(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Whole tensors, then shards: torch's fused operations do not take both at once."""
    tensors = list(tensors)
    return [kind for shards in (False, True) if (kind := [each for each in tensors if is_shard(each) == shards])]


def assembled(tensors: dict[str, Any], dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """Shards put together in the first rank's main memory, with floats as `dtype`. Every rank must call it."""
    found = {}
    for name, tensor in tensors.items():
        if dtype and tensor.is_floating_point():
            tensor = tensor.to(dtype)
        full = tensor.full_tensor() if is_shard(tensor) else tensor
        if not index():
            found[name] = full.cpu()
    return found


def divided_like(parameter: Any, tensor: Tensor) -> Tensor:
    """A whole tensor, divided as the parameter is."""
    if not (is_shard(parameter) and tensor.ndim):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)


def _layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The members of the outermost lists. A layer's own list, such as one of experts, is part of it."""
    for child in module.children():
        yield from child if isinstance(child, torch.nn.ModuleList) else _layers(child)


def _take_from_first(tensors: list[Tensor], device: torch.device) -> None:
    """Puts them on the device, with the first rank's values. Each stays the same object, so ties between them hold."""
    for tensor, dtype in zip(tensors, gathered([each.dtype for each in tensors])[0], strict=True):
        if tensor.is_meta:
            empty = torch.empty(tensor.shape, dtype=dtype, device=device)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            torch.utils.swap_tensors(tensor, torch.nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty)
        tensor.data = tensor.data.to(device, dtype).contiguous()
        dist.broadcast(tensor.data, 0)


def shard(model: Any, body: Any, device: torch.device) -> None:
    """Divides the layers of the model's body by FSDP2, one at a time. Only the first rank needs to have weights.

    Adapters, embeddings and the head stay whole on every rank: ranks use the head unequally often.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layers = list(_layers(body))
    divided = {each for layer in layers for name, each in layer.named_parameters() if ".lora_" not in name}
    _take_from_first([*(each for each in model.parameters() if each not in divided), *model.buffers()], device)
    whole = set(body.parameters()) - divided
    options = {"mesh": init_device_mesh(device.type, (count(),)), "ignored_params": whole}
    divided.clear()  # or every layer's whole weights would stay on the device
    for layer in layers:
        _take_from_first([each for each in layer.parameters() if each not in whole], device)
        fully_shard(layer, reshard_after_forward=True, **options)  # type: ignore[call-overload]
    fully_shard(body, reshard_after_forward=True, **options)  # type: ignore[call-overload]


def sum_gradients(parameters: list[Tensor]) -> None:
    """Each sample carries its share of the whole batch's loss, so the ranks' gradients add up."""
    if count() == 1:
        return
    # A parameter that no rank has used keeps no gradient, so that Adam leaves it alone.
    used = [any(ranks) for ranks in zip(*gathered([each.grad is not None for each in parameters]), strict=True)]
    sums = []
    for parameter in (each for each, wanted in zip(parameters, used, strict=True) if wanted):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if is_shard(parameter):
            parameter.grad *= count()  # FSDP has taken the mean
        else:
            sums.append(dist.all_reduce(parameter.grad, async_op=True))
    for work in sums:
        work.wait()


def clip_gradients(parameters: list[Tensor], limit: float) -> float:
    """Returns their norm before."""
    kinds = by_kind(each for each in parameters if each.grad is not None)
    if not kinds:  # every call was too long
        return 0.0
    norms: list[Any] = [torch.nn.utils.get_total_norm([each.grad for each in kind]) for kind in kinds]  # type: ignore[misc]
    norm = torch.stack([each.full_tensor() if is_shard(each) else each for each in norms]).norm()
    for kind in kinds:
        torch.nn.utils.clip_grads_with_norm_(kind, limit, norm)
    return norm.item()


def _shared(lines: Iterator[bytes]) -> Iterator[bytes]:
    """The first rank's input. An idle rank waits for it as long as it takes."""
    patient = dist.new_group(backend="gloo", timeout=timedelta(days=3650))
    while True:
        line = [b"" if index() else next(lines, b"")]
        dist.broadcast_object_list(line, group=patient)
        if not line[0]:
            return
        yield line[0]


def main(meeting_place: str, *arguments: str) -> None:
    channel, rank, size = service.Channel(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if on_gpus := torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # If a rank dies, torchrun ends the others. If one is stuck, they give up on it.
    backend, patience = "cpu:gloo,cuda:nccl" if on_gpus else "gloo", timedelta(hours=1)
    dist.init_process_group(backend, timeout=patience, init_method=meeting_place, rank=rank, world_size=size)
    channel.lines, channel.answers = _shared(channel.lines), not rank
    service.run(channel, *arguments)
    if channel.has_failed and COPIES_VARIABLE in os.environ:  # on a node, only its log and its exit can tell
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
