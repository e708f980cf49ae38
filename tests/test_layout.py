"""What import-linter does not check of the code's layout."""

from collections import Counter

from tests.support.processes import ROOT

MODULES = [
    path
    for top in ("master", "pserver", "trainer", "shoal")
    for path in ROOT.glob(f"{top}/**/*.py")
]


def test_no_folder_has_more_than_14_modules():
    counts = Counter(path.parent for path in MODULES if "_pb2" not in path.name)
    assert len(counts) > 20
    assert [folder for folder, count in counts.items() if count > 14] == []
