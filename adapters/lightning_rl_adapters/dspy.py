"""DSPy, which has its own HTTP client and caches replies on disk by default."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_rl.episodes.inside.kit import Kit


def adapt(kit: Kit) -> None:
    def redirect(given: dict[str, Any]) -> None:
        request = given["request"]
        headers = {name.lower(): value for name, value in request.headers}
        request.url = kit.route(request.method, request.url, headers, request.body)
        request.headers = list(headers.items())

    for transport in ("_sync:StdlibTransport", "_async:StdlibAsyncTransport"):
        kit.before(f"dspy._vendor.lm15.transports.{transport}.stream", redirect)
    kit.ask("dspy.dsp.utils.settings:settings", _caller)
    for method in ("__call__", "acall"):
        kit.tool(f"dspy.adapters.types.tool:Tool.{method}", lambda given: (given["self"].name, None))
        kit.override(f"dspy.clients.lm:LM.{method}", cache=False, _cache_responses=False)


def _caller(settings: Any) -> str | None:
    """The attribute of the outermost module that holds the running predictor."""
    modules = settings.caller_modules or []
    predictors = modules[0].named_predictors() if len(modules) > 1 else []
    return next((name.split(".")[0] for name, predictor in predictors if predictor is modules[-1]), None)
