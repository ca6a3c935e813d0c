"""A step of 4 short prompts by 8 replies of 256 tokens, where sharing helps least, beside TRL's GRPOTrainer."""

from benchmarks.beside_trl import Workload, compared
from benchmarks.harness import Options, Result

SUBJECTS = ["a lighthouse", "two rivals", "a lost letter", "a night train"]


def run(options: Options) -> Result:
    batch_size, group_size, tokens = options.size((4, 8, 256), (2, 2, 8))
    requests = [f"Write a long story about {subject}." for subject in SUBJECTS[:batch_size]]
    return compared(options, Workload(options.model, requests, group_size, tokens), "Step with long replies", 2)
