"""This folder is on the agent's PYTHONPATH, so every Python process of an episode starts here, whatever its version."""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]

if sys.version_info >= (3, 9) and "_lightning_rl" not in sys.modules:
    # The folder above becomes a package without going on the path, which would show the agent its neighbours too.
    sys.modules["_lightning_rl"] = type(sys)("_lightning_rl")
    sys.modules["_lightning_rl"].__path__ = [os.path.dirname(_folder)]
    _adapters = [line.split("=", 1) for line in os.environ.get("LIGHTNING_RL_ADAPTERS", "").split("\n") if line]
    __import__("_lightning_rl.imports").imports.install(_adapters)

_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")  # the one that this file hides
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
