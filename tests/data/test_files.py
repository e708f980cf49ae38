import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal import Dataset, ShoalError
from shoal.data import index
from shoal.data.formats import scan
from tests.support.reading import fetch, opened, records, saved


def read(content, **options):
    return records(saved("file", content), "lines", **options)


@pytest.mark.parametrize(
    "content",
    [
        b"a b\n \xc3\xa9\n3\n",
        b"a b\r\n \xc3\xa9\r\n3\r\n",
        b"a b\r \xc3\xa9\r3\r",
        b"\xef\xbb\xbfa b\n \xc3\xa9\n3",
        b"\n\na b\n \t\r\n \xc3\xa9\n3\n\n\n",
    ],
    ids=["clean", "crlf", "cr", "bom-and-no-final-newline", "blank-lines"],
)
def test_files_as_people_save_them(content):
    assert read(content) == ["a b", " é", "3"]


def test_empty_files_and_kept_blank_lines():
    assert read(b"") == read(b"\xef\xbb\xbf") == read(b"\n \n") == []
    assert read(b"a\r\n\r\n b\n\n", skip_blank_lines=False) == ["a", "", " b", ""]
    assert read("a\x0cb\u2028c\n".encode()) == ["a\x0cb\u2028c"]


LINE = st.tuples(st.text("ab é", max_size=9), st.sampled_from(["\n", "\r\n", "\r"])).map("".join)


@given(
    st.lists(st.lists(LINE, max_size=30).map("".join), min_size=1, max_size=4),
    st.booleans(),
    st.randoms(),
)
def test_any_records_can_be_read_in_any_order(texts, skip, random):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "SPAN_BYTES", 5)
        patch.setattr(scan, "READ_BYTES", 7)
        paths, expected = [Path(folder, str(n)) for n in range(len(texts))], []
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode())
            with path.open(encoding="utf-8") as file:
                expected += [line[:-1] for line in file if line.strip() or not skip]
        dataset = opened(paths, scratch=folder, skip_blank_lines=skip)
        count = dataset.records
        assert count == len(expected)
        if wanted := random.sample(range(count), (count + 1) // 2):
            assert fetch(dataset, wanted) == [expected[n] for n in wanted]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"abc\n\0\0", "holds NUL bytes"),
        (b"PAR1\x15", "is Parquet"),
        (b"x" * (3 << 20), "a line of over 1048576 bytes"),
    ],
    ids=["binary", "parquet", "long"],
)
def test_what_is_not_plain_text_is_refused(content, message):
    with pytest.raises(ShoalError, match=message):
        read(content, max_record_bytes=1 << 20)


def test_the_index_is_cached_until_the_file_changes(monkeypatch):
    scans, scan = [], index._scan
    monkeypatch.setattr(index, "_scan", lambda *args: scans.append(1) or scan(*args))
    Path("file").write_text("1\n2\n")
    dataset = opened("file")
    assert (opened("file").records, len(scans)) == (2, 1)
    Path("file").write_text("1\n3\n4\n")
    assert (opened("file").records, len(scans)) == (3, 2)
    with pytest.raises(ShoalError, match="changed during the job"):
        fetch(dataset, [0])


@pytest.mark.parametrize("size", [0, 24, 150])
def test_an_index_that_was_cut_short_is_made_again(size):
    Path("file").write_text("record\n" * 2000)
    opened("file")
    (cached,) = Path("index").iterdir()
    os.truncate(cached, size)
    assert opened("file").records == 2000


def test_paths_globs_and_folders():
    for name in ("d/b", "d/a", "d/sub/c", "d/_SUCCESS", "d/.a.crc", "x [1].txt", "y é.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()

    def found(files):
        return [os.path.relpath(file) for file in Dataset(files, batch_size=1).files]

    assert found("d") == found(Path("d")) == found("d/*") == ["d/a", "d/b", "d/sub/c"]
    assert found(["d/b", "d/?"]) == ["d/b", "d/a"]
    assert found("x [1].txt") == ["x [1].txt"]
    assert found("*.txt") == ["x [1].txt", "y é.txt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"files": "part-*"}, "No file matches 'part-\\*'"),
        ({"files": []}, "names no files"),
        ({"files": "nonesuch://bucket/key"}, "install its fsspec package"),
        ({"format": "xml"}, "no format 'xml'"),
        ({"format_options": {"header": True}}, "no option 'header'"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"decode": "json"}, "decode must be a function"),
    ],
)
def test_bad_arguments(arguments, message):
    Path("a").touch()
    with pytest.raises(ShoalError, match=message):
        Dataset(**{"files": "a", "batch_size": 1} | arguments)


@pytest.mark.parametrize("source", ["table", "table/**/*.txt", "table/*"])
def test_what_spark_leaves_in_a_folder_is_no_data(source, caplog):
    theirs = "_temporary/0/a.txt", "_committed_7", "day=1_$folder$"
    for name in ("day=1/a.txt", *theirs, "_notes.txt", "_k=2/b.txt"):
        Path("table", name).parent.mkdir(parents=True, exist_ok=True)
        Path("table", name).write_text(name)
    assert records(source) == ["_k=2/b.txt", "day=1/a.txt"]
    assert "_notes.txt" in caplog.text and "_temporary" not in caplog.text
    assert records("table/_n*") == records("table/_notes.txt") == ["_notes.txt"]


def test_a_delta_table_is_refused():
    Path("table/_delta_log").mkdir(parents=True)
    with pytest.raises(ShoalError, match="is a Delta table"):
        records("table")


def test_fewer_parquet_files_are_indexed_at_once_in_little_memory(monkeypatch):
    pools, pool = [], index.ThreadPoolExecutor
    monkeypatch.setattr(index, "ThreadPoolExecutor", lambda count: pools.append(count) or pool())
    monkeypatch.setattr(index.cgroups, "cores", lambda: 64)
    monkeypatch.setattr(index.memory, "default_limit", lambda: 870 << 20)
    opened(saved("a.parquet", b""))
    opened(saved("a.txt", b""))
    assert pools == [1, 8]
