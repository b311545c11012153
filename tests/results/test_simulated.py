"""Against runs that the real supervisor, load generator and simulator make."""

import json
import random

import pytest

from srtslurm import compare, load_costs, load_metrics, load_requests, load_results
from srtslurm import submit as submit_sweep
from srtslurm.results import trend
from tests.conftest import ROOT, Cli

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def submit(cli, recipe, name, *options, status=0):
    cli("submit", recipe, "--local", "--simulate", "--output", name, *options, status=status, timeout=400)
    return cli.cwd / name


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("demo"))
    return [submit(cli, ROOT / "configs/gb300-fp4-glm5-8k1k.yaml", name) for name in ("first", "second")]


def test_two_runs_of_the_demo_compare_as_the_same(demos, cli):
    for order in (demos, demos[::-1]):
        assert "SIMULATED" in cli("compare", *order).stdout
    changes = compare(*demos).changes
    assert len(changes) == 8 * 3 and changes["low"].notna().all()


def test_the_demos_frames_agree_with_each_other(demos):
    frame = load_results(demos[0])
    tokens = load_requests(frame).groupby(frame.index.names)["output_tokens"].sum()
    assert list(tokens) == list(frame["total_output_tokens"]) and frame["advice"].notna().all()
    assert set(load_metrics(frame)["role"]) >= {"prefill", "decode"}
    measured = frame["duration_s"] * frame["nodes"] * frame["gpus_per_node"] / 3600
    assert load_costs(frame)["measuring_gpu_hours"].sum() == pytest.approx(measured.sum(), rel=0.3)


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_run_on_the_demo(demos, path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("SRTSLURM_BASELINE", str(demos[0]))
    monkeypatch.setenv("SRTSLURM_RUN", str(demos[1]))
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=path.parent)
    assert all(cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert "8k1k_lowlat" in json.dumps(notebook)


def recipe(cli, topology, isl, osl, cap):
    (path := cli.cwd / "recipe.yaml").write_text(f"""
schema: 2
name: balance
model: {{path: model, container: engine, precision: fp8}}
resources: {{gpu_type: gb300, gpus_per_node: 4}}
engine: sglang
topology: {topology}
roles:
  prefill: {{args: {{tensor-parallel-size: 4}}}}
  decode: {{args: {{tensor-parallel-size: 4, max-running-requests: {cap}}}}}
benchmark: {{type: sa-bench, isl: {isl}, osl: {osl}, concurrencies: [128]}}
""")
    return path


@pytest.mark.parametrize(
    ("bottleneck", "topology", "shape"),
    [
        ("prefill", "1p4d", (8192, 1024, 128)),
        ("prefill", "1p1d", (16384, 512, 128)),
        ("decode", "2p1d", (1024, 1024, 32)),
        ("decode", "1p1d", (1024, 2048, 32)),
    ],
)
def test_following_the_advice_raises_throughput_per_gpu(cli, bottleneck, topology, shape):
    before = load_results(submit(cli, recipe(cli, topology, *shape), "before")).iloc[0]
    assert before["bottleneck"] == bottleneck, before["advice"]
    after = load_results(submit(cli, recipe(cli, before["next_topology"], *shape), "after")).iloc[0]
    print(f"{topology} {shape}: {before['advice']}: {before['tput_per_gpu']:.0f} -> {after['tput_per_gpu']:.0f}")
    assert after["tput_per_gpu"] > 1.05 * before["tput_per_gpu"]


def test_a_slower_deployment_is_a_regression_and_a_crash_is_a_missing_point(cli):
    path = recipe(cli, "1p1d", 1024, 1024, 128)
    baseline, slower = submit(cli, path, "baseline"), submit(cli, path, "slower", "--set", "simulation.speed=0.5")
    text = cli("compare", baseline, slower, status=1).stdout
    assert "REGRESSION" in text and "simulation.speed" in text
    crashed = submit(cli, path, "crashed", "--set", "simulation.faults.decode=crash:40", status=1)
    assert "1 measurement missing" in cli("compare", baseline, crashed, status=1).stdout
    assert "decode-0" in cli("results", crashed, status=1).stdout.partition("Failures")[2]


def night(folder, name, speed):
    """One measurement on one simulated worker, with prompts of its own."""
    source = {
        "schema": 2,
        "name": "nightly",
        "model": {"path": "model", "container": "engine"},
        "resources": {"gpu_type": "gb300", "gpus_per_node": 4},
        "engine": "sglang",
        "topology": "1a",
        "roles": {"agg": {"args": {"tensor-parallel-size": 4}}},
        "simulation": {"speed": speed},
        "benchmark": {"type": "sa-bench", "isl": 1024, "osl": 512, "concurrencies": [8]},
    }
    run = submit_sweep(source, output=folder / name, local=True, simulate=True)
    assert run.wait()
    return run.path


def test_trend_on_simulated_nights(tmp_path):
    steady = [night(tmp_path, f"steady-{number}", 1) for number in range(7)]
    drifting = [night(tmp_path, f"drifting-{number}", 0.97**number) for number in range(1, 6)]
    stepped = [night(tmp_path, f"stepped-{number}", 0.9) for number in range(2)]
    assert not trend([steady[-1], *drifting]).passed
    regressions = trend([*steady[-5:], *stepped]).drifts.query("verdict == 'regression'")
    located = regressions.set_index("metric").loc["median_tpot_ms"]
    assert list(located[["began", "shape", "differed"]]) == ["stepped-0", "step", "simulation.speed: 1.0 -> 0.9"]
    rng = random.Random(0)
    assert sum(not trend(rng.sample(steady, 5)).passed for _ in range(20)) <= 1
