"""Shows images to a language model that is run over a tree of tokens, for the learner and the embedded engine alike.

Nothing here knows a family. An image goes through the whole model as transformers wrote it, up to the moment when the
language model would start, and what that one is handed is kept: features, positions, and what some models add in deeper
layers. Later passes are given the same. If a trial shows that there is more to it, images are refused.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
import transformers
from torch import Tensor

from lightning_rl.engines.modeling.parts import language_model
from lightning_rl.errors import InputError
from lightning_rl.images import Image, trial_image
from lightning_rl.records import Json

FEATURE_BYTES = 2**31
"""Of the latest images' features, which are kept in the host's memory. The tower is frozen, so they never go stale."""
LAYOUT_BYTES = 2**26
_NOT_EXACT = "it gives their tokens more than features and positions, such as the two-way attention of Gemma 3"
T = TypeVar("T")


class ImagesRefused(ValueError):
    """This model cannot be shown any image."""


class ImageMismatch(ValueError):
    """A prompt's ids are not those that its images become."""


@dataclass(frozen=True)
class Layout:
    """The tokens that an image of some size becomes."""

    ids: np.ndarray
    patches: np.ndarray  # the places among them that get features. The others are ordinary tokens, such as a row's end
    shifts: Tensor | None  # [axes, ids + 1]: position less depth, for each and for all later ones. None if always 0


class Placed(NamedTuple):
    """An image in a sequence."""

    image: Image
    layout: Layout
    start: int  # the depth of its first token


class Run(NamedTuple):
    """Consecutive tokens of a pass that have the same images before them, or around them."""

    depths: range
    images: list[Placed]


class _Recent(Generic[T]):
    """The values that were last used, up to a number of bytes."""

    def __init__(self, limit: int) -> None:
        self._room, self._held = limit, OrderedDict[Hashable, tuple[T, int]]()

    def get(self, key: Hashable) -> T | None:
        if key not in self._held:
            return None
        self._held.move_to_end(key)
        return self._held[key][0]

    def put(self, key: Hashable, value: T, size: int) -> T:
        self._room += self._held.pop(key, (None, 0))[1] - size
        while self._room < 0 and self._held:
            self._room += self._held.popitem(last=False)[1][1]
        self._held[key] = (value, size)
        return value


class _Reached(Exception):
    """The model has come to its language model."""


def _processor(name: str, config: Any) -> Any:
    """With PIL for images, and nothing for videos or sound, so that it needs no torchvision."""
    whole = transformers.PROCESSOR_MAPPING[type(config)]
    attributes = [each for each in whole.get_attributes() if each in ("image_processor", "tokenizer")]
    for_images: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: attributes)})
    processor = for_images.from_pretrained(name)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    return processor


