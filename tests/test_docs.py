"""Each page's Python examples run in order, as one script."""

import re

import pytest

from shoal.cluster.settings import FLAGS, Settings, flag
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, blocks in SCRIPTS.items() if blocks])
def test_the_examples_print_what_their_comments_say(page, capsys):
    script = "\n".join(SCRIPTS[page])
    exec(script, {})
    promised = re.findall(r"^\s*print\(.*\)  # (.*)$", script, re.M)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


def test_every_setting_is_documented():
    text = (ROOT / "docs/commands.md").read_text()
    assert [name for name in FLAGS if f"`{flag(name)}" not in text] == []


def test_the_example_config_loads(tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/commands.md").read_text(), re.S)
    (tmp_path / "job.yaml").write_text(text)
    assert Settings.load({}, "job.yaml").pservers == 2
