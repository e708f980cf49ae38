"""Files that arrive while the simulated job runs. Together they have each record's number once."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from shoal.data.stream.log import read_segment

FILES = 5
DAMAGED = "damaged.gz"


class Files:
    """Later ones have earlier names. Only every other one has a marker that says it is whole."""

    def __init__(self, folder, records):
        self.folder = folder
        folder.mkdir()
        self._bounds = list(pairwise(records * file // FILES for file in range(FILES + 1)))

    def deliver(self, *numbers, marked=False):
        for number in numbers:
            (folder := self.folder / str(FILES - number)).mkdir()
            (folder / "lines").write_text("".join(f"{n}\n" for n in range(*self._bounds[number])))
            if marked or number % 2:
                (folder / "_SUCCESS").touch()

    def deliver_damaged(self):
        (self.folder / DAMAGED).write_bytes(b"\x1f\x8b\x08\x00 and no more")

    def records_of(self, segment):
        return np.concatenate([np.arange(*self._bounds[n]) for n in numbers_of(segment)])


def numbers_of(segment):
    return tuple(FILES - int(Path(file.path).parent.name) for file in segment.files)


def segments_through(job_dir, last):
    folder = (job_dir / last.home).parent.parent
    return [read_segment(folder, number) for number in range(1, last.number + 1)]
