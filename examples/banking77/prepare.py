"""Fetches the authors' three files, which lightning-rl and the agent read as they are."""

import argparse
import sys
from pathlib import Path
from urllib.request import urlretrieve

SOURCE = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data"
FILES = ("train.csv", "test.csv", "categories.json")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--from", dest="folder", type=Path, help="a folder that has them, in place of the download")
    folder = parser.parse_args().folder
    for name in FILES:
        address = (folder / name).resolve().as_uri() if folder else f"{SOURCE}/{name}"
        try:
            urlretrieve(address, Path(__file__).with_name(name))
        except OSError as error:
            sys.exit(f"Could not read {address}: {error}\nPut {', '.join(FILES)} in a folder, and name it with --from.")
        print(name)
