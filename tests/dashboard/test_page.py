"""The page in a browser. Each test leaves its screenshots in its temporary folder."""

import math
import signal
import time
from contextlib import closing

import pytest

from shoal.cluster.store.messages import encode
from shoal.cluster.view import JOB_KEY, MEMBER_PREFIX
from shoal.job.stores import open_store
from shoal.master.reporting.events import Events
from shoal.master.reporting.monitor import Point
from shoal.monitoring.record_files import Appender
from shoal.proto.history_pb2 import Moment
from shoal.proto.job_pb2 import Job, Member, Report
from tests.deploy.tools import need
from tests.support.browser import LAPTOP, PHONE, expect, new_page

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><a href='http://x'>y</a>"


@pytest.fixture
def page():
    need("chromium")
    with new_page() as page:
        faults = []
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line))
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r))
        yield page
        assert faults == []


def look(page, name):
    """A laptop needs no scrolling, a phone none sideways, and no text has become an element."""
    for screen, scheme in ((PHONE, "dark"), (LAPTOP, "light")):
        page.set_viewport_size(screen)
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("#timeline .main-svg").first).to_have_attribute(
            "width", str(page.locator("#timeline").evaluate("chart => chart.clientWidth"))
        )
        page.screenshot(path=f"{name}-{screen['width']}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]
    assert page.evaluate("document.documentElement.scrollHeight") <= LAPTOP["height"]
    assert page.locator("section").evaluate_all(
        "all => all.every(s => s.scrollHeight <= s.clientHeight)"
    )
    assert page.locator("img, a").count() == 0


def test_a_job_that_runs_loses_a_shard_and_ends(new_job, etcd, page):
    options = {"sync": 2, "epochs": 4, "tables": True, "hooks": True, "batch_seconds": 0.05}
    job = new_job(etcd, MARKUP, logs=MARKUP, gates=[45, 100], **options)
    _, shards, _ = job.start(2, 2, "--checkpoint-interval", 1000, "--task-timeout", 1000)
    job.wait_gate(45)
    dashboard, url = job.dashboard()
    page.goto(url)
    expect(page.get_by_role("status")).to_have_text("running")
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator("#facts")).to_contain_text("of 140")
    expect(page.locator("#learning")).to_contain_text("val_loss is")
    expect(page.locator("#slowest")).to_contain_text("Slowest trainer: pid")
    expect(page.get_by_role("row", name="bounded.bags")).to_contain_text("of 400 rows")
    expect(page.get_by_role("row", name="Shard 2")).to_contain_text("MB of")
    look(page, "running")

    shards[0].kill()
    job.open_gate(45)
    expect(page.locator("#cause")).to_have_text("It waits for 1 shard of 2.")
    expect(page.locator("#advice")).to_contain_text("start another")
    look(page, "waiting")
    job.pserver()
    job.wait_gate(100)
    expect(page.locator("#recoveries")).to_contain_text("was lost")
    assert page.request.get(f"{url}figures").json()["timeline"]["seconds"]["waiting"] > 0
    look(page, "recovered")

    page.keyboard.press("Tab")
    expect(page.get_by_label("Metric")).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#learning")).to_contain_text(f"{MARKUP} went from")

    job.open_gate(100)
    expect(page.get_by_role("status")).to_have_text("finished")
    expect(page.locator("#facts")).to_contain_text("100%")
    assert page.request.get(f"{url}figures").json()["timeline"]["seconds"]["redone"] > 0
    look(page, "ended")
    dashboard.signal(signal.SIGINT)
    assert dashboard.wait() == 130
    expect(page.get_by_role("alert")).to_contain_text("These figures are stale")
    look(page, "stale")


def test_a_failed_job_says_why(new_job, page):
    job = new_job(raising_record=1000, shuffle=False, batch_seconds=0.05)
    assert job.run().wait() == 1
    page.goto(job.dashboard()[1])
    expect(page.get_by_role("status")).to_have_text("failed")
    expect(page.locator("#cause")).to_contain_text("the model cannot take this record")
    look(page, "failed")


def test_shoal_run_serves_the_page_of_a_stream(new_job, page):
    job = new_job().watch()
    run = job.run("--dashboard")
    page.goto(run.page_url())
    job.deliver(0)
    expect(page.locator("#stream")).to_contain_text("0 files behind, with 1 trained")
    expect(page.locator("#cause")).to_have_text("It waits for data.")
    expect(page.locator("#use-legend")).to_contain_text("idle")
    look(page, "stream")
    assert job.command("stop").wait() == 0
    job.finish()


def test_a_million_steps_200_trainers_and_values_that_are_not_finite(new_job, page):
    job, start = new_job(), time.time() - 10**6
    job.dir.mkdir()
    steps = range(0, 10**6, 20)
    values = {step: 1 / (1 + step / 10**5) for step in steps} | {20: math.nan, 40: math.inf}
    Events(job.dir).write([Point(step, "train_loss", value) for step, value in values.items()])
    Events(job.dir).write([Point(10**6, "val_loss", math.nan, at_barrier=True)])
    moments = (
        Moment(
            time=start + step,
            state="running",
            step=step,
            trainers=200,
            shards=8,
            checkpoint=not step % 100,
            recoveries=[MARKUP] * (not step % 1000),
            report=Report(samples_per_second=math.inf if step == 60 else 1e6),
        )
        for step in steps
    )
    Appender(job.dir, job.dir / "history", "moments").append(m.SerializeToString() for m in moments)
    with closing(open_store(job.settings())) as store:
        record = Job(id="large", dir=str(job.dir), state=Job.FAILED, reason=f"{MARKUP}\n" * 300)
        store.write(JOB_KEY, encode(record))
        for number in range(200):
            member = Member(role="trainer", id=f"trainer-{number}", host=MARKUP)
            store.write(MEMBER_PREFIX + member.id, encode(member))
    url = job.dashboard()[1]
    page.goto(url)
    expect(page.locator("#members")).to_have_text("200 trainers")
    expect(page.locator("#learning")).to_contain_text("train_loss was not finite at 2 points")
    expect(page.locator("#failures")).to_have_text(
        "100% of the time was useful, with 1,000 recoveries and 10,000 checkpoints."
    )
    look(page, "large")
    answer = page.request.get(f"{url}figures")
    assert len(answer.body()) < 80_000
    assert None not in answer.json()["timeline"]["speed"]
