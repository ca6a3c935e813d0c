"""Writes GSM8K's training and test tasks, as their authors published them."""

import argparse
import sys
from pathlib import Path
from urllib.request import urlopen

SOURCE = "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data"
FILES = ("train.jsonl", "test.jsonl")


def fetch(folder, name):
    address = (folder / name).resolve().as_uri() if folder else f"{SOURCE}/{name}"
    try:
        with urlopen(address, timeout=60) as response:
            return response.read()
    except OSError as error:
        sys.exit(f"Could not read {address}: {error}\nPut {' and '.join(FILES)} in a folder, and name it with --from.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--from", dest="folder", type=Path, help="a folder with the authors' files, to download nothing"
    )
    folder = parser.parse_args().folder
    for name, content in {name: fetch(folder, name) for name in FILES}.items():
        Path(__file__).with_name(name).write_bytes(content)
        print(f"{name}: {len(content.splitlines())} rows")
