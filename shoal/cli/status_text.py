"""A job's status, for people."""

import heapq
import json
from collections.abc import Iterator
from datetime import datetime, timedelta
from operator import itemgetter
from typing import Any

from shoal.job.timing import REMEDIES
from shoal.process.logs import plain

_MOST_TABLE_LINES = 5


def as_text(report: dict[str, Any]) -> str:
    return "\n".join(f"{name:<16} {plain(str(value))}" for name, value in _rows(report) if value)


def _rows(report: dict[str, Any]) -> Iterator[tuple[str, object]]:
    step, total, left = report["step"], report["total_steps"], report["seconds_left"]
    yield "state", report["state"]
    yield "waiting for", report["waiting_for"]
    yield "reason", report["reason"]
    yield "stage", report["stage"] > 1 and report["stage"]
    yield "epoch", str(report["epoch"])
    yield "step", f"{step} of {total} ({100 * step // total}%)" if total else str(step)
    yield "time left", None if left is None else _span(left)
    yield "metrics", ", ".join(_metric(name, value) for name, value in report["metrics"].items())
    if stream := report["stream"]:
        yield from _stream_rows(stream)
    if spent := report["batch_seconds"]:
        whole = sum(spent.values()) or 1.0
        shares = ", ".join(f"{phase} {seconds / whole:.0%}" for phase, seconds in spent.items())
        yield "speed", _speed(report)
        yield "a batch", f"{1000 * whole:.3g} ms: {shares}"
        yield "bottleneck", f"{report['bottleneck']}: {REMEDIES[report['bottleneck']]}"
    for name in ("generation", "pservers", "dir", "checkpoint", "checkpoint_step"):
        yield name.replace("_", " "), None if report[name] is None else str(report[name])
    age = report["checkpoint_age"]
    yield "checkpoint age", None if age is None else _span(age)
    interval = report["checkpoint_interval"]
    yield "checkpoint every", None if interval is None else f"{interval:g} s"
    for recovery in report["recoveries"]:
        when = f"{datetime.fromtimestamp(recovery['time']):%Y-%m-%d %X}"
        yield "recovery", f"{when}, from step {recovery['step']}: {recovery['cause']}"
    for member in report["members"]:
        facts = [f"pid {member['pid']} on {member['host']}", "standing by" * member["standby"]]
        facts += [_speed(member), member["bottleneck"] and f"mostly {member['bottleneck']}"]
        facts.append(member["lane"] and f"over {member['lane'].replace('_', ' ')}")
        facts.append(member["metrics_address"] and f"metrics at {member['metrics_address']}")
        yield plain(member["id"]), ", ".join(filter(None, facts))
    if len(tables := report["tables"]) > _MOST_TABLE_LINES:
        count = len({row["table"] for row in tables})
        yield (
            "tables",
            f"{count} on all shards: {_size(tables)}. The largest follow, and --json has all.",
        )
        tables = heapq.nlargest(_MOST_TABLE_LINES - 1, tables, itemgetter("bytes"))
    for row in tables:
        yield "table", f"{row['table']!r} on shard {row['shard']}: {_size([row])}"
    if trouble := report["trouble"]:
        yield "note", f"These figures are the last checkpoint's. {trouble}."


def _stream_rows(stream: dict[str, Any]) -> Iterator[tuple[str, object]]:
    unfinished = f", {count:,} still being written" if (count := stream["unfinished"]) else ""
    yield "files", f"{stream['files_trained']:,} trained, {stream['backlog']:,} to do{unfinished}"
    age = stream["newest_age"]
    yield "newest trained", None if age is None else f"written {_span(age)} ago"
    if count := stream["set_aside"]:
        yield "set aside", f"{count:,}. The last: {stream['last_set_aside']}"


def _size(tables: list[dict[str, Any]]) -> str:
    names = ["rows", "bytes"]
    if any(row["evicted"] or row["held_back"] for row in tables):
        names += ["admitted", "evicted", "held_back"]
    return ", ".join(f"{sum(row[n] for row in tables):,} {n.replace('_', ' ')}" for n in names)


def _speed(figures: dict[str, Any]) -> str:
    rate, staleness = figures["samples_per_second"], figures["staleness"]
    if rate is None:
        return ""
    return f"{rate:,.0f} samples/s" + ("" if staleness is None else f", staleness {staleness:.1f}")


def _span(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e12))))


def _metric(name: str, value: float | None) -> str:
    name = name if name.isidentifier() else json.dumps(name, ensure_ascii=False)
    return f"{name} NaN" if value is None else f"{name} {value:.5g}"
