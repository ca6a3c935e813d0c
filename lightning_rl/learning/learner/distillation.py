"""A teacher's opinion of the tokens that the policy sampled."""

import torch
from transformers import AutoTokenizer

from lightning_rl.engines.modeling.attention import use_tree_attention
from lightning_rl.engines.modeling.loading import load_model
from lightning_rl.learning.learner.logprobs import sampled_logprobs
from lightning_rl.learning.learner.packing import pack
from lightning_rl.records import Sample


def have_same_tokens(one_model: str, other_model: str) -> bool:
    one, other = (AutoTokenizer.from_pretrained(model).get_vocab() for model in (one_model, other_model))
    return one == other


class Teacher:
    """A frozen model with the policy's tokenizer. It reads a batch as a prefix tree, as the policy does."""

    def __init__(self, model: str, device: torch.device, dtype: torch.dtype, token_budget: int) -> None:
        self._model, self._budget = load_model(model, device, dtype), token_budget
        self._branching = use_tree_attention(self._model) is None

    @torch.no_grad()
    def logprobs(self, samples: list[Sample]) -> list[list[float]]:
        found: dict[int, list[float]] = {}
        for tree in pack(samples, self._budget, self._branching, trunks=False):
            values = sampled_logprobs(self._model, tree, self._branching, with_entropy=False)[0]
            parts = values.split([len(sample.response_ids) for sample in tree.samples])
            found |= {id(sample): part.tolist() for sample, part in zip(tree.samples, parts, strict=True)}
        return [found[id(sample)] for sample in samples]
