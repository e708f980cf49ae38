"""A dataset's records, straight from its reader."""

from pathlib import Path

import numpy as np

from shoal import Dataset
from shoal.data.dataset import describe
from shoal.data.local import LocalDataset


def opened(files, format=None, scratch=".", **options):
    dataset = Dataset(files, format=format, batch_size=1, format_options=options)
    return LocalDataset(describe(dataset), Path(scratch))


def plain(picked):
    return picked if isinstance(picked, list) else picked.to_pylist()


def fetch(dataset, numbers):
    return plain(dataset.reader.read(np.array(numbers)).pick(range(len(numbers))))


def records(files, format=None, **options):
    """All of them. As in a job, any bad one is an error."""
    dataset = opened(files, format, **options)
    dataset.reader.check_bad(0)
    return fetch(dataset, range(dataset.records)) if dataset.records else []


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(name, content, **options):
    return records(saved(name, content), **options)


def bad_records(name, content, **options):
    """The good records, and why the others are bad."""
    dataset = opened(saved(name, content), **options)
    good = [r for found, at in dataset.read(0, dataset.records) for r in plain(found.pick(at))]
    return good, list(dataset.reader.headers[0].notes.bad.values())
