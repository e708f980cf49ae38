"""Headless Chromium, for which no host but this one exists."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.deploy.tools import PATH

LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 375, "height": 740}
_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]

expect.set_options(timeout=60_000)  # it only turns a hang into a failure


@contextmanager
def new_page(**options):
    with sync_playwright() as playwright:
        program = shutil.which("chromium", path=PATH)
        browser = playwright.chromium.launch(executable_path=program, args=_FLAGS)
        yield browser.new_page(viewport=LAPTOP, **options)
        browser.close()
