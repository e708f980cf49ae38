import pytest

from tests.support.processes import ROOT

SCRIPT = ROOT / "tests/scripts/forks.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "how", "transport"),
    [("loop", "python", "auto"), ("step_fn", "python", "grpc"), ("hook", "run", "grpc")],
)
def test_a_forked_child_touches_nothing_of_the_job(new_job, where, how, transport):
    job = new_job()
    job.environment["SHOAL_TRANSPORT"] = transport
    process = job.python(SCRIPT, where) if how == "python" else job.run(script=[SCRIPT, where])
    assert process.wait() == 0
    assert "4 batches, 4 steps, weight 4" in process.output
    assert not job.status()["recoveries"]
    job.check_nothing_left()
