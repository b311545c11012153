"""A step that fills one entry: `cache.fill CACHE ENTRY LABEL COMMAND...`.

Unless the entry exists, the command runs with an empty folder in $SRTSLURM_DRAFT. If it exits 0, that is the entry.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from pathlib import Path

from srtslurm.cache.store import LIMIT_VARIABLE, Cache
from srtslurm.errors import UserError

DRAFT_VARIABLE = "SRTSLURM_DRAFT"


def main(arguments: list[str]) -> int:
    root, name, label, *command = arguments
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding frees the claim
    cache = Cache(Path(root), int(os.environ.get(LIMIT_VARIABLE, 0)))
    try:
        with cache.claim(name, label) as draft:
            if draft:
                print(f"fetching {label}", flush=True)
                subprocess.run(command, env={**os.environ, DRAFT_VARIABLE: str(draft)}, check=True)
    except subprocess.CalledProcessError as error:
        return error.returncode if error.returncode > 0 else 128 - error.returncode
    except (UserError, OSError) as error:
        print(f"error: cannot put {label} in the cache: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
