import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import shoal
from shoal.cli.app import app
from tests.support.reading import records, saved

TABLE = "id;price\n007;1,5\n010;\n011\n012;3\n"


def data(*arguments):
    return CliRunner().invoke(app, ["data", *map(str, arguments)])


def test_inspect_shows_what_a_job_would_get():
    shown = data("inspect", saved("t.csv", TABLE), "--rows", 1).stdout
    for line in (
        "records      4",
        "delimiter    ';'",
        "column       price: double",
        "line 4: it has 1",
    ):
        assert line in shown
    assert shown.endswith("{'id': '007', 'price': 1.5}\n")
    report = json.loads(data("inspect", "t.csv", "--json", "--option", 'columns=["price"]').stdout)
    assert (report["format"], report["first"]) == ("csv", [{"price": p} for p in (1.5, None, 3)])
    assert [path.name for path in Path().iterdir()] == ["t.csv"]


@pytest.mark.parametrize("to", ["recordio", "tfrecord"])
def test_lines_become_parts_in_order(to):
    lines = [f"é{n}" for n in range(10)]
    assert (
        data(
            "convert", saved("t", "\n".join(lines)), "--to", to, "--parts", 3, "--out", "a/b"
        ).exit_code
        == 0
    )
    assert [len(records(part)) for part in sorted(Path("a/b").iterdir())] == [3, 3, 4]
    assert records("a/b") == [line.encode() for line in lines]


def test_a_table_becomes_parquet_or_examples():
    for to in ("parquet", "tfrecord"):
        done = data(
            "convert",
            saved("t.csv", TABLE),
            "--to",
            to,
            "--out",
            to,
            "--parts",
            5,
            "--max-bad-records",
            1,
        )
        assert "Wrote 3 records as 5 parts" in done.output
    assert records("parquet") == [
        {"id": "007", "price": 1.5},
        {"id": "010", "price": None},
        {"id": "012", "price": 3},
    ]
    examples = shoal.ExampleDecoder(defaults={"price": -1.0})(records("tfrecord"))
    assert (examples["id"].tolist(), examples["price"].tolist()) == (
        [b"007", b"010", b"012"],
        [1.5, -1, 3],
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("t.csv --to parquet --out out", "bad record at line 4"),
        ("t.csv --to parquet --out out --format lines", "Only tabular data can become Parquet"),
        ("t.csv --to xml --out out", "--to must be"),
        ("t.csv --to parquet --out .", "not an empty folder"),
        ("t.csv --to parquet --out out --option header", "needs NAME=VALUE"),
    ],
)
def test_a_conversion_that_cannot_be_made_leaves_nothing(arguments, message):
    saved("t.csv", TABLE)
    done = data("convert", *arguments.split())
    assert (done.exit_code, message in done.output) == (2, True), done.output
    assert [path.name for path in Path().iterdir()] == ["t.csv"]
