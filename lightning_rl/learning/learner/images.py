"""Finds a sample's images among the ids of its prompt, or says why that cannot be done."""

from collections.abc import Callable

from msgspec.structs import replace

from lightning_rl.engines.modeling.vision import ImageMismatch, Vision
from lightning_rl.errors import InputError
from lightning_rl.ids import Ids
from lightning_rl.images import images_in
from lightning_rl.learning.learner.calls import ImageProblem
from lightning_rl.records import Json, Sample, Skip


def placed(vision: Vision, sample: Sample) -> Sample:
    """With its `image_starts`. It must have no `problem`."""
    if not sample.images:
        return sample
    return replace(sample, image_starts=vision.starts(sample.prompt_ids.tolist(), sample.images))


def problem(vision: Vision, sample: Sample) -> ImageProblem | None:
    """A sample without ids is one that has yet to be encoded."""
    try:
        if sample.prompt_ids:
            placed(vision, sample)
        else:
            list(map(vision.layout, sample.images))
    except ImageMismatch as error:
        return ImageProblem(Skip.IMAGE_MISMATCH, str(error))
    except ValueError as error:
        return ImageProblem(Skip.IMAGES_UNSUPPORTED, str(error))
    return None


def with_images(vision: Vision, example: Json, encode: Callable[[Json], Sample]) -> Sample:
    """An example to imitate, with its images' tokens. `encode` gives it with one placeholder for each."""
    if images_in(example["completion"]):
        raise InputError("A reply to imitate holds an image. Only prompts can.")
    if not (images := images_in(example["prompt"])):
        return encode(example)
    try:
        if vision.refusal:  # before a template for text stumbles over the parts
            raise ValueError(vision.refusal)
        sample = encode(example)
        ids, found = vision.expanded(sample.prompt_ids.tolist(), images)
    except ValueError as error:
        raise InputError(f"An example with images cannot be imitated. {error}") from None
    return replace(sample, prompt_ids=Ids.of(ids), images=images, image_starts=[each.start for each in found])
