"""Langfuse's traces, observations and scores, from its API, its export button or its blob storage."""

from lightning_rl.episodes.logs.entries import Log, Passed, as_object, decoded, first, plain_keys, seconds
from lightning_rl.episodes.logs.messages import add_traced_call, reply_of
from lightning_rl.records import Json
from lightning_rl.text import as_text


def is_trace(row: Json) -> bool:
    return "id" in row and ("observations" in row or {"timestamp", "input", "output"} <= row.keys())


def is_observation(row: Json) -> bool:
    return {"id", "type", "traceid"} <= row.keys()


def is_score(row: Json) -> bool:
    return "name" in row and bool(row.keys() & {"value", "stringvalue"} and row.keys() & {"traceid", "datatype"})


def read_trace(row: Json, log: Log) -> None:
    """In a list of traces these are only ids, and the observations and scores are in other files."""
    inside = [
        (read, {"traceid": row["id"]} | {name: value for name, value in plain_keys(each).items() if value is not None})
        for field, read in (("observations", read_observation), ("scores", read_score))
        for each in decoded(row.get(field)) or []
        if isinstance(each, dict)
    ]
    log.passed[Passed.NOT_A_CALL] += not inside
    for read, each in inside:
        read(each, log)


def read_observation(row: Json, log: Log) -> None:
    kind, span = as_text(row["type"]).upper(), as_text(row["id"])
    trace = as_text(row["traceid"] or span)
    log.add_span(trace, span, row.get("parentobservationid"), row.get("name") if kind == "AGENT" else None)
    if kind != "GENERATION":
        log.passed[Passed.NOT_A_CALL] += 1
    elif row.get("level") == "ERROR":
        log.passed[Passed.FAILED] += 1
    else:
        usage = as_object(row.get("usage")) | as_object(row.get("usagedetails"))
        facts = {
            "model": first(row, "model", "providedmodelname"),
            "input_tokens": usage.get("input") or first(row, "inputusage", "prompttokens"),
            "output_tokens": usage.get("output") or first(row, "outputusage", "completiontokens"),
            "started": seconds(row.get("starttime")),
            "ended": seconds(row.get("endtime")),
        }
        add_traced_call(log, trace, span, row.get("input"), row.get("output"), facts)


def read_score(row: Json, log: Log) -> None:
    subject, kind = plain_keys(as_object(row.get("subject"))), as_text(row.get("datatype") or "NUMERIC").upper()
    named = {subject.get("kind"): subject.get("id")}
    trace = row.get("traceid") or subject.get("traceid") or named.get("trace")
    span = row.get("observationid") or named.get("observation")
    # A category's number only stands for its label, and is 0 where none was configured.
    is_number = kind in ("NUMERIC", "BOOLEAN") or (kind == "CATEGORICAL" and row.get("configid"))
    corrected = first(row, "longstringvalue", "stringvalue", "value") if kind == "CORRECTION" else None
    correction = reply_of(corrected) if corrected else None
    value = row.get("value") if is_number else None
    log.add_score(row.get("id"), row["name"], value, row.get("comment"), correction, trace=trace, span=span)
