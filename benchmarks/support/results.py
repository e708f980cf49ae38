"""A run's throughputs as tables. As a script, it prints those that `--json FILE` has saved."""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.support import systems as s
from benchmarks.support.common import BATCH, WARMUP_S
from benchmarks.support.tables import print_table, verdict

FRAMEWORKS = (s.RAY, s.TENSORFLOW, s.PADDLE, s.PADDLE_FRESH)
# Ours, the peers whose best it is held against, and the least ratios.
TARGETS = [
    (s.ASYNC, (s.RPC,), {"tiny": 5, "dense": 2.3, "sparse": 2.4}),
    (s.ASYNC, FRAMEWORKS, {"tiny": 2, "dense": 1.5, "sparse": 1.4}),
    (s.SYNC, (s.DDP,), {"tiny": 2, "dense": 1, "sparse": 2}),
    (s.GRPC, (s.RPC_TCP,), {"tiny": 1.2, "dense": 1, "sparse": 1.1}),
    (s.TCP, (s.GRPC,), {"tiny": 3, "dense": 1.5, "sparse": 1.25}),
    (s.TCP, (s.RPC_TCP, s.DDP, *FRAMEWORKS), {"tiny": 1, "dense": 1, "sparse": 1}),
    (s.ASYNC, (s.TORCHREC,), {"tables": 1.5}),
    (s.SYNC, (s.TORCHREC,), {"tables": 1.15}),
]


class Results:
    """`reports[system][workload]` has what the system reported in each round."""

    def __init__(self, seconds, reports):
        self.seconds, self.reports = seconds, reports
        self.workloads = [w for w in BATCH if any(w in own for own in reports.values())]

    @classmethod
    def load(cls, path):
        return cls(**json.loads(Path(path).read_text()))

    def save(self, path):
        Path(path).write_text(json.dumps({"seconds": self.seconds, "reports": self.reports}) + "\n")

    def rates(self, system, workload):
        return [report["samples_per_s"] for report in self.reports[system][workload]]

    def median(self, system, workload):
        return statistics.median(self.rates(system, workload))

    def ratio(self, ours, peers, workload):
        return self.median(ours, workload) / max(self.median(peer, workload) for peer in peers)

    def show(self):
        self._show_rates()
        self._show_targets()
        self._show_yardsticks()
        self._show_settings()

    def _show_rates(self):
        def cell(system, workload):
            if workload not in self.reports[system]:
                return ""
            rates, median = self.rates(system, workload), self.median(system, workload)
            return f"{median:,.0f} ({min(rates) / median - 1:+.0%} {max(rates) / median - 1:+.0%})"

        rows = [[name, *(cell(name, w) for w in self.workloads)] for name in self.reports]
        print_table(["Samples per second: median (worst, best round)", *self.workloads], rows)

    def _show_targets(self):
        rows = []
        for ours, peers, targets in TARGETS:
            measured = [peer for peer in peers if peer in self.reports]
            if ours not in self.reports or not targets.keys() & self.workloads:
                continue
            if not measured:
                cells = ["not measured" * (w in targets) for w in self.workloads]
            else:
                cells = [
                    verdict(self.ratio(ours, measured, w), targets[w]) if w in targets else ""
                    for w in self.workloads
                ]
            against = peers[0] if len(peers) == 1 else f"best of {'; '.join(peers)}"
            if 0 < len(measured) < len(peers):
                against = f"best of ONLY {'; '.join(measured)}"
            rows.append([f"{ours} / {against}", *cells])
        if rows:
            print_table(["Ratio, and its target", *self.workloads], rows)

    def _show_yardsticks(self):
        rows = [
            [
                f"{ours} / {other}",
                *(
                    f"{self.ratio(ours, [other], w):{form}}"
                    if all(w in self.reports[name] for name in (ours, other))
                    else ""
                    for w in self.workloads
                ),
            ]
            for other, form in ((s.LIMIT, ".0%"), (s.ALONE, ".2f"))
            for ours in s.OURS
            if {ours, other} <= self.reports.keys()
        ]
        if rows:
            print_table(["Against the limit, and one process", *self.workloads], rows)

    def _show_settings(self):
        """As the jobs themselves reported them."""
        ours = [self.reports[name] for name in s.OURS if name in self.reports]
        reports = [report for system in ours for rounds in system.values() for report in rounds]
        for token, interval in {(r["token"], r["checkpoint_interval"]) for r in reports}:
            guard = "a token" if token else "NO TOKEN"
            print(f"Shoal ran with its ledger, {guard} and --checkpoint-interval {interval}.")
            if interval == "auto" or interval > WARMUP_S + self.seconds:
                print(f"A timed span of {self.seconds:g} s ends before the first of them is due.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    Results.load(parser.parse_args().file).show()
