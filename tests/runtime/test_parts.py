"""The decisions that need no job."""

from srtslurm.rundir import steps
from srtslurm.runtime import metrics, probes


def test_samples_are_matched_from_the_start_of_their_line():
    page = 'a{x="} 9"} 1e1\n# a 5\nba 7\na{y="1"} NaN\na_total{k="v"} 4 1700000000\na 2'
    scrape = steps.Scrape("", {"a": r"a\b", "v": r'a_total\{.*k="v"', "either": "^ba|a_total"}, {"mean": r"a\b"})
    assert metrics.extract(page, scrape) == {"a": 12, "v": 4, "either": 11, "mean": 6}


def test_a_half_hour_of_waiting_asks_a_server_about_once_a_second():
    assert probes.pause_s(1800, answered=True) == 1
    assert probes.pause_s(1800, answered=False) == 0.1 > probes.pause_s(1, answered=True)
