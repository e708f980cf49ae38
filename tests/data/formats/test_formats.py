"""Every format: its public samples, its tasks, its damage and its limits."""

import gzip
import io
import json
import os
import resource
import struct
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from random import Random

import cramjam
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shoal
from shoal import ShoalError
from shoal.data.dataset import describe
from shoal.data.formats import columns, scan
from shoal.data.formats.example import encode_example
from shoal.data.formats.tfrecord import write_tfrecord
from shoal.data.index import index_files
from shoal.data.plan import Plan
from shoal.data.sizes import make_plan
from shoal.proto import job_pb2
from tests.support.processes import fork
from tests.support.reading import bad_records, fetch, opened, plain, read, records, saved
from tests.support.small import adding, total

pytestmark = pytest.mark.usefixtures("forked_roles")


def written(write, values):
    write(file := io.BytesIO(), values)
    return file.getvalue()


def parquet(table, **options):
    return written(lambda file, _: pq.write_table(pa.table(table), file, **options), None)


def chunk(values, compressor=0, count=None):
    payload = b"".join(struct.pack("<I", len(value)) + value for value in values)
    stored = bytes([bytes, cramjam.snappy.compress, gzip.compress][compressor](payload))
    count = len(values) if count is None else count
    return (
        struct.pack("<5I", 0x01020304, zlib.crc32(stored), compressor, len(stored), count) + stored
    )


def texts(numbers):
    return [b"%d" % number for number in numbers]


# By extension: how to write some numbers, and how to find one in its record.
FORMATS = {
    "txt": (lambda ns: b"\n".join(texts(ns)), int),
    "csv": (lambda ns: b"n,t\n" + b"".join(b'%d,"a\nb"\n' % n for n in ns), lambda row: row["n"]),
    "tsv": (lambda ns: b"n\tt\n" + b"".join(b"%d\ta\n" % n for n in ns), lambda row: row["n"]),
    "jsonl": (lambda ns: b"".join(b'{"n": [%d]}\n' % n for n in ns), lambda row: row["n"][0]),
    "parquet": (
        lambda ns: parquet({"n": pa.array(ns, "int64")}, row_group_size=7),
        lambda r: r["n"],
    ),
    "tfrecord": (lambda ns: written(write_tfrecord, texts(ns)), int),
    "recordio": (
        lambda ns: b"".join(chunk(texts(ns[at : at + 5]), at % 3) for at in range(0, len(ns), 5)),
        int,
    ),
}
PACKED = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("extension", FORMATS)
@settings(max_examples=25)
@given(
    files=st.lists(
        st.tuples(st.integers(0, 60), st.sampled_from(list(PACKED))), min_size=1, max_size=4
    ),
    batch_size=st.integers(1, 40),
    seed=st.none() | st.integers(0, 2**32),
    width=st.integers(0, 3),
)
def test_an_epochs_tasks_hold_each_record_once(extension, files, batch_size, seed, width):
    (write, number), count = FORMATS[extension], 0
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "SPAN_BYTES", 20)
        patch.setattr(scan, "READ_BYTES", 50)
        patch.setattr(columns, "_SPAN_BYTES", 30)
        patch.setattr(columns, "_SPAN_BYTES_A_COLUMN", 1)
        for at, (size, packing) in enumerate([*files, (1, "")]):
            packing = "" if extension == "parquet" else packing
            content = PACKED[packing](write(list(range(count, count := count + size))))
            saved(f"{folder}/part-{at}.{extension}{packing}", content)
        data = describe(
            shoal.Dataset(f"{folder}/part-*", batch_size=batch_size, shuffle=seed is not None)
        )
        spec = job_pb2.Spec(data=data, seed=seed, batches_per_step=width)
        plan = Plan(spec, make_plan(spec, index_files(spec, Path(folder))))
        dataset = opened(f"{folder}/part-*", scratch=folder)
        tasks = [plan.task_records(1, task).tolist() for task in range(plan.tasks)]
        assert [list(map(number, fetch(dataset, task))) for task in tasks] == tasks
        assert sorted(record for task in tasks for record in task) == list(range(count))


