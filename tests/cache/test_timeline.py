"""Where an attempt's time went, and what that predicts for the next sweep."""

import re

import pytest

from srtslurm.jobs import estimate
from srtslurm.results import timeline
from srtslurm.rundir import records
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.state import Phase, PhaseStart, State, StepState
from srtslurm.rundir.status import Status
from tests.planning.recipes import Planner


def marks(**starts):
    return [PhaseStart(Phase(name), start) for name, start in starts.items()]


def test_every_second_has_one_phase():
    facts = {"weights_s": 300, "compile_s": 100, "capture_s": 50, "restored_kernel_files": 7}
    steps = {
        "import": StepState("setup", 1010, 1110),
        "install-dynamo": StepState("setup", 1110, 1160),
        "host-setup": StepState("setup", 1000, 1030),
        "read-ahead": StepState("setup", 1000, 1500),
        "tokenizer": StepState("setup", 1170, 1400),
        "prefill-0": StepState("prefill", 1170, 1300, log_facts={"weights_s": 100, "restored_kernel_files": 0}),
        "decode-0": StepState("decode", 1170, 1700, log_facts=facts),
    }
    phases = marks(setup=1000, load=1170, idle=1720, warmup=1725, measure=1785, stop=2385)
    state = State(Status.OK, started=1000, timeline=phases, steps=steps)
    expected = [100, 60, 300, 100, 50, 25, 60, 600, 15, 90]
    assert timeline.phase_seconds(state, 2400) == dict(zip(timeline.PHASES, expected, strict=True))
    assert timeline.warm_start(state) is False
    del steps["prefill-0"]
    assert timeline.warm_start(state) is True and timeline.warm_start(State(Status.OK)) is None
    state.timeline = phases[:2]  # it was killed while loading
    assert sum(timeline.phase_seconds(state, 1200).values()) == 200
    steps["decode-0"].kept = True
    assert timeline.phase_seconds(state, 1200)["weights"] == 0


def test_a_real_vllm_log_gives_its_own_durations(shared, tmp_path):
    log = (shared / "corpus/results/engine-output/vllm-mi355x-start.log").read_text()
    patterns = Planner(tmp_path).steps(engine="vllm")["decode-0"].log_facts
    facts = {name: float(re.search(patterns[name], log)[1]) for name in ("weights_s", "compile_s", "capture_s")}
    clock = re.findall(r"INFO 07-09 09:(\d\d):(\d\d).*(?:version 0|init engine)", log)
    began, ready = (60 * int(minutes) + int(seconds) for minutes, seconds in (clock[0], clock[-1]))
    steps = {"decode-0": StepState("decode", began, ready, log_facts=facts)}
    seconds = timeline.phase_seconds(State(Status.OK, started=began, timeline=marks(load=began), steps=steps), ready)
    expected = {"weights": 584.42, "compile": 22.23, "capture": 6, "unexplained": 730 - 612.65}
    assert {name: value for name, value in seconds.items() if value} == pytest.approx(expected)


def test_an_estimate_comes_from_earlier_runs_of_the_same_model_and_image(tmp_path):
    planner, outputs = Planner(tmp_path), tmp_path / "outputs"
    earlier = planner.point()
    assert estimate.describe([earlier], outputs) is None
    run = RunDir(outputs / "run")
    run.points.mkdir(parents=True)
    run.manifest.touch()
    phases = [PhaseStart(Phase.MEASURE, 1500, 4), PhaseStart(Phase.MEASURE, 1600, 8), PhaseStart(Phase.STOP, 1900)]
    for name, status, ended in (("ok", Status.OK, 2000), ("failed", Status.FAILED, 9000)):
        records.write(run.point(name).facts, earlier.facts)
        records.write(run.point(name).state, State(status, started=1000, ended=ended, timeline=phases))
    larger = planner.point(topology="1p5d", benchmark={"concurrencies": [16]})  # 24 GPUs for 600 + 300 s
    other = planner.point(model={"container": "org/engine:v2"})
    assert estimate.describe([larger, other], outputs) == (
        "Estimate for 1 of the 2 points: 6.0 GPU-hours, and a time limit of 00:25:00 would fit (it is 01:00:00), "
        f"from 1 earlier point of the same model and image in {outputs}"
    )
