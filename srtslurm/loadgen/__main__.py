"""A job's benchmark step: `python -m srtslurm.loadgen SPEC.json`, where the file holds a spec.Load."""

import sys
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.loadgen import own_process
from srtslurm.loadgen.spec import Load
from srtslurm.rundir.files import read_json


def main() -> int:
    if len(sys.argv) != 2:
        print("usage: python -m srtslurm.loadgen SPEC.json", file=sys.stderr)
        return 2
    own_process()
    from srtslurm.loadgen.step import run_step  # imports numpy, so it comes after own_process

    try:
        return run_step(Load(**read_json(Path(sys.argv[1]))))
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
