"""A teacher's opinion of the tokens that the policy sampled."""

import torch
from transformers import AutoTokenizer

from lightning_rl.engines.modeling.attention import use_tree_attention
from lightning_rl.engines.modeling.loading import load_model
from lightning_rl.engines.modeling.vision import Vision
from lightning_rl.learning.learner import images
from lightning_rl.learning.learner.attention import choose_kernel
from lightning_rl.learning.learner.passes import Passes
from lightning_rl.records import Sample


def have_same_tokens(one_model: str, other_model: str) -> bool:
    one, other = (AutoTokenizer.from_pretrained(model).get_vocab() for model in (one_model, other_model))
    return one == other


class Teacher:
    """A frozen model with the policy's tokenizer. It reads a batch as a prefix tree, as the policy does."""

    def __init__(self, model: str, device: torch.device, dtype: torch.dtype) -> None:
        self._model = load_model(model, device, dtype)
        self._kernel = None if use_tree_attention(self._model) else choose_kernel(self._model, device, dtype)
        self._vision = Vision(self._model, model, {})

    def logprobs(self, samples: list[Sample], token_budget: int) -> list[list[float]]:
        """It has none for a call whose images it would make into other tokens than the policy does."""
        usable = {
            place: images.placed(self._vision, sample)
            for place, sample in enumerate(samples)
            if not images.problem(self._vision, sample)
        }
        passes = Passes(self._model, self._kernel, token_budget, vision=self._vision)
        found = dict(zip(usable, passes.logprobs(list(usable.values())), strict=True))
        return [found.get(place, []) for place in range(len(samples))]
