import pytest

from shoal.data.stream import log
from shoal.data.stream.arrivals import Found
from shoal.errors import ShoalError, StorageError
from shoal.proto.job_pb2 import DataFile, Segment


def segment(number, name):
    return Segment(number=number, files=[DataFile(path=name)], versions=[7])


def untaken(stream, names):
    new, _ = stream.taken.sift([Found(name, 7, 1, 0.0, None) for name in names])
    return [file.path for file in new]


def test_of_two_masters_the_first_to_write_counts(tmp_path):
    name = log.begin_stream(tmp_path)
    first, second = log.Log(tmp_path, name), log.Log(tmp_path, name)
    assert first.append(segment(1, "a")) and not second.append(segment(1, "b"))
    assert second.last == first.last and untaken(second, "ab") == ["b"]


@pytest.mark.parametrize("damaged", [False, True])
def test_a_new_master_knows_every_file_with_or_without_the_summary(tmp_path, damaged):
    writer = log.Log(tmp_path, name := log.begin_stream(tmp_path))
    for number in range(1, 71):
        writer.append(segment(number, str(number)))
    summary = writer.folder / "taken.bin"
    if damaged:
        summary.write_bytes(summary.read_bytes()[:-12])
    else:  # so that to read it would fail
        (writer.folder / "segments/00000063.json").unlink()
    (reader := log.Log(tmp_path, name)).catch_up(70)
    assert untaken(reader, map(str, range(72))) == ["0", "71"]


def test_a_log_that_is_away_or_damaged_is_not_taken_for_a_shorter_one(tmp_path):
    writer = log.Log(tmp_path, name := log.begin_stream(tmp_path))
    writer.append(segment(1, "a"))
    with pytest.raises(StorageError, match="00000002"):
        log.Log(tmp_path, name).catch_up(2)
    (writer.folder / "segments/00000001.json").write_text("{}")
    with pytest.raises(ShoalError, match="is damaged"):
        log.Log(tmp_path, name).catch_up(0)
    writer.folder.rename(tmp_path / "away")
    with pytest.raises(StorageError):
        log.Log(tmp_path, name).catch_up(0)
