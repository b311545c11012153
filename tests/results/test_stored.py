"""A simulated run of each format, less its logs and scripts. Every later release must keep opening them."""

import shutil
from pathlib import Path

import pytest

import srtslurm

pytestmark = pytest.mark.filterwarnings("error::srtslurm.results.ResultsWarning")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("data") / "format-1", tmp_path / "stored")


def test_its_frames_load(stored):
    frame = srtslurm.load_results(stored)
    assert list(frame["status"]) == ["ok", "failed", "ok", "ok", "ok", "ok"] and frame["simulated"].all()
    assert frame.loc[("crash", 0, 8), "error"] == "decode-0 on node1: was ended by SIGKILL"
    row = frame.loc["sizes", 0, 8]
    assert [row["tput_per_gpu"], row["median_ttft_ms"]] == pytest.approx([259, 691], abs=1)
    assert list(row[["topology", "decode.max-running-requests", "bottleneck"]]) == ["1p1d", 2, "decode"]
    assert len(srtslurm.load_requests(stored)) == frame["completed"].sum()
    assert set(srtslurm.load_metrics(stored)["role"]) == {"prefill", "decode"}
    assert srtslurm.load_costs(stored)["gpu_hours"].sum() == pytest.approx(0.0443, abs=1e-4)


def test_the_commands_open_it(stored, invoke, tmp_path):
    assert "5 ok, 1 failed" in invoke("results", stored, status=1).stdout
    assert invoke("compare", stored, stored).stdout.startswith("PASSED: 0 regressions in 15 figures")
    invoke("report", stored, "--output", tmp_path / "page.html")
    assert "Load over time" in (tmp_path / "page.html").read_text()


def test_format_2_opens_with_each_kind_of_load(tmp_path, invoke):
    stored = shutil.copytree(Path(__file__).with_name("data") / "format-2", tmp_path / "stored")
    frame = srtslurm.load_results(stored).reset_index()
    assert frame[["group", "concurrency", "benchmark", "status", "answer"]].to_numpy().tolist() == [
        ["crash", 2, "sa-bench", "ok", False],
        ["crash", 8, "sa-bench", "failed", False],
        ["loads", 2, "sa-bench", "ok", False],
        ["loads", 2, "router", "ok", False],
        ["search", 1, "sa-bench", "ok", False],
        ["search", 4, "sa-bench", "ok", True],
    ]
    assert frame["measurement_id"].is_unique and frame["error"][1] == "decode-0 on node1: was ended by SIGKILL"
    assert list(frame["accuracy_provider"].dropna()) == ["lm-eval"] * 2
    assert frame["tput_per_gpu"][2] == pytest.approx(168, rel=0.03)
    assert len(srtslurm.load_requests(stored)) == frame["completed"].sum()
    assert set(srtslurm.load_metrics(stored)["role"]) >= {"prefill", "decode"}
    assert srtslurm.load_costs(stored)["gpu_hours"].min() > 0
    assert invoke("compare", stored, stored).stdout.startswith("PASSED")
