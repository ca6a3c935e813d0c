"""LangSmith's runs, and its feedback on them."""

from lightning_rl.episodes.logs.entries import Log, Passed, as_object, decoded, first, plain_keys, seconds
from lightning_rl.episodes.logs.messages import add_traced_call, reply_of
from lightning_rl.records import Json
from lightning_rl.text import as_text


def is_run(row: Json) -> bool:
    return "runtype" in row


def is_feedback(row: Json) -> bool:
    return {"runid", "key"} <= row.keys()


def read_run(row: Json, log: Log, outer_trace: str | None = None, outer_run: str | None = None) -> None:
    """A trace has the id of its outermost run, which also ends the first part of `dotted_order`."""
    run, parent = as_text(row["id"]), row.get("parentrunid") or outer_run
    outermost = (row.get("dottedorder") or "").partition(".")[0].partition("Z")[2]
    trace = as_text(row.get("traceid") or outer_trace or outermost or parent or run)
    extra = as_object(row.get("extra"))
    metadata, parameters = as_object(extra.get("metadata")), as_object(extra.get("invocation_params"))
    log.add_span(trace, run, parent, metadata.get("lc_agent_name"))
    if row["runtype"] not in ("llm", "chat_model"):
        log.passed[Passed.NOT_A_CALL] += 1
    elif row.get("error"):
        log.passed[Passed.FAILED] += 1
    else:
        facts = {
            "model": metadata.get("ls_model_name") or first(parameters, "model", "model_name"),
            "tools": first(parameters, "tools", "functions"),
            "input_tokens": row.get("prompttokens"),
            "output_tokens": row.get("completiontokens"),
            "started": seconds(row.get("starttime")),
            "ended": seconds(row.get("endtime")),
        }
        add_traced_call(log, trace, run, row.get("inputs"), row.get("outputs"), facts)
    for name, summary in as_object(row.get("feedbackstats")).items():
        for comment in [each for each in summary.get("comments") or [] if each] or [None]:
            log.add_score(run, name, summary.get("avg"), comment, trace=trace, span=run)
    for child in decoded(row.get("childruns")) or []:
        read_run(plain_keys(child), log, trace, run)


def read_feedback(row: Json, log: Log) -> None:
    """A `correction` is a better reply, or else a better `score` than an evaluator gave."""
    value, corrected = first(row, "score", "value"), row.get("correction")
    if "score" in as_object(corrected):
        value, corrected = as_object(corrected)["score"], None
    target = {"trace": row.get("traceid"), "span": row["runid"]}
    correction = reply_of(corrected) if corrected else None
    log.add_score(row.get("id"), row["key"], value, row.get("comment"), correction, **target)
