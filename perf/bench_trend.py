"""How often `trend` raises a false alarm, and how often it finds a real change. The figures are made up."""

import numpy as np

from srtslurm.results.changes import THRESHOLD
from srtslurm.results.drift import drifts
from srtslurm.results.intervals import may_stray
from srtslurm.results.trends import as_change

SERIES = 500
FIGURES = 3  # of one measurement
CASES = ((4, 0.03), (6, 0.01), (6, 0.02), (6, 0.03), (10, 0.02), (10, 0.03))  # runs, and the noise between them


def alarm(figures):
    """The run at which the first regression is said to begin, or 0 if there is none."""
    found = [
        [(as_change(each, logs[-1], "tput_per_gpu", THRESHOLD), each.start) for each in drifts(logs, THRESHOLD)]
        for logs in figures
    ]
    noisy = sum(may_stray(changes[0][0].error, THRESHOLD) for changes in found)
    for changes in found:
        for change, start in changes:
            change.decide(max(1, noisy) * (figures.shape[1] - 1))
            if change.verdict == "regression":
                return start
    return 0


def alarms(truth, noise, rng):
    return np.array([alarm(truth + rng.normal(0, noise, (FIGURES, len(truth)))) for _ in range(SERIES)])


def main():
    rng = np.random.default_rng(0)
    print(
        "| Runs | Noise between nights | False alarms | Five steps of 3% flagged | A step of 10% flagged | and placed |"
    )
    for runs, noise in CASES:
        nights = np.arange(runs)
        steady = alarms(np.zeros(runs), noise, rng)
        drifting = alarms(np.log(0.97) * (nights - max(0, runs - 6)).clip(min=0), noise, rng)
        stepped = alarms(np.log(0.9) * (nights >= runs // 2), noise, rng)
        shares = [np.mean(each) for each in (steady > 0, drifting > 0, stepped > 0, stepped == runs // 2)]
        print(f"| {runs} | {noise:.0%} |", " | ".join(f"{share:.0%}" for share in shares), "|")


if __name__ == "__main__":
    main()
