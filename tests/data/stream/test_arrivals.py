"""Which files a look finds, when each is ready, and how they are cut into segments."""

import os
from pathlib import Path

import pytest

from shoal.data.stream import arrivals as rules
from shoal.data.stream.arrivals import Arrivals, Found
from shoal.data.stream.listing import look
from shoal.files import location


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.slow)])
def root(request, tmp_path):
    if request.param == "disk":
        return tmp_path / "in [brackets]"
    return location(str(request.getfixturevalue("s3").new_prefix()))


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"1\n")


def found(root, pattern=""):
    files = look([f"{root}{pattern}"], f"{root}/job")
    return {file.path.removeprefix(f"{root}/"): file.finished for file in files}


def test_hidden_and_unfinished_names_are_not_data(root):
    hidden = [".a.crc", "_a", "_x/a", "a.tmp", "a._COPYING_", "a.csv~", "job/checkpoints/a"]
    write(root, "a", "_day=1/b", *hidden)
    assert found(root).keys() == {"a", "_day=1/b"}


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("/*.csv", "a.csv"),
        ("/d*", "d/b.csv d/e/c.txt"),
        ("/**/*.csv", "a.csv d/b.csv"),
        ("/no", ""),
    ],
)
def test_patterns(root, pattern, names):
    write(root, "a.csv", "d/b.csv", "d/e/c.txt")
    assert found(root, pattern).keys() == set(names.split())


@pytest.mark.parametrize("pattern", ["", "/*/**/part-*"])
def test_the_markers_of_spark_say_which_parts_are_finished(root, pattern):
    write(root, "1/part-00000", "1/_temporary/0/part-00001")
    assert found(root, pattern) == {"1/part-00000": False}
    write(root, "1/_SUCCESS", "2/h=0/part-00000")
    assert found(root, pattern) == {"1/part-00000": True, "2/h=0/part-00000": False}
    write(root, "2/_SUCCESS")
    assert found(root, pattern) == {"1/part-00000": True, "2/h=0/part-00000": True}


def test_a_marker_says_nothing_of_a_file_that_is_newer(tmp_path):
    write(tmp_path, "1/_SUCCESS", "1/part-00000", "2/part-0.parquet")
    os.utime("1/_SUCCESS", (0, 0))
    assert found(tmp_path) == {"1/part-00000": None, "2/part-0.parquet": None}


def test_a_link_to_what_is_watched_anyway_is_not_followed(tmp_path):
    write(tmp_path, "in/1/a", "out/b")
    for name, target in {
        "first": "1",
        "last": "2",
        "here": ".",
        "2": "../out",
        "broken": "no",
        "loop": "loop",
    }.items():
        Path("in", name).symlink_to(target)
    assert found(tmp_path / "in").keys() == {"1/a", "2/b"}


def file(name, version=1, size=1, finished=None):
    return Found(name, version, size, 0.0, finished)


def take(arrivals):
    paths = [each.path for each in arrivals.next_segment()]
    arrivals.forget(paths)
    return "".join(paths)


def test_a_file_is_ready_once_it_has_stood_still_and_one_that_grows_holds_up_no_other():
    arrivals, ready = Arrivals(), []
    for now, versions in enumerate([(1, 1), (2, 1), (3, 1), (4,), (4,), (4,)]):
        arrivals.see(map(file, "ab", versions), now, poll_interval=1)
        ready.append(take(arrivals))
    assert ready == ["", "", "b", "", "", "a"]


def test_the_order_is_of_discovery_and_then_of_name():
    arrivals = Arrivals()
    first = [file("z", finished=True), file("y")]
    arrivals.see(first, 0, 5)
    assert not take(arrivals)
    arrivals.see(first, 5, 5)
    arrivals.see([*first, file("a", finished=True), file("b", finished=False)], 10, 5)
    assert [take(arrivals) for _ in range(3)] == ["yz", "a", ""]


def test_a_backlog_is_cut_by_files_and_by_bytes(monkeypatch):
    monkeypatch.setattr(rules, "MOST_SEGMENT_FILES", 3)
    sizes = [1, 1, 1, 1, 2 * rules.MOST_SEGMENT_BYTES, 1, 0]
    arrivals = Arrivals()
    arrivals.see([file(n, 1, s, True) for n, s in zip("abcdefg", sizes, strict=True)], 0, 1)
    assert [take(arrivals) for _ in range(5)] == ["abc", "d", "e", "f", ""]
