"""URLs, against moto's S3 on loopback."""

import gzip

import fsspec
import pytest
from moto.server import ThreadedMotoServer

import shoal
from shoal import ShoalError, urls
from shoal.data import storage
from tests.data.formats.test_formats import FORMATS
from tests.support.reading import fetch, opened, records
from tests.support.s3 import pointed_at
from tests.support.small import adding, decode, numbers, total


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    with pointed_at(variables):
        system = fsspec.filesystem("s3")
        system.mkdir("data")
        yield system
    server.stop()


@pytest.mark.parametrize("extension", FORMATS)
def test_each_format_from_a_folder_or_a_glob(s3, extension):
    (write, number), folder = FORMATS[extension], f"data/{extension} [é]"
    s3.pipe({f"{folder}/{n}.{extension}": write([2 * n, 2 * n + 1]) for n in range(2)})
    s3.pipe({f"{folder}/{name}": b"x" for name in ("_SUCCESS", ".0.crc", ".hidden/x")})
    for url in (f"s3://{folder}", f"s3://{folder}/", f"s3://data/{extension} */*"):
        assert list(map(number, records(url))) == [0, 1, 2, 3]


def test_reads_are_ranged_and_retried_within_bounds_and_a_change_is_named(s3, monkeypatch):
    s3.pipe("data/large", FORMATS["txt"][0](range(100_000)))
    dataset, asked, cat_ranges = opened("s3://data/large"), [], s3.cat_ranges

    def flaky(paths, starts, stops):
        asked.append(sum(stops) - sum(starts))
        return (
            [TimeoutError("slow")] if len(asked) <= failures else cat_ranges(paths, starts, stops)
        )

    monkeypatch.setattr(storage, "_FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(urls.filesystem("s3://data/large")[0], "cat_ranges", flaky)
    failures = 2
    assert fetch(dataset, [90_000, 7]) == ["90000", "7"]
    assert (len(asked), max(asked) < 9000) == (3, True)
    failures = 99
    with pytest.raises(OSError, match="'s3://data/large': 5 tries failed"):
        fetch(dataset, [7])
    failures = 0
    s3.pipe("data/large", FORMATS["txt"][0](range(1, 100_000)))
    with pytest.raises(ShoalError, match="'s3://data/large' changed during the job"):
        fetch(dataset, [7])


def test_a_job_trains_from_s3(s3, forked_roles):
    s3.pipe({"data/job/a": b"1\n2\n", "data/job/b.gz": gzip.compress(b"4\n8\n")})
    data = shoal.Dataset("s3://data/job", batch_size=3, decode=decode, shuffle=True)
    (trainer := adding()).fit(data, max_epochs=2)
    assert total(trainer) == 30
    with pytest.raises(ShoalError, match="No file matches 's3://data/none'"):
        shoal.Dataset("s3://data/none", batch_size=1)


def test_a_job_s_bucket_that_is_missing_is_named(s3):
    with pytest.raises(ShoalError, match=r"s3://absent/job.*bucket does not exist"):
        adding(dir="s3://absent/job").fit(numbers(), max_epochs=1)
