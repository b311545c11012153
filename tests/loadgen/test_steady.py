import heapq

import numpy as np
import pyarrow.parquet as pq
import pytest

from srtslurm.loadgen import metrics
from srtslurm.loadgen.steady import SteadyStop
from srtslurm.loadgen.table import RECORD, RequestTable

NAMES = ["mean_ttft_ms", "median_tpot_ms"]


def model(seed, slots, rate=None, noise=0.03, drift=0.0, tolerance=None):
    """A closed loop on one prefill queue, in model time. The first wave waits far longer than the rest."""
    rng, planned = np.random.default_rng(seed), 10 * slots
    lengths = rng.integers(800, 1001, planned)
    arrivals = np.cumsum(rng.exponential(1 / rate, planned)) if rate else np.zeros(planned)
    arrivals -= arrivals[0]
    steady = SteadyStop(tolerance or 1e-9, NAMES, slots, lengths, arrivals)
    table, flying, now, prefill_free, sent = RequestTable(planned, slots), [], 1.0, 0.0, 0
    free = slots
    while flying or free:
        if free:
            start = max(now, 1 + arrivals[sent])
            prefill_free = max(prefill_free, start) + 3 / slots * rng.uniform(0.8, 1)
            first = prefill_free + 0.2
            end = first + lengths[sent] * 0.02 * rng.lognormal(0, noise) * (1 + drift * sent / slots)
            heapq.heappush(flying, (end, sent, (start, first, end, end, 1, lengths[sent], b"", 1, 0, True)))
            sent, free = sent + 1, free - 1
        else:
            now, index, table.records[index] = heapq.heappop(flying)
            free += table.claim(after_failure=False) is not None
            if tolerance:
                steady.watch(table)
    records = np.array(table.records[:sent], RECORD)
    start, end = metrics.window(records)
    plain = metrics.latency_figures(records, np.ones(sent)) | {"completed": sent, "start_lag_mean_ms": 0}
    plain |= dict.fromkeys(("request_throughput", "total_token_throughput"), 1)
    plain["output_throughput"] = records["output_tokens"].sum() / (end - start)
    return plain, steady.estimate(records, plain)


@pytest.mark.parametrize(("slots", "rate"), [(64, None), (64, 1)])
def test_an_early_stop_matches_the_full_run_with_half_the_requests(slots, rate):
    good = 0
    for seed in range(20):
        full, _ = model(seed, slots, rate)
        _, early = model(seed, slots, rate, tolerance=0.05)
        close = all(abs(early[name] / full[name] - 1) <= 0.05 for name in ["output_throughput", *NAMES])
        good += close and early["steady"] and early["completed"] <= full["completed"] / 2
        assert early["output_throughput_low"] <= early["output_throughput"] <= early["output_throughput_high"]
    assert good >= 19


def test_plain_averages_of_a_short_run_would_be_wrong():
    (full, _), (plain, early) = model(0, 128), model(0, 128, tolerance=0.05)
    assert plain["mean_ttft_ms"] > 1.3 * full["mean_ttft_ms"]
    assert early["mean_ttft_ms"] == pytest.approx(full["mean_ttft_ms"], rel=0.05)


@pytest.mark.parametrize("trouble", [{"noise": 0.6}, {"drift": 0.1}])
def test_an_unsteady_server_gets_the_full_run(trouble):
    plain, result = model(0, 32, tolerance=0.03, **trouble)
    assert not result["steady"] and result["completed"] == 320
    assert result["output_throughput"] == plain["output_throughput"]


def test_a_stopped_measurement_is_ok_and_its_records_carry_weights(server, measure, tmp_path):
    server.ttft_s = 0.03
    result = measure(num_prompts=2000, steady_tolerance=0.5, steady_metrics=["median_ttft_ms"])[4]
    assert result["status"] == "ok" and result["steady"] and result["completed"] < 2000
    rows = pq.read_table(tmp_path / "out/requests_concurrency_4.parquet").to_pydict()
    assert sum(rows["weight"]) == pytest.approx(2000)
    assert np.average(rows["ttft_ms"], weights=rows["weight"]) == pytest.approx(result["mean_ttft_ms"])
