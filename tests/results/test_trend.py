"""Each measurement over many nights. The figures are made up, or come from the simulator."""

import json

import numpy as np
import pytest

from srtslurm import load_results
from srtslurm.errors import UserError
from srtslurm.results import trend
from tests.results.builders import Run


def nights(folder, speeds, changed_from=None):
    """Runs whose names sort against the order of their submission."""
    runs = []
    for night, speed in enumerate(speeds):
        run = Run(folder / f"run-{99 - night}", created=f"2027-01-{night + 1:02}T03:00:00+00:00")
        version = "2" if changed_from is not None and night >= changed_from else "1"
        run.point(0, [8], speed=speed, image=f"engine:{version}", state={"provenance": {"driver": version}})
        runs.append(run)
    return runs


def throughput(found):
    return found.drifts.set_index("metric").loc["tput_per_gpu"]


def test_five_steps_of_three_percent_are_a_regression(tmp_path, invoke):
    nights(tmp_path, 0.97 ** np.arange(6))
    found = trend(tmp_path)
    assert found.runs == [f"run-{99 - night}" for night in range(6)] and not found.passed
    assert list(throughput(found)[["verdict", "shape", "began"]]) == ["regression", "gradual", "run-98"]
    assert throughput(found)["change"] == pytest.approx(0.97**5 - 1)
    assert "█▇▅▄▂▁" in invoke("trend", tmp_path, status=1).stdout
    invoke("trend", tmp_path, "--threshold", "20")


@pytest.mark.parametrize("night", [1, 4, 7])
def test_a_step_is_located_with_what_differed_there(tmp_path, invoke, night):
    noise = np.random.default_rng(night).normal(1, 0.01, 8)
    nights(tmp_path, noise * np.where(np.arange(8) >= night, 0.9, 1), changed_from=night)
    [row, *_] = json.loads(invoke("trend", tmp_path, "--format", "json", status=1).stdout)["drifts"]
    assert (row["verdict"], row["shape"], row["began"]) == ("regression", "step", f"run-{99 - night}")
    assert row["differed"] == "image: engine:1 -> engine:2; driver: 1 -> 2"
    assert f"run-{99 - night}, a step in sweep_lowlat" in invoke("trend", tmp_path, "-f", "markdown", status=1).stdout


@pytest.mark.parametrize(
    ("speeds", "verdict"),
    [
        ([1, 1, 0.7, 1, 1, 1], "same"),
        ([1, 1, 0.8, 0.8, 1], "same"),
        ([1, 1.002, 0.7, 1, 0.998, 1, 0.9], "regression"),
        ([1, 1, 1, 1.3, 1.3, 1.3, 1.3, 1.15], "regression"),
        ([1, 1, 1.2, 1.2], "better"),
        ([1, 0.9], "regression"),
    ],
    ids=["mended", "mended late", "after a bad night", "a gain partly lost", "a gain", "two runs"],
)
def test_the_verdict_is_on_the_newest_run(tmp_path, speeds, verdict):
    assert throughput(trend(nights(tmp_path, speeds)))["verdict"] == verdict


def with_speeds(frame, speeds):
    """The frame of steady nights, as if each had run at its own speed."""
    faster = {name: frame[name] * speeds for name in ("tput_per_gpu", "output_throughput")}
    return frame.assign(**faster, **{name: frame[name] / speeds for name in ("median_tpot_ms", "median_ttft_ms")})


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.02, 0.05])
def test_steady_series_seldom_raise_an_alarm(tmp_path, noise):
    frame = load_results(nights(tmp_path, [1] * 8))
    rng = np.random.default_rng(0)
    assert sum(not trend(with_speeds(frame, rng.normal(1, noise, 8))).passed for _ in range(20)) <= 1


def test_a_measurement_that_the_newest_run_lost_fails_and_one_that_it_dropped_does_not(tmp_path, invoke):
    *earlier, newest = nights(tmp_path, [1, 1, 1])
    earlier[0].point(1, [8], decodes=5)
    newest.point(1, [8], decodes=6)
    assert list(trend(tmp_path).drifts["verdict"]) == ["same"] * 3 + ["absent", "new"]
    newest.point(2, [8], decodes=5, measured=[], status="timeout")
    assert (
        "Missing from the newest run\n  sweep_lowlat_2 1p5d at 8: timeout" in invoke("trend", tmp_path, status=1).stdout
    )


def test_what_cannot_be_judged_is_refused(tmp_path):
    [first] = nights(tmp_path, [1])
    with pytest.raises(UserError, match="two runs or more"):
        trend(first)
    Run(tmp_path / "unrelated", created="2027-02-01T00:00:00+00:00").point(decodes=9)
    with pytest.raises(UserError, match="unrelated, the newest run, has no valid measurement"):
        trend(tmp_path)
