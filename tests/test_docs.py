"""Each page's Python examples run in order, as one script."""

import json
import pkgutil
import re
import subprocess

import numpy as np
import pytest

from shoal.cluster.net.access import Access
from shoal.process.settings import FLAGS, Settings, flag
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.mark.usefixtures("forked_roles")
@pytest.mark.parametrize("page", [name for name, found in SCRIPTS.items() if found])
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
    (text,) = blocks("commands.md", "yaml")
    (tmp_path / "job.yaml").write_text(text)
    assert Settings.load({}, "job.yaml").pservers == 2


@pytest.mark.usefixtures("forked_roles")
def test_the_ported_script_gives_the_stock_ones_weights(capsys):
    lines = blocks("porting.md", "diff")[0].splitlines()
    assert sum(line.startswith(("+", "-")) for line in lines) < 10
    for other in "+-":
        exec("\n".join(line[1:] for line in lines if not line.startswith(other)), {})
    stock, ported = map(json.loads, capsys.readouterr().out.splitlines())
    np.testing.assert_allclose(ported, stock, rtol=1e-5)


def test_the_token_and_certificates_that_the_docs_make_are_accepted():
    subprocess.run(["sh", "-ec", "".join(blocks("security.md", "sh"))], check=True)
    files = {"token_file": "token", "tls_ca": "ca.crt", "tls_cert": "tls.crt", "tls_key": "tls.key"}
    assert len(Access(Settings.load(files)).token) == 64


def test_certificates_have_one_recipe():
    assert [page.name for page in PAGES if "openssl req" in page.read_text()] == ["security.md"]


def test_the_readme_lists_every_page():
    text = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in text] == []


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall("^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings]
            assert anchor in slugs, (page.name, path, anchor)


def test_the_messages_that_troubleshooting_quotes_are_the_products():
    source = "".join(path.read_text() for path in ROOT.glob("shoal/*/**/*.py"))
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quoted = [text for row in rows for text in re.findall("`([^`0-9]+)`", row)]
    assert len(quoted) > 10
    assert [text for text in quoted if text not in source] == []


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_the_files_and_functions_that_a_page_names_exist(page):
    text = " ".join((ROOT / "docs" / page).read_text().split())
    paths = re.findall(r"`((?:master|pserver|trainer|shoal|proto|tests)/[^`]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    named = re.findall(r"`([\w.]+)` in `([\w/]+)\.py`", text)
    assert named
    for name, path in named:
        module = path if path.startswith(("shoal/", "tests/")) else f"shoal/{path}"
        pkgutil.resolve_name(f"{module.replace('/', '.')}:{name}")
