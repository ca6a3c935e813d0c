"""The plainest possible computation of what the learner and the engines must agree with. It needs only torch."""

import torch

from lightning_rl.config import Settings
from lightning_rl.engines.modeling.parts import language_model
from lightning_rl.learning.learner.learner import Learner
from lightning_rl.records import PolicyVersion, Totals


def learner_for(model, run_dir, dtype="float32", train_agents=(), **learner):
    """A learner whose adapters are already away from zero, so that every parameter has a gradient.

    Tests make up the engine's log-probabilities, so it masks no outliers.
    """
    learner = {"mask_outliers": False} | learner
    values = {"model": str(model), "dtype": dtype, "train_agents": list(train_agents)}
    made = Learner(Settings(**values, learner={"device": "cpu"} | learner), run_dir, PolicyVersion(0))
    for name, parameter in made.policy.parameters.items():
        if ".lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return made


def row_logprobs(model, prompt_ids, response_ids, temperature=1.0):
    """One call as one row, through the model's own attention and head."""
    body = language_model(model)
    ours = body.config._attn_implementation
    body.set_attn_implementation("eager")
    try:
        ids = torch.tensor([prompt_ids + response_ids], device=model.device)
        logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt_ids) - 1 : -1].float()
    finally:
        body.set_attn_implementation(ours)
    return (logits / temperature).log_softmax(-1)[range(len(response_ids)), response_ids]


def _gradient(learner):
    parameters = learner.policy.parameters.values()
    flat = torch.cat([torch.zeros_like(p).flatten() if p.grad is None else p.grad.flatten() for p in parameters])
    learner.policy.model.zero_grad()
    return flat


def unpacked(learner, samples):
    """The default loss and its gradient, a row per call."""
    total = 0.0
    learner.policy.checkpoint_layers(False)
    for sample in samples:
        with learner.policy.acting_as(sample.role):
            logprobs = row_logprobs(learner.policy.model, sample.prompt_ids, sample.response_ids, sample.temperature)
        importance = (logprobs.detach() - logprobs.new_tensor(sample.logprobs)).exp().clamp(max=2)
        loss = -sample.advantage * sample.weight * ((logprobs - logprobs.detach()).exp() * importance).sum()
        loss.backward()
        total += loss.item()
    return total, _gradient(learner)


def cross_entropy(learner, samples):
    """The mean over all the replies' tokens, and its gradient, by the model's own loss on a row per reply."""
    model, tokens, total = learner.policy.model, totals(samples).tokens, 0.0
    ours = model.config._attn_implementation
    model.set_attn_implementation("eager")
    for sample in samples:
        ids, labels = sample.prompt_ids + sample.response_ids, [-100] * len(sample.prompt_ids) + sample.response_ids
        loss = model(torch.tensor([ids]), labels=torch.tensor([labels])).loss * len(sample.response_ids) / tokens
        loss.backward()
        total += loss.item()
    model.set_attn_implementation(ours)
    return total, _gradient(learner)


def packed(learner, samples):
    """The learner's own figures and gradient."""
    return learner.accumulate(samples, totals(samples)), _gradient(learner)


def totals(samples):
    return Totals(len(samples), len(samples), sum(len(sample.response_ids) for sample in samples))


def relative_error(gradient, expected):
    assert expected.norm() > 0
    return ((gradient - expected).norm() / expected.norm()).item()
