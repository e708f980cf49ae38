"""The user's description of a stream."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shoal import urls
from shoal.data.dataset import FileData
from shoal.data.formats.registry import make_format
from shoal.data.paths import PathLike, as_list
from shoal.errors import real_number
from shoal.proto import job_pb2

_LEAST_POLL_SECONDS = 0.01


class Stream(FileData):
    """Files that keep arriving. Each is trained once, in order of discovery and then of name.

    Args:
        files: A folder, glob or fsspec URL to watch, or a list of them.
        format: As for a Dataset. By default, what the first files' extensions or bytes say.
        batch_size: Records in a batch. Only a segment's last batch is short.
        decode: Turns a batch's records, a list or a RecordBatch, into what the loop gets.
        shuffle: Whether the records of each segment are shuffled.
        format_options: As for a Dataset.
        max_bad_records: A file that shows more bad records than this is set aside.
        poll_interval: The seconds between two looks for new files.
        idle_timeout: End after so many seconds with nothing to train. None waits for `shoal stop`.
    """

    def __init__(
        self,
        files: PathLike | Iterable[PathLike],
        *,
        format: str | None = None,
        batch_size: int,
        decode: Callable[[Any], Any] | None = None,
        shuffle: bool = False,
        format_options: Mapping[str, Any] | None = None,
        max_bad_records: int = 0,
        poll_interval: float = 5.0,
        idle_timeout: float | None = None,
    ) -> None:
        super().__init__(batch_size, decode, shuffle, format_options, max_bad_records)
        self.files = tuple(dict.fromkeys(map(_absolute, as_list(files))))
        self.format = format
        self.poll_interval = real_number("poll_interval", poll_interval, _LEAST_POLL_SECONDS)
        self.idle_timeout = (
            None if idle_timeout is None else real_number("idle_timeout", idle_timeout, 0)
        )
        if format is not None:
            make_format(format, self.format_options)

    def _describe(self) -> job_pb2.Data:
        data = job_pb2.Data(format=self.format or "", watched=self.files)
        data.MergeFrom(super()._describe())
        return data


def _absolute(source: str) -> str:
    if urls.is_url(source):
        urls.filesystem(source)  # which refuses a scheme that nothing here can read
        return source.rstrip("/")
    return os.path.abspath(os.path.expanduser(source))
