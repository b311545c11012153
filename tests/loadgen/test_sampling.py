"""Timing a sample of the streams, and falling back on timing them all."""

import time

import numpy as np
import pyarrow.parquet as pq
import pytest

from srtslurm.loadgen import sampling, stream, verdict
from srtslurm.loadgen.sender import Sender
from srtslurm.loadgen.table import RECORD
from srtslurm.loadgen.totals import Totals


@pytest.mark.parametrize(("concurrency", "count", "timed"), [(256, 2560, 2560), (257, 257, 64), (4096, 40960, 640)])
def test_about_64_streams_are_timed_throughout(concurrency, count, timed):
    first, second = (sampling.choose_timed(np.full(count, 100), concurrency, np.random.default_rng(n)) for n in (0, 1))
    assert first.sum() == timed
    assert np.ptp([wave.sum() for wave in np.split(first, count // concurrency)]) <= 1
    assert first.all() or (first != second).any()


def objection(shift=0.0, spread=0.2, close_lag_s=0.0, seed=0):
    rng, records, totals = np.random.default_rng(seed), np.zeros(20_000, RECORD), Totals()
    records["timed"] = sampling.choose_timed(np.full(20_000, 100), 2000, rng)
    records["output_tokens"] = 101
    records["last"] = 2 * rng.lognormal(0, spread, 20_000) * np.where(records["timed"], 1, 1 + shift)
    totals.close_lags.add(np.full(100, close_lag_s))
    return sampling.objection(records, totals, sampling.TOLERANCE)


def test_a_real_difference_is_an_objection_and_chance_is_not():
    assert not any(objection(seed=seed, spread=1) for seed in range(50))
    assert not objection(shift=0.003, spread=0.001) and not objection(close_lag_s=0.005)
    assert "+1.0% in TPOT" in objection(shift=0.01, spread=0.001)
    assert "closes a connection 20 ms after" in objection(close_lag_s=0.02)


@pytest.fixture
def sampled(monkeypatch, server, measure):
    """Measures 8 streams as if they were many, on a machine that may be busy."""
    monkeypatch.setattr(sampling, "ALWAYS_TIMED", 4)
    monkeypatch.setattr(sampling, "SAMPLE", 4)
    monkeypatch.setattr(verdict, "client_limited", lambda result: None)
    monkeypatch.setattr(verdict, "unreliable_tpot", lambda result: None)
    server.itl_s = 0.005
    usual = {"concurrencies": [8], "num_prompts": 16, "osl": 40, "range_ratio": 1, "length_check": False}
    return lambda **changes: measure(**usual | changes)[8]


@pytest.mark.parametrize("nagle", [False, True])
def test_untimed_streams_agree_with_timed_ones(server, sampled, tmp_path, nagle):
    server.nagle = nagle
    result = sampled()
    rows = pq.read_table(tmp_path / "out/requests_concurrency_8.parquet").to_pandas()
    assert (result["status"], result["total_output_tokens"]) == ("ok", 640)
    assert result["timed_requests"] == rows["timed"].sum() == 8
    tpot_ms = rows.groupby("timed")["tpot_ms"].mean()
    assert tpot_ms[False] == pytest.approx(tpot_ms[True], rel=0.15)
    assert result["mean_itl_ms"] == pytest.approx(tpot_ms[True], rel=0.15)


def test_slow_untimed_streams_are_no_stall(server, sampled, monkeypatch):
    monkeypatch.setattr(sampling, "choose_timed", lambda lengths, *_: np.zeros(len(lengths), bool))
    server.itl_s = 0.1
    assert sampled(osl=20, num_prompts=8, stall_s=1)["status"] == "ok"


def test_all_are_timed_if_connections_stay_open(server, sampled):
    result = sampled(reuse_connections=True)
    assert (result["timed_requests"], result["all_timed_because"]) == (16, "connections are reused")
    server.close_lag_s = None
    assert sampled()["timed_requests"] == 16


@pytest.mark.parametrize(("close_lag_s", "said"), [(0.1, "close"), (60, "does not close")])
@pytest.mark.parametrize("warmup", [0, 8])
def test_all_are_timed_if_the_close_comes_late_or_never(server, sampled, close_lag_s, said, warmup):
    server.close_lag_s = close_lag_s
    result = sampled(simulated=False, num_warmup=warmup, num_prompts=8, stall_s=0.6 if warmup else 2)
    assert (result["status"], result["timed_requests"]) == ("ok", 8) and said in result["all_timed_because"]
    # Without a warm-up to show it, the measurement is made again, with other prompts.
    assert len({request["prompt"] for request in server.requests}) == 16


def test_the_gaps_of_sampled_streams_leave_out_the_clients_own_delays(server, sampled, monkeypatch):
    tick = Sender._tick

    def slow_tick(self, pipe):
        time.sleep(0.02)  # as when thousands of requests start together
        tick(self, pipe)

    monkeypatch.setattr(Sender, "_tick", slow_tick)
    server.itl_s = 0.06
    stamped = sampled(osl=20, num_prompts=8)
    monkeypatch.setattr(stream, "read_with_stamps", lambda *_: None)
    unstamped = sampled(osl=20, num_prompts=8)
    assert stamped["std_itl_ms"] < 0.7 * unstamped["std_itl_ms"]
    assert stamped["mean_itl_ms"] == pytest.approx(unstamped["mean_itl_ms"], rel=0.1)


@pytest.mark.parametrize(("fault", "kind"), [("cut", "cut_stream"), ("error", "error_event"), ("stall", "stalled")])
def test_a_stream_of_the_sample_fails_like_any_other(server, sampled, monkeypatch, fault, kind):
    monkeypatch.setattr(sampling, "choose_timed", lambda lengths, *_: np.arange(len(lengths)) > 0)
    server.fault = lambda number: fault if number >= 8 else None
    assert sampled(stall_s=0.5)["errors"] == {kind: 8}
