"""The weights that are trained: one LoRA adapter per role, or the whole model."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file

from lightning_rl.config import WeightSettings
from lightning_rl.engines.modeling.attention import use_tree_attention
from lightning_rl.engines.modeling.loading import choose_device, choose_dtype, hollow_model, load_config, load_model
from lightning_rl.engines.modeling.parts import adaptable_layers, freeze_towers, language_model
from lightning_rl.errors import InputError
from lightning_rl.learning.learner import ranks
from lightning_rl.learning.learner.attention import choose_kernel
from lightning_rl.records import PolicyVersion
from lightning_rl.system.tensor_files import START_ADAPTER, checksum

ADAPTER_FILE = "adapter_model.safetensors"


def lora_config(settings: WeightSettings, model: Any) -> Any:
    return peft.LoraConfig(
        r=settings.learner.lora_rank,
        lora_alpha=settings.learner.lora_alpha,
        target_modules=list(adaptable_layers(model)),
        task_type="CAUSAL_LM",
    )


def save_tensors(tensors: dict[str, torch.Tensor], file: Path) -> None:
    """With a checksum, so that damage is found before the file is used."""
    held = {name: tensors[name].detach().cpu().contiguous() for name in sorted(tensors)}
    crc32 = checksum(tensor.reshape(-1).view(torch.uint8).numpy() for tensor in held.values())
    save_file(held, file, {"crc32": crc32})


def _weight_size(model: Any) -> float:
    """The mean root mean square of its linear layers, which differs tenfold between models."""
    weights = (layer.weight.detach() for layer in adaptable_layers(model).values())
    return fmean(weight.float().norm().item() / weight.numel() ** 0.5 for weight in weights)


def _adapted(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """What peft's plain LoRA layer computes, added in place: peft makes three more tensors the size of the output."""
    rows = inputs.flatten(0, -2)
    outputs = layer.base_layer(rows)
    for name in layer.active_adapters:
        if name in layer.lora_A and not layer.disable_adapters:
            low = layer.lora_A[name](rows).to(outputs.dtype) * layer.scaling[name]
            outputs.addmm_(low, layer.lora_B[name].weight.T.to(low.dtype))
    return outputs.unflatten(0, inputs.shape[:-1])


