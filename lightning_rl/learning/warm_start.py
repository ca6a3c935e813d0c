"""`sft`: trains a LoRA adapter to imitate replies, on the learner that `train` uses, and can be resumed."""

import math
import shutil
from functools import reduce
from pathlib import Path
from random import Random

import msgspec

from lightning_rl.config import WeightSettings
from lightning_rl.errors import InputError
from lightning_rl.learning.learner.calls import LearnerCalls, Pace
from lightning_rl.learning.learner_process import LearnerProcess
from lightning_rl.records import SHARED_ROLE, Json, PolicyVersion, Sample
from lightning_rl.system.keys import digest
from lightning_rl.system.logs import log
from lightning_rl.system.tensor_files import damage

FORMAT, CHECKPOINTS = 1, 10
LEAST_TO_HOLD_OUT, MOST_HELD_OUT = 100, 200


class Checkpoint(msgspec.Struct):
    """How far it has come. The file is replaced whole, and only after the version that it names has been saved."""

    job: str  # a digest of the examples, and of the settings that decide the result
    format: int = FORMAT
    version: PolicyVersion = PolicyVersion(0)
    losses: list[float | None] = []  # one per step taken; None where no example fitted the memory
    held_out_losses: dict[int, float] = {}  # by step


def split(examples: list[Json], share: float, seed: int) -> tuple[list[int], list[int]]:
    """The places of the training and the held-out examples. Those of one conversation stay on one side."""

    def conversation(example: Json) -> str:
        """Agents may begin with the same worked examples, so it is known by the first question that is its own."""
        turns = (repr(message) for message in example["prompt"] if message["role"] == "user")
        return next((turn for turn in turns if turn not in common), "")

    common = reduce(set.intersection, ({repr(message) for message in example["prompt"]} for example in examples))
    names = list(map(conversation, examples))
    distinct = list(dict.fromkeys(names))
    wanted = min(round(share * len(distinct)), MOST_HELD_OUT) if len(distinct) >= LEAST_TO_HOLD_OUT else 0
    held = set(Random(seed).sample(distinct, wanted))
    training, held_out = (
        [place for place, name in enumerate(names) if (name in held) == side] for side in (False, True)
    )
    return training, held_out


def _refuse_damage(folder: Path, files: list[Path]) -> None:
    for file in files:
        if problem := damage(file):
            raise InputError(f"{file} {problem}. Restore it, or remove {folder} to start again.")


