"""DSPy's few-shot optimisers and gepa on its own, on GeoQuery or Banking77, against a model that is already served.

It needs `pip install dspy==3.5.1`, and the example's folder as its `prepare.py` left it. Each peer gets the example
agent's instructions, its training split with the right answers, and `--calls` calls of the model to optimise with.
"""

import argparse
import csv
import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ.update(DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", LITELLM_LOCAL_MODEL_COST_MAP="True")

import dspy
import gepa
import numpy as np
import torch
from openai import OpenAI
from transformers import AutoModel, AutoTokenizer

EMBEDDER, EXAMPLES, VALIDATION, THREADS = "sentence-transformers/all-MiniLM-L6-v2", 5, 25, 32
FORMAT_TOKENS = 24
"""DSPy's replies have markers around the answer, so they may be this much longer than the agent's."""


class Job:
    """One example's data, instructions and mark."""

    def __init__(self, folder: Path, test: str) -> None:
        sys.path.insert(0, str(folder))
        if is_sql := (folder / "geography.sqlite").exists():
            from database import INSTRUCTIONS
            from reward import same_rows

            self.is_right = lambda answer, expected: bool(same_rows({"sql": expected}, answer.split(";")[0]))
        else:
            from agent import INSTRUCTIONS

            self.is_right = lambda answer, expected: answer.strip() == expected
        self.instructions, self.max_tokens = INSTRUCTIONS, 64 if is_sql else 24
        self.train, self.test = _pairs(folder / ("train.jsonl" if is_sql else "train.csv")), _pairs(folder / test)
        random.Random(0).shuffle(self.train)

    def score(self, answer) -> float:
        with ThreadPoolExecutor(THREADS) as pool:
            return float(np.mean(list(pool.map(lambda pair: self.is_right(answer(pair[0]), pair[1]), self.test))))


def _pairs(file: Path) -> list[tuple[str, str]]:
    with file.open(newline="") as lines:
        if file.suffix == ".csv":
            return [(row["text"], row["category"]) for row in csv.DictReader(lines)]
        return [(row["question"], row["sql"]) for row in map(json.loads, lines)]


def _embedder():
    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)

    def embed(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        with torch.inference_mode():
            summed = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(summed).numpy()

    return dspy.Embedder(embed, caching=False)


def with_dspy(job: Job, url: str, calls: int, optimiser: str) -> dict:
    limit = job.max_tokens + FORMAT_TOKENS
    model = dspy.LM("openai/policy", api_base=url, api_key="none", temperature=0, max_tokens=limit, cache=False)
    dspy.configure(lm=model, adapter=dspy.ChatAdapter(use_json_adapter_fallback=False), max_errors=10**6)
    program = dspy.Predict(dspy.Signature("question -> answer", job.instructions))
    examples = [
        dspy.Example(question=question, answer=answer).with_inputs("question") for question, answer in job.train
    ]
    if optimiser == "KNNFewShot":
        compiled = dspy.KNNFewShot(EXAMPLES, examples, _embedder(), max_bootstrapped_demos=0).compile(program)
    else:  # it always tries three programs: no examples, labelled ones, and bootstrapped ones
        compiled = dspy.BootstrapFewShotWithRandomSearch(
            lambda example, predicted, trace=None: job.is_right(predicted.answer, example.answer),
            num_candidate_programs=max(0, calls // (2 * VALIDATION) - 2),
            num_threads=THREADS,
        ).compile(program, trainset=examples[VALIDATION : 2 * VALIDATION], valset=examples[:VALIDATION])
    spent, unread = len(model.history), []

    def answer(question):
        try:
            return compiled(question=question).answer
        except dspy.utils.exceptions.AdapterParseError:
            unread.append(question)
            return ""

    return {"calls": spent, "score": job.score(answer), "replies that it could not parse": len(unread)}


def with_gepa(job: Job, url: str, calls: int) -> dict:
    client, made = OpenAI(base_url=url, api_key="none"), []

    def reply(messages, max_tokens=job.max_tokens, temperature=0):
        made.append(messages)
        asked = {"messages": messages, "max_tokens": max_tokens, "temperature": temperature}
        return client.chat.completions.create(model="policy", **asked).choices[0].message.content

    def evaluator(row, answer):
        return float(job.is_right(answer, row["answer"])), f"The right answer is: {row['answer']}", None

    from gepa.adapters.default_adapter.default_adapter import EvaluationResult

    rows = [{"input": question, "answer": answer, "additional_context": {}} for question, answer in job.train]
    best = gepa.optimize(
        {"instructions": job.instructions},
        rows[VALIDATION:],
        rows[:VALIDATION],
        task_lm=reply,
        evaluator=lambda row, answer: EvaluationResult(*evaluator(row, answer)),
        reflection_lm=lambda prompt: reply([{"role": "user", "content": prompt}], 256, 1),
        max_metric_calls=calls,
    ).best_candidate["instructions"]
    spent, system = len(made), {"role": "system", "content": best}
    score = job.score(lambda question: reply([system, {"role": "user", "content": question}]))
    return {"calls": spent, "score": score, "changed the instructions": best != job.instructions}


def main() -> None:
    peers = ["KNNFewShot", "BootstrapFewShotWithRandomSearch", "gepa"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="examples/geoquery or examples/banking77")
    parser.add_argument("test", help="the file in it to score on")
    parser.add_argument("peer", choices=peers)
    parser.add_argument("--url", default="http://127.0.0.1:8765/v1")
    parser.add_argument("--calls", type=int, default=150)
    given = parser.parse_args()
    job = Job(given.folder.absolute(), given.test)
    if given.peer == "gepa":
        result = with_gepa(job, given.url, given.calls)
    else:
        result = with_dspy(job, given.url, given.calls, given.peer)
    print(json.dumps({"peer": given.peer, "tasks": len(job.test), **result}))


if __name__ == "__main__":
    main()