class Policy:
    """The model with its adapters, loaded as a version has them and ready to be trained."""

    def __init__(self, settings: WeightSettings, run_dir: Path, version: PolicyVersion) -> None:
        torch.manual_seed(settings.seed)
        self._run_dir = run_dir
        self.device = choose_device(settings.learner.device)
        self.dtype = choose_dtype(settings.dtype, self.device)
        full = settings.learner.weights == "full"
        # Trained weights are float32, or small updates would round away. Autocast does the arithmetic in `dtype`.
        source = run_dir / version.weights if version.weights else settings.model
        if full and getattr(load_config(str(source)), "quantization_config", None):
            raise InputError(f"{source} is quantised, so an engine cannot take new weights for it. Train it by LoRA.")
        if ranks.count() > 1 and self.device.type == "mps":
            raise InputError('learner.ranks needs NVIDIA GPUs, or learner.device = "cpu".')
        held_as = torch.float32 if full else self.dtype
        if not settings.learner.sharded:
            self.model = load_model(str(source), self.device, held_as)
        elif ranks.index() == 0:  # the whole may not fit on one GPU
            self.model = load_model(str(source), torch.device("cpu"), held_as)
        else:
            self.model = hollow_model(str(source), held_as)
        self.weight_size = ranks.gathered(0.0 if ranks.index() else _weight_size(self.model))[0]
        if self.model.supports_gradient_checkpointing:  # transformers 5 is renaming this method
            enable = getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)
            enable({"use_reentrant": False})
        # Role names are the user's text; peft needs names that can be attributes.
        self.adapters = {} if full else {role: f"role{place}" for place, role in enumerate(settings.roles)}
        self._peft: Any = None
        self._role: str | None = None
        self._saved: dict[str, dict[str, torch.Tensor]] = {}  # by adapter: its parameters, under their names in a file
        fresh = lora_config(settings, self.model)
        for role, name in self.adapters.items():
            saved = run_dir / version.adapters[role] if version.adapters else None
            self._add_adapter(name, copy(fresh), saved)
        for layer in self.model.modules():
            if type(layer) is peft.tuners.lora.Linear and not (layer.lora_variant or any(layer.lora_bias.values())):
                layer.forward = partial(_adapted, layer)
        if full:
            freeze_towers(self.model)
        embeddings = self.model.get_input_embeddings().weight
        if embeddings is self.model.get_output_embeddings().weight:
            embeddings.requires_grad_(False)  # when vLLM reloads tied weights, it can keep the old output head
        if settings.learner.sharded:
            ranks.shard(self.model, language_model(self.model), self.device)
        with self._peft.disable_adapter() if self._peft else nullcontext():
            self.unpacked_reason = use_tree_attention(self.model)
            self.kernel = None if self.unpacked_reason else choose_kernel(self.model, self.device, self.dtype)
        self.parameters = {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if ".lora_" in name or (full and parameter.requires_grad)
        }

    def _add_adapter(self, name: str, config: Any, saved: Path | None) -> None:
        if saved:
            config = peft.LoraConfig.from_pretrained(saved)
            config.inference_mode = False
        targets = config.target_modules
        if self._peft is None:
            self._peft = peft.get_peft_model(self.model, config, adapter_name=name)
        else:
            self._peft.add_adapter(name, config)
        # peft shortens the names to their endings, and when it reads `down_proj` back, it takes in the experts too.
        self._peft.peft_config[name].target_modules = targets
        if saved:
            try:
                result = peft.set_peft_model_state_dict(self._peft, load_file(saved / ADAPTER_FILE), adapter_name=name)
            except RuntimeError as error:
                raise InputError(f"The adapter in {saved} was made for another model: {str(error)[:300]}") from None
            if result.unexpected_keys:
                raise InputError(
                    f"The adapter in {saved} was made for another model: it has {result.unexpected_keys[0]}."
                )
            if lacking := [key for key in result.missing_keys if ".lora_" in key and f".{name}." in key]:
                raise InputError(f"The adapter in {saved} was made for another model: it lacks {lacking[0]}.")
        self.model.eval()

    @contextmanager
    def acting_as(self, role: str | None) -> Iterator[None]:
        """Computes as `role`, or as the base model for None."""
        # Its cache would keep a copy of every layer until the pass ends, also of those that FSDP has let go.
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            if self._peft is None:
                yield
            elif role is None:
                with self._peft.disable_adapter():
                    yield
            else:
                if role != self._role:
                    self._peft.set_adapter(self.adapters[role])
                    self._role = role
                yield

    @contextmanager
    def at_the_start(self, role: str) -> Iterator[str | None]:
        """Gives the role to act as, in order to compute as version 0 does."""
        if (start := self._run_dir / START_ADAPTER).is_dir():
            with self.borrowing(role, start):
                yield role
        else:
            yield None

    def tensors_to_move(self) -> list[torch.Tensor]:
        self._saved.clear()  # they would go on showing the old place
        return [*self.model.parameters(), *self.model.buffers()]

    def checkpoint_layers(self, on: bool) -> None:
        """Recomputes each layer in the backward pass. The model stays in eval mode, so dropout stays off."""
        for module in self.model.modules():
            if hasattr(module, "gradient_checkpointing"):
                module.training = on

    def save_adapter(self, role: str, folder: Path, noise: float = 0.0) -> None:
        """In peft's format. With `noise`, it writes a disturbed copy."""
        name = self.adapters[role]
        if name not in self._saved:  # peft takes a second to find them, and they are only ever changed in place
            self._saved[name] = peft.get_peft_model_state_dict(self._peft, None, name, save_embedding_layers=False)
        self._peft.peft_config[name].save_pretrained(str(folder))
        tensors = {key: own + noise * torch.randn_like(own) if noise else own for key, own in self._saved[name].items()}
        save_tensors(tensors, folder / ADAPTER_FILE)

    @contextmanager
    def borrowing(self, role: str, folder: Path) -> Iterator[None]:
        """Computes with the adapter in `folder` for a while, in place of the role's own."""
        own = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        peft.set_peft_model_state_dict(self._peft, load_file(folder / ADAPTER_FILE), adapter_name=self.adapters[role])
        try:
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data.copy_(own[name])