class WarmStart:
    """Works in `folder`, which holds the run's template, and where its checkpoints stay until it is done."""

    def __init__(self, settings: WeightSettings, learner: LearnerProcess, folder: Path, examples: list[Json]) -> None:
        self._settings, self._learner, self._folder, self._examples = settings, learner, folder, examples
        deciding = {"model": True, "seed": True, "chat_template_kwargs": True, "sft": True}
        deciding |= {"image_processor_kwargs": True} if settings.image_processor_kwargs else {}
        kept = settings.model_dump(mode="json", include=deciding | {"learner": {"lora_rank", "lora_alpha"}})
        self._file, job = folder / "checkpoint.json", digest(repr((kept, [digest(repr(each)) for each in examples])))
        self.reached = Checkpoint(job)
        if self._file.exists():
            _refuse_damage(folder, [self._file])
            self.reached = msgspec.json.decode(self._file.read_bytes(), type=Checkpoint)
            saved = (folder / "versions" / str(self.reached.version.number)).rglob("*")
            _refuse_damage(folder, [file for file in saved if file.suffix in (".json", ".safetensors")])
        if self.reached.format > FORMAT or self.reached.job != job:
            raise InputError(
                f"{folder} holds unfinished work with other examples, other settings or a newer lightning-rl. "
                "Put them back to resume, or remove that folder."
            )

    async def run(self) -> Path:
        """Trains, and returns the adapter's folder."""
        settings, reached = self._settings, self.reached
        description = await self._learner.start(reached.version)
        samples = await self._learner.encode((each, settings.chat_template_kwargs) for each in self._examples)
        usable = self._usable(samples, settings.max_context or description["context"] or math.inf)
        training, held = (
            [place for place in places if place in usable]
            for places in split(self._examples, settings.sft.holdout, settings.seed)
        )
        held_out = [samples[place] for place in held]
        if not training:
            raise InputError("The model's chat template makes no token of any reply. Name another in chat_template.")
        if held_out:
            log.info(f"{len(held_out)} of them are held out, to measure the loss on. sft.holdout = 0 trains on all.")
        if reached.losses:
            log.info(f"Resuming after step {len(reached.losses)}.")
        else:
            await self._measure(held_out)
        steps = len(batches := self._batches(training))
        for batch in batches[len(reached.losses) :]:
            shown, pace = [samples[place] for place in batch], Pace(imitation=1 - len(reached.losses) / steps)
            loss = await self._learner.call(LearnerCalls.imitate, shown, pace)
            await self._learner.note_longest_call()
            if all(samples[place].length > self._learner.longest_call for place in training):
                raise InputError(f"All the examples {self._learner.too_long}. Shorten them.")
            any_fits = any(each.length <= self._learner.longest_call for each in shown)
            reached.losses.append(loss if any_fits else None)
            step = len(reached.losses)
            log.info(f"Step {step}/{steps}: " + (f"loss {loss:.3f}" if any_fits else "no example fits"))
            if step == steps or step % math.ceil(steps / CHECKPOINTS) == 0:
                await self._measure(held_out)
                await self._save(step)
        if late := sum(samples[place].length > self._learner.longest_call for place in training):
            log.warning(f"{late} of the examples {self._learner.too_long}, so they were left out.")
        return self._folder / reached.version.adapters[SHARED_ROLE]

    def _usable(self, samples: list[Sample], context: float) -> set[int]:
        """The places of those that have a reply, and are not too long."""
        limit, reason = self._learner.longest_call, self._learner.too_long
        if context <= limit:
            limit, reason = context, f"are longer than the context of {context:,} tokens"
        too_long = [number for number, sample in enumerate(samples, 1) if sample.length > limit]
        if len(too_long) == len(samples):
            raise InputError(f"All the examples {reason}. Shorten them.")
        if too_long:
            log.warning(f"{len(too_long)} of the examples {reason}, so they are left out. The first is {too_long[0]}.")
        return {place for place, sample in enumerate(samples) if sample.response_ids and sample.length <= limit}

    def _batches(self, places: list[int]) -> list[list[int]]:
        """Of all the epochs. A conversation's turns stay in one, so that its history is computed once."""
        conversations: list[list[int]] = []
        before: list[Json] = []
        for place in places:
            prompt = self._examples[place]["prompt"]
            if not (before and len(prompt) > len(before) and prompt[: len(before)] == before):
                conversations.append([])
            conversations[-1].append(place)
            before = prompt
        sft, random, batches = self._settings.sft, Random(self._settings.seed), []
        for epoch in range(math.ceil(sft.epochs)):
            own: list[list[int]] = []
            for conversation in random.sample(conversations, len(conversations)):
                if not own or len(own[-1]) >= sft.batch_size:
                    own.append([])
                own[-1] += conversation
            batches += own[: math.ceil(round((sft.epochs - epoch) * len(own), 9))]
        return batches

    async def _measure(self, held_out: list[Sample]) -> None:
        if held_out:
            loss = await self._learner.call(LearnerCalls.imitation_loss, held_out)
            self.reached.held_out_losses[step := len(self.reached.losses)] = loss
            log.info(f"Held-out loss at step {step}: {loss:.3f}")

    async def _save(self, step: int) -> None:
        before, self.reached.version = self.reached.version, await self._learner.call(LearnerCalls.save, step)
        (draft := self._file.with_suffix(".draft")).write_bytes(msgspec.json.encode(self.reached))
        draft.replace(self._file)
        shutil.rmtree(self._folder / "versions" / str(before.number), ignore_errors=True)
