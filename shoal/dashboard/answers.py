"""What a job's status says to the questions that people have. Pure."""

from collections import defaultdict
from typing import Any

from shoal.cluster.view import STOPPED, TRAINER
from shoal.job.timing import CAUSES, REMEDIES

Status = dict[str, Any]  # as `shoal status --json` prints it

PROGRESS = ("stage", "epoch", "step", "total_steps", "seconds_left", "checkpoint_age", "stream")
_MOST_LISTED = 50
_AGAIN = "Run the same command again, and it goes on from its last checkpoint."
# By how the words for what a job waits for begin.
_WAITS = {
    "data": "It goes on when the next files arrive.",
    "the script to": "Its fit is over, and the script is doing something else.",
    "the shards to load": "It goes on by itself.",
    "the master to": "It goes on by itself.",
    "a trainer to": "A trainer is starting. If that takes long, look at its output.",
    "a trainer that": "Its work goes to others. If a batch may take that long, raise --task-timeout.",
    "the storage": "Bring it back. The job fails when its --storage-timeout is over.",
    "a checkpoint": "Check the free space and the mount of the job's folder.",
}
_LACKS = ("a master", "a trainer", "a client", "shards", *"123456789")
_REPLACE = (
    "Under shoal run or Kubernetes, another is on its way. If you started the job's processes by "
    "hand, start another."
)


def health(status: Status, away: str) -> dict[str, str]:
    """Its state in one word, what has led to that, and what to do. `away` is the store's trouble."""
    state, reason, what = status["state"], status["reason"], status["waiting_for"]
    if away:
        return _health("unreachable", away, "A job waits while its head or etcd is away.")
    if state == "failed":
        return _health(state, reason, "Mend the cause, and run the same command again.")
    if reason == STOPPED:
        return _health(STOPPED, "It was stopped short of its limits.", _AGAIN)
    if state == "finished" and not what:
        return _health(state, f"It has ended by {reason}.", "Its model is in its folder.")
    if not status["members"]:
        return _health("down", "None of its processes is running.", _AGAIN)
    if not what:
        return _health(state, "", "")
    advice = next((text for start, text in _WAITS.items() if what.startswith(start)), "")
    advice = advice or (_REPLACE if what.startswith(_LACKS) else "It keeps trying.")
    return _health(
        "recovering" if state == "recovering" else "waiting", f"It waits for {what}.", advice
    )


def _health(state: str, cause: str, advice: str) -> dict[str, str]:
    return {"state": state, "cause": cause, "advice": advice}


def caveat(status: Status, away: str, unread: str) -> str:
    """Why some of the figures are stale, if they are."""
    if away:
        return "These figures are stale. They are the last that the job noted in its folder."
    if trouble := status["trouble"]:
        return f"These figures are stale. They are the last checkpoint's: {trouble}."
    return unread and f"The curves and the timeline are stale. {unread}"


def speed(status: Status) -> dict[str, Any]:
    timed = [m for m in status["members"] if m["role"] == TRAINER and m["batch_seconds"]]
    # Not by their rates, which are all alike in a sync job.
    timed.sort(key=_own_seconds)
    slowest = None
    if timed[1:]:
        slowest = {name: timed[-1][name] for name in ("id", "host", "pid", "bottleneck")}
        slowest["seconds"] = _own_seconds(timed[-1])
        slowest["median_seconds"] = _own_seconds(timed[(len(timed) - 1) // 2])
    figures = {name: status[name] for name in ("samples_per_second", "batch_seconds", "bottleneck")}
    return figures | {"remedy": REMEDIES.get(status["bottleneck"]), "slowest": slowest}


def _own_seconds(trainer: Status) -> float:
    return float(sum(trainer["batch_seconds"][cause] for cause in CAUSES))


def room(status: Status) -> dict[str, Any]:
    """The fullest shards, and the largest tables over all shards."""
    parts = defaultdict(list)
    for part in status["tables"]:
        parts[part["table"]].append(part)
    tables = [
        {"name": name, "max_rows": own[0]["max_rows"]}
        | {figure: sum(part[figure] for part in own) for figure in ("rows", "bytes")}
        for name, own in parts.items()
    ]
    tables.sort(key=lambda table: -table["bytes"])
    shards = sorted(status["shards"], key=lambda shard: -shard["memory"] / shard["max_memory"])
    return {
        "shards": sorted(shards[:_MOST_LISTED], key=lambda shard: shard["shard"]),
        "tables": tables[:_MOST_LISTED],
        "table_count": len(tables),
        "table_bytes": sum(table["bytes"] for table in tables),
    }
