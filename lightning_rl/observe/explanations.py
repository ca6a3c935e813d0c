"""Each reason to skip a call and each way for an episode to go wrong, in words, with what to try."""

from lightning_rl.records import Fault, Skip

INEXACT = {Skip.NO_TOKEN_IDS, Skip.INCOMPLETE_IDS, Skip.BAD_LOGPROBS, Skip.OUT_OF_VOCABULARY}
RUN_DOCTOR = "Run `lightning-rl doctor` against the engine."
_SEE_ENGINE = "See the engine's log, and try a lower --concurrency."
SKIPS: dict[str, tuple[str, str]] = {
    **dict.fromkeys(INEXACT, ("came back without an exact record of their tokens", RUN_DOCTOR)),
    Skip.NOT_TEXT: ("hold something other than text and images", "Leave those agents out of --train-agents."),
    Skip.IMAGE_BY_URL: ("give an image by its address, which is never fetched", "Have the agent send `data:` URLs."),
    Skip.IMAGES_UNSUPPORTED: ("hold images that the learner cannot compute", "The run's log says why."),
    Skip.IMAGE_MISMATCH: (
        "hold images that the engine prepared otherwise than the learner",
        "Start the engine with image_processor_kwargs as its --mm-processor-kwargs.",
    ),
    Skip.CONTEXT_OVERFLOW: ("outgrew the context", "Raise --max-context, or lower --max-tokens or --max-calls."),
    Skip.TOO_LONG: (
        "are too long for the learner",
        "Give it more memory. If it has enough, raise learner.max_call_tokens.",
    ),
    Skip.REFUSED: ("were refused, by the gateway or the engine", "Open one of their episodes to read the refusal."),
    Skip.ENGINE_ERROR: ("failed at the engine", _SEE_ENGINE),
    Skip.OUTAGE: ("are in episodes lost to an outage", _SEE_ENGINE),
    Skip.HUNG_UP: ("never reached the agent", "Raise the agent's own timeout, or lower --concurrency."),
    Skip.NO_REWARD: ("are in episodes without a score", "Check that --reward returns a number for them."),
    Skip.INTERRUPTED: ("are in episodes that were under way when the run stopped", "Let the run go on."),
    Skip.STALE: ("were sampled too many versions ago", "Raise --staleness."),
    Skip.NOT_SAMPLED: (
        "were decoded greedily, or with a seed, a penalty or truncation",
        "Have the agent ask for a temperature above 0, and for no seed, top_p, top_k or penalty.",
    ),
    Skip.LEARNER_FAILED: (
        "are in a batch that kept killing the learner",
        "Lower learner.token_budget, and see its log.",
    ),
    Skip.REOPENED: ("are in episodes that went on after they were trained", "Raise idle_seconds."),
    Skip.REJECTED: (
        "are in guided episodes that the reward rejected",
        "Open one. If its answer is right, mend --reward or lower success_above.",
    ),
    Skip.REDACTED: ("had text redacted", "Narrow the redaction patterns."),
    Skip.FROZEN: ("come from agents that do not learn", "Check the names in --train-agents."),
    Skip.IGNORED: ("come from callers that are not the policy", "Check the names in --ignore-agents."),
    Skip.SIDE_CALL: ("are side calls, such as titles and summaries", "Name their caller in --train-agents."),
    Skip.HOSTED: ("were answered by a hosted model", "Check --route."),
    Skip.NOT_SELECTED: ("were passed over by a selection plugin", "Check the setting `selection`."),
    Skip.IMPORTED: ("were logged elsewhere", "`sft` and --improve prompt can use them."),
    Skip.SHOWN_EXAMPLES: ("were shown users' examples, so their prompt's ids are not kept", "Use --improve both."),
    Skip.REPLAYED: ("were replayed from the record, to begin a branch", "Check --branches."),
}
"""For each reason: what is true of such calls, and what to try."""
OTHER_SKIP = ("were set aside", "Open one of their episodes.")
FAULTS: dict[str, tuple[str, str]] = {
    Fault.NO_START: ("crash before their first model call", "Mend the agent, its command or its environment."),
    Fault.CRASH: ("crash", "Have the agent cope with any reply. The episode shows the reply and the traceback."),
    Fault.TIMEOUT: ("time out", "Raise --timeout, or see in the episode what the agent waits for."),
    Fault.CONTEXT_OVERFLOW: ("outgrow the context", SKIPS[Skip.CONTEXT_OVERFLOW][1]),
    Fault.TOO_MANY_CALLS: ("run out of calls", "Raise --max-calls, or set score_unfinished = true."),
    Fault.TOO_MUCH_OUTPUT: ("print too much", "Have the agent print less."),
    Fault.OVER_LIMIT: ("go over a limit of the sandbox", "Raise it in the table `[isolation]`."),
    Fault.SLOW_REWARD: ("leave an answer on which the reward hangs", "Give --reward a time limit of its own."),
    "outage": ("are lost to outages", _SEE_ENGINE),
    "unscored": ("cannot be scored", "Mend --reward."),
}
"""For each way to go wrong: what such episodes do, and what to try."""
