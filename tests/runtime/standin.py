"""What the tests' steps run: `serve PORT`, a server that misbehaves on request, or `measure NAME C...`, a benchmark."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path


def serve(port):
    time.sleep(float(os.environ.get("LOAD_S", 0)))

    def stop(*_):
        print("stopped politely", flush=True)
        sys.exit(0)

    signal.signal(signal.SIGTERM, signal.SIG_IGN if "STUBBORN" in os.environ else stop)
    answers, count = json.loads(os.environ.get("ANSWERS", "{}")), 0
    with socket.create_server((os.environ["HOST"], int(port))) as listener:
        print(f"pid {os.getpid()} has 1,024 tokens", flush=True)
        while True:
            with listener.accept()[0] as connection:
                words = connection.recv(65536).decode().split()
                if not words:
                    continue
                count += 1
                if words[1] not in ("/health", "/metrics"):
                    print("asked", *words[:2], flush=True)
                metrics = f'# HELP load x\nload{{a="x y"}} 2\nload{{a="z"}} 3 17\nloaded 100\nrequests {count}\n'
                if words[1] == "/metrics":
                    time.sleep(float(os.environ.get("PAGE_S", 0)))
                if "COUNTERS" in os.environ:
                    metrics += Path(os.environ["COUNTERS"]).read_text()
                status, body = answers.get(words[1], (200, metrics))
                if words[0] == "POST" and os.environ.get("KEY", words[0]) not in words:
                    status, body = 401, ""
                body = (body if isinstance(body, str) else json.dumps(body)).encode()
                head = f"HTTP/1.1 {status} X\r\nTransfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n"
                connection.sendall(head.encode() + body + b"\r\n0\r\n\r\n")


def tell(message, **fields):
    if descriptor := os.environ.get("SRTSLURM_CONTROL_FD"):
        os.write(int(descriptor), f"::srtslurm:: {json.dumps({'message': message, **fields})}\n".encode())
        if message != "fresh-servers":
            sys.stdin.readline()


def measure(name, *concurrencies):
    """A measurement lasts while the file hold-C is in the point's folder."""
    point = Path(os.environ["POINT"])
    folder = point / "logs" / name
    concurrencies = list(map(int, concurrencies))
    if path := os.environ.get("SRTSLURM_ASSIGNMENT"):
        assignment = json.loads(Path(path).read_text())
        earlier = [json.loads(Path(each).read_text())["max_concurrency"] for each in assignment["earlier_results"]]
        concurrencies = assignment["concurrencies"] or [each for each in concurrencies if each not in earlier]
    sys.stdin.readline()
    folder.mkdir(exist_ok=True)
    for concurrency in concurrencies:
        tell("phase", phase="warmup", concurrency=concurrency)
        tell("phase", phase="measure", concurrency=concurrency)
        print("measuring at", concurrency, flush=True)
        time.sleep(0.1)
        while (point / f"hold-{concurrency}").exists():
            time.sleep(0.02)
        result = folder / f"results_concurrency_{concurrency}.json"
        requests = folder / f"requests_concurrency_{concurrency}.parquet"
        requests.touch()
        result.write_text(json.dumps({"max_concurrency": concurrency, "status": "ok", "time": time.time()}))
        files = {"results": [str(result)], "attachments": [str(requests)]}
        tell("measured", concurrency=concurrency, status="ok", requests=5, cached_share=0.25, **files)
        tell("phase", phase="idle", concurrency=concurrency)
        if "FRESH" in os.environ and concurrency != concurrencies[-1]:
            tell("fresh-servers")
            return


if __name__ == "__main__":
    {"serve": serve, "measure": measure}[sys.argv[1]](*sys.argv[2:])
