"""Each task's verifier: `python3 -I verify.py` prints 1 if the function gives what cases.json expects, and else 0.

The code under test runs with the verifier's rights, so it could read the cases or write the reward. No sandbox can
prevent that. Here it is first checked to be plain computation: these functions need no files, and few names.
"""

import ast
import builtins
import json
import signal
from pathlib import Path

MODULES = {"math", "statistics", "itertools"}
BUILTINS = "abs all any bool enumerate float int len list map max min range reversed round set sorted str sum zip"
ATTRIBUTES = """
    accumulate add append ceil count factorial floor gcd join log lower mean median mode pairwise pi replace reverse
    sort split sqrt stdev strip upper
"""


def is_plain(node):
    match node:
        case ast.Import(names):
            return {each.name for each in names} <= MODULES
        case ast.ImportFrom(module, names):
            return module in MODULES and {each.name for each in names} <= set(ATTRIBUTES.split())
        case ast.Attribute(_, name, use):
            return name in ATTRIBUTES.split() and isinstance(use, ast.Load)
        case ast.Name(name):
            return not name.startswith("__")
    return not isinstance(node, ast.ClassDef | ast.Match)


def results(source, function, inputs):
    """Raises whatever the code does."""
    if not all(map(is_plain, ast.walk(tree := ast.parse(source)))):
        raise ValueError("the code does more than compute")
    names = {"__builtins__": {name: getattr(builtins, name) for name in [*BUILTINS.split(), "__import__"]}}
    exec(compile(tree, "solution", "exec"), names)
    return [names[function](*json.loads(json.dumps(arguments))) for arguments in inputs]


if __name__ == "__main__":
    signal.alarm(10)
    cases = json.loads(Path(__file__).with_name("cases.json").read_text())
    print(int(results(Path(cases["file"]).read_text(), cases["function"], cases["inputs"]) == cases["expected"]))
