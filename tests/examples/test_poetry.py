import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT

CHARACTERS = "天地玄黃宇宙洪荒日月盈昃辰宿列張"


def poetry(*arguments):
    command = [sys.executable, ROOT / "examples/poetry.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_it_learns_a_poem_with_yaml_under_the_command_line():
    lines = [CHARACTERS[start : start + 4] for start in range(0, 16, 4)]
    # As Notepad saves them.
    Path("poems.txt").write_text(
        f"千字文\t周興嗣\t{'.'.join(lines)}\n" * 41, "utf-8-sig", newline="\r\n"
    )
    Path("dict.txt").write_text("\n".join(["<s>", "<e>", "<unk>", *CHARACTERS]), "utf-8-sig")
    Path("small.yaml").write_text(
        "data: poems.txt\nwidth: 32\nencoder-depth: 2\ndecoder_depth: 2\nrate: 2e-2\nheld-out: 1\n"
        "epochs: 1\nbatch-size: 12\n"
    )
    done = poetry("--config", "small.yaml", "--epochs", "6", "--out", "out", "--write", lines[0])
    assert done.stdout.splitlines()[1:] == lines, done.stderr
    logged = [json.loads(line) for line in Path("out/validation.log").read_text().splitlines()]
    assert [line["step"] for line in logged] == [10, 20, 30, 40, 50, 60]
    assert logged[-1]["metrics"]["val_perplexity"] < 1.5
    assert len(list(Path("out/checkpoints").glob("poet-*"))) == 6
