"""Takes a tree of any size through the model, a few nodes at a time, with the gradient of the whole.

A trunk leaves behind the keys, values and other states of the nodes that later passes go on from. Those passes
see detached copies, which gather gradient. Once they are done, the trunk's backward pass takes the sums through it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.engines.modeling.attention import hidden_states
from lightning_rl.engines.modeling.recurrence import Advance, Chains
from lightning_rl.engines.modeling.vision import Placed, Run, Vision
from lightning_rl.ids import Ids
from lightning_rl.learning.learner import ranks
from lightning_rl.learning.learner.attention.mask import Attention, Kernel, TreeMask
from lightning_rl.learning.learner.logprobs import sampled_logprobs
from lightning_rl.learning.learner.packing import Tree, pack, rows
from lightning_rl.records import Sample


@dataclass
class Pass:
    """Some nodes after their way through the model, and the calls that end among them."""

    size: int
    samples: list[Sample]
    hidden: Tensor  # the last hidden states of the nodes' ancestors, and then their own
    predictors: list[int]  # per token of the calls' replies, its row in `hidden`
    states: dict[str, Tensor]  # of the nodes that have descendants in later passes
    gathered: dict[str, Tensor]  # the gradient that those passes gave them

    def backward(self, loss: Tensor) -> None:
        names = [name for name in self.gathered if self.states[name].requires_grad]
        # The empty sum takes the backward pass through every layer, as it must under FSDP.
        outputs = [loss + self.hidden[:0].sum(), *(self.states[name] for name in names)]
        torch.autograd.backward(outputs, [loss.new_ones(()), *(self.gathered[name] for name in names)])


@dataclass
class _Trunk:
    nodes: range
    unfinished: np.ndarray  # those of them with descendants in later passes, which form a path
    copies: dict[str, Tensor]  # their states
    kept: Pass | None  # without it, the trunk is computed again for its backward pass


class _Work(IntEnum):
    """What a rank wants to do next. The ranks together do the lowest."""

    FORWARD = 0
    FORWARD_AND_BACKWARD = 1
    NONE = 2


@dataclass
class Passes:
    """A model's way through calls. Without a `kernel` it cannot take a tree, and reads each row in one pass."""

    model: Any
    kernel: Kernel | None
    budget: int
    acting: Callable[[], AbstractContextManager[Any]] = nullcontext  # around each forward pass
    sharded: bool = False
    vision: Vision | None = None  # for calls with images

    def over(self, samples: list[Sample]) -> Iterator[Pass]:
        """Where gradient is enabled, each must be given its `backward` before the next is asked for."""
        for tree in [pack(samples)] if self.kernel else rows(samples):
            yield from self._walk(tree)
        self._wait_for_turn(_Work.NONE)

    @torch.no_grad()
    def logprobs(self, samples: list[Sample]) -> list[list[float]]:
        """Of each sample's reply."""
        found: dict[int, list[float]] = {}
        for part in self.over(samples):
            values = iter(sampled_logprobs(self.model, part.samples, part.hidden, part.predictors)[0].tolist())
            found |= {id(sample): [next(values) for _ in sample.response_ids] for sample in part.samples}
        return [found[id(sample)] for sample in samples]

    def _walk(self, tree: Tree) -> Iterator[Pass]:
        trunks: list[_Trunk] = []
        learns = torch.is_grad_enabled()
        for nodes in tree.cuts(self.budget if self.kernel else len(tree.tokens)):
            unfinished = nodes.start + np.flatnonzero(tree.ends[nodes.start : nodes.stop] > nodes.stop)
            waits = learns and len(unfinished) > 0
            # The first trunks keep their activations, up to one more budget's worth.
            keeps = waits and not self.sharded and sum(len(each.nodes) for each in trunks) + len(nodes) <= self.budget
            with torch.set_grad_enabled(keeps if waits else learns):
                done = self._forward(tree, nodes, unfinished, trunks)
            if len(unfinished):
                copies = {name: state.detach().requires_grad_(learns) for name, state in done.states.items()}
                trunks.append(_Trunk(nodes, unfinished, copies, done if keeps else None))
            if not waits:
                yield done
            del done
            while trunks and tree.ends[trunks[-1].nodes.start] <= nodes.stop:
                trunk = trunks.pop()
                if learns:
                    yield self._finished(tree, trunk, trunks)

    def _finished(self, tree: Tree, trunk: _Trunk, before: list[_Trunk]) -> Pass:
        done = trunk.kept or self._forward(tree, trunk.nodes, trunk.unfinished, before)
        done.gathered = {name: copy.grad for name, copy in trunk.copies.items() if copy.grad is not None}
        return done

    def _forward(self, tree: Tree, nodes: range, unfinished: np.ndarray, trunks: list[_Trunk]) -> Pass:
        self._wait_for_turn(_Work.FORWARD_AND_BACKWARD if torch.is_grad_enabled() else _Work.FORWARD)
        with self._showing_images(tree, nodes), self.acting():
            hidden, states = self._run(tree, nodes, unfinished, trunks)
        calls = tree.ending_in(nodes)
        wanted = np.concatenate([np.zeros(0, int), *tree.predictors[calls]])
        places = np.where(wanted < nodes.start, tree.depths[wanted], tree.depths[nodes.start] + wanted - nodes.start)
        return Pass(len(nodes), tree.samples[calls], hidden, places.tolist(), states, {})

    def _showing_images(self, tree: Tree, nodes: range) -> AbstractContextManager[None]:
        if not tree.images:
            return nullcontext()
        if not (vision := self.vision):
            raise ValueError("Calls with images need the model's `Vision`.")
        runs = [
            Run(depths, [Placed(image, vision.layout(image), start) for image, start in images])
            for depths, images in tree.chains(nodes)
        ]
        return vision.showing(runs)

    def _run(
        self, tree: Tree, nodes: range, unfinished: np.ndarray, trunks: list[_Trunk]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        def on_device(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(self.model.device)

        own = np.arange(nodes.start, nodes.stop)
        if not (kernel := self.kernel):
            row = on_device(tree.tokens)[None]
            return self.model.base_model(input_ids=row, use_cache=False).last_hidden_state[0], {}
        # In depth-first order, whatever a node sees before the pass is an ancestor of the pass's first node.
        ancestors = [each.unfinished[tree.ends[each.unfinished] > nodes.start] for each in trunks]
        past = [(each.copies, len(path)) for each, path in zip(trunks, ancestors, strict=True)]
        keys, wanted = np.concatenate([*ancestors, own]), on_device(unfinished - nodes.start)
        ends, depths = on_device(tree.ends[keys] - nodes.start), on_device(tree.depths[keys])
        states: dict[str, Tensor] = {}
        is_first_time = True

        def after_past(name: str, state: Tensor) -> Tensor:
            if len(unfinished):
                part = state.index_select(0, wanted)
                if is_first_time:
                    states[name] = part
            return torch.cat([*(copies[name][:length] for copies, length in past), state]) if past else state

        @cache
        def attention(window: int | None) -> Attention:
            return kernel(TreeMask.of(ends, depths, len(nodes), window))

        def attend(
            layer: int,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            scale: float | None,
            window: int | None,
            sinks: Tensor | None,
        ) -> Tensor:
            query, key, value = (each.transpose(0, 1).to(value.dtype) for each in (query, key, value))
            key, value = after_past(f"key {layer}", key), after_past(f"value {layer}", value)
            return attention(window)(query, key, value, scale, sinks)

        @cache
        def chains() -> Chains:
            """Of a recurrent layer, later passes need only the states of the nodes that they hang from."""
            forks = unfinished[np.diff(tree.ends[unfinished], append=0) < 0]
            return Chains(tree.depths[own], (forks - nodes.start).tolist(), self.model.device)

        def recur(layer: int, advance: Advance, inputs: Tensor) -> Tensor:
            name = f"state {layer} at depth "
            earlier = (item for copies, _ in past for item in copies.items() if item[0].startswith(name))
            outputs, kept = chains().run(advance, inputs, {int(key.removeprefix(name)): copy for key, copy in earlier})
            if is_first_time:
                states.update({f"{name}{depth}": state for depth, state in kept.items()})
            return outputs

        hidden = hidden_states(self.model, on_device(tree.tokens[own]), depths[-len(nodes) :], attend, recur)
        hidden, result = after_past("hidden", hidden), dict(states)
        # Checkpointing keeps `attend` in the graph, and calls it again. It must not hold the graph's own tensors.
        is_first_time = False
        states.clear()
        return hidden, result

    def _wait_for_turn(self, work: _Work) -> None:
        """Under FSDP every pass needs every rank's shards, so a rank joins the others' passes, with a lone token."""
        while self.sharded and (next_work := min(ranks.gathered(work))) < work:
            idle = pack([Sample(prompt_ids=Ids.of([0]), response_ids=[0])])
            with torch.set_grad_enabled(next_work == _Work.FORWARD_AND_BACKWARD), self.acting():
                hidden, _ = self._run(idle, range(1), np.zeros(0, int), [])
            if hidden.requires_grad:
                hidden[:0].sum().backward()
