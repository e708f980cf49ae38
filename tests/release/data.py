"""The same records in each format: an id, four features and a label."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from tests.release.scripts.jobs import FEATURES, RECORDS


def _rows(count, seed):
    draw = random.Random(seed)
    for _ in range(count):
        features = {name: round(draw.gauss(0, 1), 3) for name in FEATURES}
        label = int(sum(features.values()) + draw.gauss(0, 1) > 0)
        yield {"id": draw.randrange(300), **features, "label": label}


def _text(rows, delimiter, header=False):
    lines = [list(rows[0])] * header + [row.values() for row in rows]
    return "".join(delimiter.join(map(str, line)) + "\n" for line in lines)


def write_data(folder, shoal):
    """`shoal` runs a command, for the formats that only Shoal can write here."""
    folder.mkdir()
    rows = list(_rows(RECORDS, seed=0))
    (folder / "lines").mkdir()
    (folder / "lines/first.txt").write_text(_text(rows[:133], " "))
    (folder / "lines/second.txt").write_text(_text(rows[133:], " "))
    (folder / "held-out.txt").write_text(_text(list(_rows(90, seed=1)), " "))
    (folder / "rows.txt.gz").write_bytes(gzip.compress(_text(rows, " ").encode()))
    (folder / "rows.csv").write_text(_text(rows, ",", header=True))
    (folder / "ragged.csv").write_text(_text(rows, ",", header=True) + "1,2\n")
    (folder / "rows.tsv").write_text(_text(rows, "\t", header=True))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet", row_group_size=150)
    for source, to in (("rows.csv", "tfrecord"), ("lines", "recordio")):
        shoal("data", "convert", folder / source, "--to", to, "--parts", "3", "--out", folder / to)
