"""A step that serves a node's GPU power under DCGM's metric name, read from the vendor's own tool at each request.

srtslurm.pyz runtime.power nvidia|amd HOST PORT
"""

from __future__ import annotations

import csv
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

QUERIES = {
    "nvidia": ["nvidia-smi", "--query-gpu=index,power.draw", "--format=csv,nounits"],
    "amd": ["amd-smi", "metric", "--power", "--csv"],
}


def sample(vendor: str) -> str:
    """Read each GPU's power. Raises unless all have a reading, since a sum over some would look like a saving."""
    text = subprocess.run(QUERIES[vendor], capture_output=True, text=True, timeout=20, check=True).stdout
    header, *rows = filter(None, csv.reader(text.splitlines(), skipinitialspace=True))
    column = _power_column(header)
    return "".join(f'DCGM_FI_DEV_POWER_USAGE{{gpu="{int(row[0])}"}} {float(row[column])}\n' for row in rows)


def _power_column(header: list[str]) -> int:
    for column, name in enumerate(header):
        if name.startswith("power.draw") or name.endswith("socket_power"):
            return column
    raise ValueError(f"none of its columns is the power: {', '.join(header)}")


def main(vendor: str, host: str, port: str) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            body = sample(vendor).encode()
            self.send_response_only(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    try:
        sample(vendor)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        sys.exit(f"error: {QUERIES[vendor][0]} gives no power reading: {error}")
    HTTPServer((host, int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