@pytest.mark.parametrize("extension", ["parquet", "tfrecord", "recordio"])
def test_a_binary_format_shows_by_its_first_bytes(extension):
    write, number = FORMATS[extension]
    saved("part-0", b""), saved("part-1", write([1, 2]))
    assert list(map(number, records("part-*"))) == [1, 2]
    with pytest.raises(ShoalError, match="A dataset has one format"):
        records(["part-1", saved("x.csv", "a\n1\n")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n \n"])
def test_text_and_json_lines_saved_in_any_way(encoding, end):
    rows = [
        {"n": n, "text": "plain" if n < 50_000 else "Größe \u2013 5 €"}
        for n in range(49_000, 50_002)
    ]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    assert read("t.jsonl", end.join(lines).encode(encoding)) == rows
    assert read("t.txt.gz", gzip.compress(end.join(lines).encode(encoding))) == lines


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


THREE = written(write_tfrecord, [b"a", b"b", b"c"])


@pytest.mark.parametrize(
    ("name", "content", "good", "bad"),
    [
        (
            "t.jsonl",
            b'{"a": 1}\n\n{"a": \n[1]\n{}',
            [{"a": 1}, {}],
            ["line 3: it is not JSON", "line 4"],
        ),
        ("t.tfrecord", flipped(THREE, 29), [b"a", b"c"], ["offset 17: the record's checksum"]),
        ("t.tfrecord", THREE[:-2], [b"a", b"b"], ["offset 34: the file is cut"]),
        ("t.tfrecord", THREE[:20], [b"a"], ["offset 17: the file is cut"]),
        (
            "t.recordio",
            flipped(chunk([b"a", b"b"]), 24) + chunk([b"c"]),
            [b"c"],
            ["offset 0: the chunk's"] * 2,
        ),
        (
            "t.recordio",
            chunk([b"a"]) + chunk([b"b"], 1)[:-1],
            [b"a"],
            ["offset 25: the file is cut"],
        ),
        (
            "t.recordio",
            chunk([b"a", b"b"], count=1) + chunk([b""]),
            [b""],
            ["offset 0: the chunk does"],
        ),
    ],
)
def test_damage_is_named_and_the_rest_is_read(name, content, good, bad):
    found, reasons = bad_records(name, content)
    assert (found, [r[: len(start)] for r, start in zip(reasons, bad, strict=True)]) == (good, bad)


FLUID = struct.pack("<5I", 0x01020304, 1, zlib.crc32(b"\1\0\0\0a"), 0, 5) + b"\1\0\0\0a"


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("t.tfrecord", flipped(THREE, 17), {}, "at offset 17"),
        ("t.tfrecord.gz", gzip.compress(THREE)[:-4], {}, "is cut or corrupt"),
        ("t.txt.zst", PACKED[".zst"](b"a\n" * 99)[:-4], {}, "is cut or corrupt"),
        ("t.recordio", FLUID, {}, "Paddle Fluid's layout"),
        ("t.recordio", chunk([b"a"]) + b"junk", {}, "at offset 25"),
        ("t.parquet", parquet({"a": [1]})[:-1], {}, "is cut, corrupt"),
        ("t.json", b'[{"a": 1}]', {}, "is one JSON value"),
        (
            "t.jsonl",
            b'{"a": "[[[", "b":' + b"[" * 10**6,
            {},
            "over 128 deep in line 1.*'max_depth'",
        ),
        (
            "t.tfrecord",
            THREE + written(write_tfrecord, [bytes(10)]),
            {"max_record_bytes": 9},
            "'max_record_bytes'",
        ),
        ("t.csv", b'a\n"' + b"x\n" * 99, {"max_record_bytes": 50}, "line 2.*'max_record_bytes'"),
        ("t.txt", b"a\n" + b"x" * 51 + b"\nb\n", {"max_record_bytes": 50}, "'max_record_bytes'"),
        ("t.parquet", parquet({"a": ["x" * 999]}), {"max_record_bytes": 50}, "'max_record_bytes'"),
        *[
            ("t.recordio", chunk([bytes(9999)], c), {"max_chunk_bytes": 999}, "'max_chunk_bytes'")
            for c in range(3)
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_on_or_is_past_a_limit_is_refused(name, content, options, message):
    with pytest.raises(ShoalError, match=f"{name}.*{message}"):
        read(name, content, **options)


def fuzz(extension, rounds):
    """In a process of its own, with little memory and time to spare."""
    write, _ = FORMATS[extension]
    records(saved(f"first.{extension}", write([1])))
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (1 << 30),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    for seed in range(rounds):
        random = Random(seed)
        packing = random.choice(["", "", *PACKED])
        early = random.random() < 0.5  # so that the damage is under the compression
        data = bytearray(PACKED["" if early else packing](write(list(range(30)))))
        for _ in range(random.randint(1, 4)):
            at, junk = random.randrange(len(data) + 1), random.randbytes(random.choice([1, 1, 4]))
            junk = random.choice(
                [junk, junk, b"", b"\xff" * 8, random.choice([b'"', b",", b"\r", b";"])]
            )
            data[at : at + random.choice([0, len(junk), 1, 1000])] = junk
        print(f"seed {seed}", flush=True)
        with suppress(ShoalError):
            name = saved(
                f"{seed}.{extension}{packing}", PACKED[packing if early else ""](bytes(data))
            )
            dataset = opened(name)
            for found, good in dataset.read(0, dataset.records):
                with suppress(ValueError):  # a line that is not UTF-8
                    picked = plain(found.pick(good))
                    if extension in ("tfrecord", "recordio"):  # these have checksums
                        assert set(picked) <= set(texts(range(30)))


@pytest.mark.parametrize("extension", FORMATS)
def test_fuzzing_gives_only_clear_errors(extension):
    process = fork(fuzz, extension, int(os.environ.get("FUZZ_ROUNDS", 200)))
    process.join()
    assert process.exitcode == 0


def test_parquet_files_line_up_by_name_and_widen_their_types():
    saved(
        "1.parquet", parquet({"n": pa.array([1], "int8"), "t": pa.array(["a"]).dictionary_encode()})
    )
    saved("2.parquet", parquet({"T": ["b"], "N": [0.5]}))
    assert repr(records("*.parquet")) == repr([{"n": 1.0, "t": "a"}, {"n": 0.5, "t": "b"}])
    saved("3.parquet", parquet({"n": ["x"], "t": ["c"]}))
    with pytest.raises(ShoalError, match="'n' has types that do not fit together"):
        records("*.parquet")
    assert [row["n"] for row in records("*.parquet", column_types={"n": "string"})] == [
        "1",
        "0.5",
        "x",
    ]


def test_a_copied_file_that_changes_is_named_but_one_that_is_touched_is_not():
    dataset = opened(saved("t.csv", "a\n1\n"))
    os.utime("t.csv", (0, 0))
    assert fetch(dataset, [0]) == [{"a": 1}]
    saved("t.csv", "a\n2\n")
    with pytest.raises(ShoalError, match=r"t\.csv' changed during the job"):
        fetch(dataset, [0])


def test_a_job_counts_bad_rows_against_its_limit():
    saved("t.csv", "x,y\n1,1\n2\n4,1\n8,\n16,1\n")
    decode = shoal.TableDecoder(["X"], "y")

    def fit(most):
        trainer = adding(step_fn=lambda model, batch: -model[0] * batch[0].sum(), dir="job")
        data = shoal.Dataset("t.csv", batch_size=3, decode=decode, max_bad_records=most)
        return trainer.fit(data, max_epochs=2), total(trainer)

    with pytest.raises(shoal.JobFailedError, match=r"t\.csv' has a bad record at line 3"):
        fit(0)
    result, weight = fit(2)
    assert (weight, len(result.skipped)) == (42, 4)
    assert "line 3" in result.skipped[0].reason
    assert "'y' is missing" in result.skipped[1].reason


def test_the_table_decoder():
    rows = [{"a": 1, "b": None, "c": True, "t": "x"}, {"a": 2, "b": 0.5, "c": False, "t": "y"}]
    for batch in (rows, pa.RecordBatch.from_pylist(rows)):
        features, target = shoal.TableDecoder(["b", "c"], "a", missing=-1)(batch)
        assert (features.tolist(), target.tolist()) == ([[-1, 1], [0.5, 0]], [1, 2])
        assert (str(features.dtype), str(target.dtype)) == ("torch.float32", "torch.int64")
        assert shoal.TableDecoder(["c"], ["a"])(batch)[1].tolist() == [[1.0], [2.0]]
        with pytest.raises(ValueError, match="'t' holds string"):
            shoal.TableDecoder(["t"])(batch)
    with pytest.raises(ShoalError, match="no column 'z'"):
        shoal.TableDecoder(["z"])(batch)


def test_the_example_decoder():
    rows = [
        {"n": 2**62, "v": [0.5, 1.5], "w": ["a", "é"], "m": 1.5},
        {"n": -1, "v": [2.0, 3.0], "w": []},
    ]
    batch = list(map(encode_example, rows))
    found = shoal.ExampleDecoder(defaults={"m": 0.0}, ragged=["w"])(batch)
    values, offsets = found.pop("w")
    assert (values.tolist(), offsets.tolist()) == ([b"a", "é".encode()], [0, 2])
    assert {name: (a.dtype, a.tolist()) for name, a in found.items()} == {
        "n": (np.int64, [2**62, -1]),
        "v": (np.float32, [[0.5, 1.5], [2, 3]]),
        "m": (np.float32, [1.5, 0]),
    }
    for broken, message in [(batch, "lacks the feature 'm'"), ([b"\xff"], "no tf.train.Example")]:
        with pytest.raises(ValueError, match=message):
            shoal.ExampleDecoder(["m"])(broken)


COUNTS = {
    "criteo_sample.tfrecords": 160,
    "penguin.tfrecord.gz": 234,
    "chicago_taxi.tfrecord.gz": 5012,
    "test_recordio_creator.dat": 10,
    "test_reader_recordio.dat": 2,
    "uci_housing_train-00000": 404,
    "uci_housing_test-00000": 102,
    "elasticdl_mnist-0001": 100,
}


def through_a_job(path, **options):
    found, trainer = [], adding()
    data = shoal.Dataset(path, batch_size=64, format_options=options)
    for batch in trainer.batches(data, max_epochs=1):
        found += plain(batch)
        trainer.step()
    return found


@pytest.mark.parametrize("way", [records, pytest.param(through_a_job, marks=pytest.mark.slow)])
def test_the_public_samples(real_data, way):
    folder = real_data / "formats"
    found = {path.name: way(path) for path in folder.glob("*record*/*")}
    assert {name: len(each) for name, each in found.items()} == COUNTS
    assert found["test_recordio_creator.dat"] == texts(range(10))
    assert shoal.ExampleDecoder()(found["elasticdl_mnist-0001"])["image"].shape == (100, 784)
    assert len(shoal.ExampleDecoder()(found["criteo_sample.tfrecords"])) == 40
    tables, sheets = list(folder.glob("parquet/*")), list(folder.glob("csv-spectrum/csvs/*"))
    assert (len(tables), len(sheets)) == (8, 11)
    for path in tables:
        assert way(path) == pq.read_table(path).to_pylist(), path.name
    for path in sheets:
        expected = json.loads((folder / f"csv-spectrum/json/{path.stem}.json").read_text())
        assert way(path, column_types=dict.fromkeys(expected[0], "string")) == expected, path.name
        inferred = [
            {k: "" if v is None else str(v) for k, v in row.items()} for row in records(path)
        ]
        assert inferred == expected, path.name


@pytest.mark.parametrize(
    ("name", "content"),
    [("t.csv", "a,b\n1,2\n3\n4,5\n"), ("t.jsonl", '{"a": 1, "b": 2}\n3\n{"a": 4, "b": 5}')],
)
def test_rows_are_plain_records_and_a_bad_one_is_refused(name, content):
    found = opened(saved(name, content)).reader.read(np.arange(3))
    assert found.rows([2, 0]) == [{"a": 4, "b": 5}, {"a": 1, "b": 2}]
    assert found.rows(range(1)) == [{"a": 1, "b": 2}]
    with pytest.raises(ValueError, match="line"):
        found.rows(range(3))


def test_a_json_key_with_a_fraction_anywhere_is_a_float_everywhere():
    files = (
        saved("a.jsonl", '{"x": 1, "v": [2], "n": 3}'),
        saved("b.jsonl", '{"x": 0.5, "v": [0.5]}'),
    )
    assert repr(records(files)[0]) == "{'x': 1.0, 'v': [2.0], 'n': 3}"
