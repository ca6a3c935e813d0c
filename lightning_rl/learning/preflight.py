"""Checks, with a few probe calls, that an engine and the learner are talking about the same policy."""

import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import msgspec

from lightning_rl.config import PreflightSettings
from lightning_rl.engines.client import EngineClient, EngineRefused
from lightning_rl.engines.fleet import Fleet
from lightning_rl.engines.template import TEMPLATE_FILE, parsers
from lightning_rl.errors import RunError
from lightning_rl.gateway.requests import NEUTRAL
from lightning_rl.ids import Ids
from lightning_rl.learning.learner.calls import LearnerCalls
from lightning_rl.learning.learner_process import LearnerProcess
from lightning_rl.records import Json, Sample

QUESTION = "Invent a strange story about a lighthouse."
TOOL = {
    "type": "function",
    "function": {"name": "ring_the_bell", "description": "Rings.", "parameters": {"type": "object"}},
}
TEMPERATURE = 0.7
LARGEST_HEALTHY_GAP = 0.15
"""Several times what bfloat16 gives, since we cannot ask a server for its dtype."""

MISSING_IDS = (
    "The engine's reply has no `prompt_token_ids` and `token_ids`, so there is nothing exact to train on. "
    "It must honour `return_token_ids`, as vLLM does: upgrade it, and remove any proxy that drops those fields."
)


@dataclass
class Findings:
    """What the probes showed about one engine."""

    passed: list[str]
    gap: float = 0.0
    tools_problem: str | None = None  # only a fault if the agent uses tools

    @property
    def alarm(self) -> float:
        """The gap above which something is wrong, given the precision that the probe showed."""
        return 1e-3 if self.gap < 2e-4 else max(0.1, 3 * self.gap)


class Preflight:
    """Each failure is a RunError that names the flag which mends it."""

    def __init__(
        self,
        settings: PreflightSettings,
        run_dir: Path,
        fleet: Fleet,
        client: EngineClient,
        learner: LearnerProcess,
        vocabulary: int,
    ) -> None:
        self._settings, self._run_dir, self._fleet = settings, run_dir, fleet
        self._client, self._learner, self._vocabulary = client, learner, vocabulary
        self._engine = f"The engine at {client.url}"
        self._temperature = TEMPERATURE
        self.findings = Findings([])

    async def check(self) -> Findings:
        sample = await self._sample(self._fleet.base)
        self.findings.passed.append("returns token ids and log-probabilities")
        known = max(sample.prompt_ids + sample.response_ids) < self._vocabulary
        if not known or QUESTION not in await self._learner.call(LearnerCalls.decode, ids=sample.prompt_ids.tolist()):
            raise RunError(
                f"{self._engine} has another tokenizer than {self._settings.model}. Give --model the one it serves."
            )
        self.findings.passed.append("has the learner's tokenizer")
        await self._check_logprobs(sample)
        await self._check_tools()
        if self._settings.learner.weights == "full":
            self.findings.passed.append("offers the routes that replace its weights")  # or it would not be ready
        else:
            await self._check_adapters(sample)
        return self.findings

    async def _ask(self, model: str, **more: object) -> Json:
        body = {
            "model": model,
            "messages": [{"role": "user", "content": QUESTION}],
            "logprobs": True,
            "return_token_ids": True,
        }
        reply = await self._client.request("POST", "/v1/chat/completions", body | NEUTRAL | {"seed": 1} | more)
        if not (isinstance(reply, dict) and reply.get("prompt_token_ids") and reply["choices"][0].get("token_ids")):
            raise RunError(MISSING_IDS)
        return reply

    async def _sample(self, model: str) -> Sample:
        reply = await self._ask(model, temperature=TEMPERATURE, max_tokens=12, ignore_eos=True)
        choice = reply["choices"][0]
        logprobs = [entry.get("logprob") for entry in (choice.get("logprobs") or {}).get("content") or []]
        if len(logprobs) != len(choice["token_ids"]) or None in logprobs:
            raise RunError(
                f"{self._engine} gives no usable `logprobs` for each token. Is it running with --max-logprobs 0?"
            )
        return Sample(
            prompt_ids=Ids.of(reply["prompt_token_ids"]),
            response_ids=choice["token_ids"],
            logprobs=logprobs,
            temperature=self._temperature,
        )

    async def _gap(self, sample: Sample, adapter: str | None = None) -> float:
        ours = await self._learner.call(LearnerCalls.score, sample=sample, adapter=adapter)
        return fmean(abs(a - b) for a, b in zip(ours, sample.logprobs, strict=True))

    async def _check_logprobs(self, sample: Sample) -> None:
        gap = await self._gap(sample)
        unscaled = await self._gap(msgspec.structs.replace(sample, temperature=1.0)) if gap > 1e-3 else gap
        if unscaled < min(gap, LARGEST_HEALTHY_GAP):
            if self._settings.temperature != 1:
                raise RunError(
                    f"{self._engine} reports log-probabilities before temperature. "
                    "Start it with --logprobs-mode processed_logprobs."
                )
            gap, self._temperature = unscaled, 1.0  # at temperature 1 the two modes are the same
        if gap > LARGEST_HEALTHY_GAP:
            raise RunError(
                f"{self._engine} and the learner differ by {gap:.2f} per token in log-probability, so they do not "
                "hold the same weights. Give --model the model that it serves, and start it afresh, without "
                "--quantization and with --logprobs-mode processed_logprobs."
            )
        self.findings.gap = gap
        self.findings.passed.append(f"agrees with the learner on log-probabilities, within {gap:.0e} per token")

    async def _check_tools(self) -> None:
        file = self._run_dir / TEMPLATE_FILE
        parser = parsers(file.read_text())[0] or "NAME"
        how = "Start it with" if self._settings.attached else "Add to vllm.args:"
        fix = f"{how} --chat-template {file} --enable-auto-tool-choice --tool-call-parser {parser}"
        try:
            reply = await self._ask(self._fleet.base, tools=[TOOL], max_tokens=1)
        except EngineRefused:
            self.findings.tools_problem = f"{self._engine} refuses requests with tools. {fix}"
            return
        if "ring_the_bell" in await self._learner.call(LearnerCalls.decode, ids=reply["prompt_token_ids"]):
            self.findings.passed.append("shows tools to the model")
        else:
            self.findings.tools_problem = (
                f"{self._engine} drops tools from the prompt, so the model never sees them. {fix}"
            )

    async def _check_adapters(self, plain: Sample) -> None:
        nonce = secrets.token_hex(4)
        name, path = f"{self._fleet.prefix}-v-probe-{nonce}", f"versions/probe-{nonce}"
        try:
            await self._learner.call(LearnerCalls.write_probe, sample=plain, adapter=path)
            await self._client.load_adapter(name, await self._fleet.share(self._client, path))
            sample = await self._sample(name)
            await self._client.unload_adapter(name)
            adapted, ignored = await self._gap(sample, path), await self._gap(sample)
        finally:
            shutil.rmtree(self._run_dir / path, ignore_errors=True)
        if adapted > ignored / 2:
            how = "ignores it" if ignored < LARGEST_HEALTHY_GAP else "applies only part of it"
            raise RunError(
                f"{self._engine} accepts an adapter and {how}, so nothing learnt would reach the agent. "
                "Check that it runs with --enable-lora and no --lora-target-modules. "
                "If it has no LoRA for this model, use --set learner.weights=full."
            )
        self.findings.passed.append("applies adapters")