class Vision:
    """A model's way with images. It loads nothing until it meets one. Only one thread may use it, between passes."""

    def __init__(self, model: Any, name: str, options: Json) -> None:
        """`name` has the model's processor, and `options` are for that."""
        self._model, self._name, self._options = model, name, options
        self._layouts = _Recent[Layout](LAYOUT_BYTES)  # by an image's size, which is all that decides it
        self._sizes = _Recent[tuple[int, int]](LAYOUT_BYTES)
        self._features = _Recent[Tensor](FEATURE_BYTES)
        self.encoded_images = 0
        if options:
            self._check_options()

    def _check_options(self) -> None:
        """A processor only warns of an option that it does not know."""
        try:
            known = self._processor.image_processor.valid_kwargs.__annotations__
            if unknown := self._options.keys() - known.keys():
                raise ValueError(f"it has no option {min(unknown)!r}. It has {', '.join(sorted(known))}")
            self._prepared(trial_image().pixels())
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"The processor of {self._name} cannot take image_processor_kwargs: {error}") from None

    @cached_property
    def _processor(self) -> Any:
        if getattr(self._model.config, "vision_config", None) is None:
            raise ImagesRefused("This model takes only text. Send it no images, or give --model one that takes them.")
        try:
            return _processor(self._name, self._model.config)
        except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
            cause = " ".join(str(error).split())[:300]
            raise ImagesRefused(f"The image processor of {self._name} does not load: {cause}") from None

    @cached_property
    def refusal(self) -> str | None:
        """Why the model cannot be shown images. Under FSDP, every rank must ask this at the same time."""
        body = language_model(self._model)
        attention = body.config._attn_implementation
        try:
            _ = self._processor
            body.set_attn_implementation("eager")
            error = self._error_in_trial(trial_image())
            cause = None if error < 0.01 else _NOT_EXACT
        except ImagesRefused as refused:
            return str(refused)
        except torch.OutOfMemoryError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError) as failure:
            cause = f"its vision tower cannot be run apart from its language model ({failure})"
        finally:
            body.set_attn_implementation(attention)
        return cause and (
            f"lightning-rl cannot compute images for {self._name}: {cause}. "
            "vLLM can answer such calls, but they are not trained."
        )

    @torch.no_grad()
    def _error_in_trial(self, image: Image) -> float:
        """Between what the language model makes of its own inputs and of ours."""
        body, pixels = language_model(self._model), image.pixels()
        ids, own_inputs = self._inputs_of_language_model(pixels)
        layout = self._keep(image, pixels.size, ids, own_inputs)[0]
        dtype = self._model.dtype  # an adapter's weights may have another
        with torch.autocast(ids.device.type, dtype, enabled=dtype != torch.float32):
            expected = body(**own_inputs).last_hidden_state.float()
            with self.showing([Run(range(len(ids)), [Placed(image, layout, 1)])]):
                found = body(input_ids=ids[None], use_cache=False).last_hidden_state.float()
        return float((found - expected).abs().mean() / expected.std())

    def layout(self, image: Image) -> Layout:
        """Raises ImagesRefused, or ValueError for an image that cannot be read."""
        if self.refusal:
            raise ImagesRefused(self.refusal)
        size = self._sizes.get(image.digest) or self._sizes.put(image.digest, image.pixels().size, 256)
        return self._layouts.get(size) or self._encode(image)[0]

    def expanded(self, ids: list[int], images: list[Image]) -> tuple[list[int], list[Placed]]:
        """A rendered prompt, with each image's tokens in place of its one placeholder. Raises ValueError."""
        layouts = list(map(self.layout, images))
        places = [place for place, token in enumerate(ids) if token == self._model.config.image_token_id]
        if len(places) != len(images):
            raise ImageMismatch(
                f"The messages have {len(images)} images, but the chat template made a prompt with places for "
                f"{len(places)}. Keep the model's image token out of tools and calls, or name another chat_template."
            )
        whole, placed, done = list[int](), [], 0
        for image, layout, place in zip(images, layouts, places, strict=True):
            whole += ids[done:place]
            placed.append(Placed(image, layout, len(whole)))
            whole += layout.ids.tolist()
            done = place + 1
        return whole + ids[done:], placed

    def starts(self, ids: list[int], images: list[Image]) -> list[int]:
        """Where each image begins in a prompt that an engine has expanded. Raises ValueError."""
        layouts, prompt = list(map(self.layout, images)), np.array(ids)
        patches = np.flatnonzero(prompt == self._model.config.image_token_id)
        counts = np.cumsum([0, *(len(layout.patches) for layout in layouts)])
        if len(patches) != counts[-1]:
            raise ImageMismatch(
                f"The engine made {len(patches):,} tokens of the images, and the learner {counts[-1]:,}."
            )
        starts = [int(patches[before] - layout.patches[0]) for layout, before in zip(layouts, counts, strict=False)]
        for layout, start in zip(layouts, starts, strict=True):
            if not np.array_equal(prompt[start : start + len(layout.ids)], layout.ids):
                raise ImageMismatch("The engine cut an image into other rows or tiles than the learner does.")
        return starts

    @contextmanager
    def showing(self, runs: list[Run]) -> Iterator[None]:
        """Around one pass of the language model, whose tokens are those of the runs, one after another."""
        rows, features, shifts, first = [], [], [], 0
        for depths, images in runs:
            for image, layout, start in images:
                wanted = (layout.patches >= depths.start - start) & (layout.patches < depths.stop - start)
                if wanted.any():
                    rows.append(torch.from_numpy(layout.patches[wanted] + start - depths.start + first))
                    features.append(self._features_of(image)[:, torch.from_numpy(wanted)])
                if layout.shifts is not None and start < depths.stop:
                    own = torch.arange(depths.start - start, depths.stop - start)
                    shifts.append((first, layout.shifts[:, own.clamp(0, len(layout.ids))] * (own >= 0)))
            first += len(depths)
        more: Json = {}
        if shifts:
            positions = torch.cat([torch.arange(run.depths.start, run.depths.stop) for run in runs]).repeat(3, 1)
            for place, shift in shifts:
                positions[:, place : place + shift.shape[1]] += shift
            more["position_ids"] = positions[:, None].to(self._model.device)
        body = language_model(self._model)
        with ExitStack() as hooks:
            if rows:
                places, (embedded, *deeper) = torch.cat(rows).to(self._model.device), torch.cat(features, 1)

                def embed(_: Any, __: Any, output: Tensor) -> Tensor:
                    return output.index_copy(1, places, embedded[None].to(output))

                hooks.enter_context(body.get_input_embeddings().register_forward_hook(embed))
                if deeper:
                    is_patch = places.new_zeros(1, first, dtype=torch.bool).index_fill_(1, places, True)
                    more |= {"visual_pos_masks": is_patch, "deepstack_visual_embeds": deeper}
            if more:
                add = body.register_forward_pre_hook(lambda _, args, given: (args, given | more), with_kwargs=True)
                hooks.enter_context(add)
            yield

    def _features_of(self, image: Image) -> Tensor:
        """[1 + deeper layers, patches, width]"""
        held = self._features.get(image.digest)
        return self._encode(image)[1] if held is None else held

    def _encode(self, image: Image) -> tuple[Layout, Tensor]:
        pixels = image.pixels()
        return self._keep(image, pixels.size, *self._inputs_of_language_model(pixels))

    def _keep(self, image: Image, size: tuple[int, int], ids: Tensor, inputs: Json) -> tuple[Layout, Tensor]:
        own_ids = ids[1:-1].cpu().numpy()
        patches, shifts = np.flatnonzero(own_ids == self._model.config.image_token_id), None
        if (positions := inputs.get("position_ids")) is not None and positions.ndim == 3:  # time, height and width
            shifts = positions[-3:, 0, 1:].cpu() - torch.arange(1, len(ids))
        deeper = inputs.get("deepstack_visual_embeds") or []
        features = torch.stack([inputs["inputs_embeds"][0, patches + 1], *deeper]).cpu()
        self.encoded_images += 1
        layout = self._layouts.put(size, Layout(own_ids, patches, shifts), 40 * len(ids))
        return layout, self._features.put(image.digest, features, features.nbytes)

    def _prepared(self, pixels: Any) -> Any:
        """The model's inputs for the image between two ordinary tokens."""
        processor, options = self._processor, {"add_special_tokens": False, "return_tensors": "pt"}
        text = processor.tokenizer.eos_token + processor.image_token + processor.tokenizer.eos_token
        return processor(text=[text], images=[[pixels]], **self._options, **options)

    @torch.no_grad()
    def _inputs_of_language_model(self, pixels: Any) -> tuple[Tensor, Json]:
        """And the ids that they are for."""
        prepared, caught = self._prepared(pixels).to(self._model.device, self._model.dtype), {}

        def catch(_: Any, __: Any, given: Json) -> None:
            caught.update(given)
            raise _Reached

        hook = language_model(self._model).register_forward_pre_hook(catch, with_kwargs=True, prepend=True)
        with hook, suppress(_Reached):
            self._model.base_model(**prepared, use_cache=False)
        return prepared["input_ids"][0], caught
