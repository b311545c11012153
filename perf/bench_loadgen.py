"""The load generator beside vLLM's Rust client and aiperf, against sse_server.c.

    python perf/bench_loadgen.py [job] [events] [prompts] [accuracy] [memory]

CPU is user + system time of a client's whole process tree. The peers are installed into .tools/ unless VLLM_RS and
AIPERF name them. BENCH_TOKENIZER names a tokenizer folder.
"""

import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
BIN = Path(sys.executable).parent
TOKENIZER = os.environ.get("BENCH_TOKENIZER", str(TOOLS / "tokenizer"))
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "PYTHONDONTWRITEBYTECODE": ""}
REPEATS = 3

PREPARE = """
import sys
from srtslurm.loadgen import endpoint, prompts, spec
load = spec.Load("http://localhost", "m", "", 8192, 1, [1], tokenizer=sys.argv[1], range_ratio=1, chat_template=False)
batch = prompts.prepare(load, prompts.generator()).batch(40960, prompts.generator(1))
request = endpoint.CompletionsEndpoint(load).request
assert sum(len(request(batch.text(i), 1)) for i in range(len(batch))) > 40960 * 8192
"""


def peer(variable, path, *installs):
    path = Path(os.environ.get(variable, path))
    for install in installs if variable not in os.environ and not path.exists() else ():
        subprocess.run([BIN / "uv", "--quiet", *install], check=False)
    if not path.exists():
        print(f"{path} is missing, so there is no comparison with it")
    return path if path.exists() else None


def ours(url, isl, osl, concurrency, count):
    return (
        *(BIN / "srtslurm", "bench", "--url", url, "--model", "mock-model", "--tokenizer", TOKENIZER, "--isl", isl),
        *("--osl", osl, "--concurrency", concurrency, "--num-prompts", count, "--warmup", 0, "--range-ratio", 1),
        *("--no-chat-template", "--skip-length-check", "--output", "."),  # sse_server has no tokenizer to check by
    )


def rust_client():
    install = ["pip", "install", "--no-deps", "--only-binary", ":all:", "--target", TOOLS / "vllm-rs", "vllm==0.36.0"]
    path = peer("VLLM_RS", TOOLS / "vllm-rs/vllm/vllm-rs", install)
    return path and (
        lambda url, isl, osl, concurrency, count: (
            *(path, "bench", "serve", "--backend", "vllm", "--base-url", url, "--model", "mock-model"),
            *("--tokenizer", TOKENIZER, "--dataset-name", "random", "--random-input-len", isl),
            *("--random-output-len", osl, "--num-prompts", count, "--max-concurrency", concurrency, "--ignore-eos"),
            *("--disable-tqdm", "--save-result", "--result-filename", "results.json"),
        )
    )


def aiperf():
    venv = TOOLS / "aiperf"
    path = peer("AIPERF", venv / "bin/aiperf", ["venv", venv], ["pip", "install", "-p", venv, "aiperf==0.13.0"])
    return path and (
        lambda url, isl, osl, concurrency, count: (
            *(path, "profile", "--url", url, "--model", "mock-model", "--tokenizer", TOKENIZER, "--streaming"),
            *("--endpoint-type", "completions", "--isl", isl, "--osl", osl, "--concurrency", concurrency),
            *("--request-count", count, "--ui-type", "none", "--no-gpu-telemetry", "--no-server-metrics"),
        )
    )


def tree(pid):
    with contextlib.suppress(OSError):
        yield pid
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                yield from tree(child)


def resident_mb(pid):
    """Pages that processes share are counted once for each, so this errs high."""
    pages = 0
    for member in tree(pid):
        with contextlib.suppress(OSError):
            pages += int(Path(f"/proc/{member}/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 1e6


def tree_cpu_s():
    """Of this script's ended descendants. main() makes it their reaper, so that orphans count too."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(argv, spare=None):
    """CPU seconds, peak MB, and the result file if there is one. `spare` is a child to leave running."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        before, peak = tree_cpu_s(), 0
        client = subprocess.Popen(list(map(str, argv)), cwd=folder, env=os.environ | QUIET, stdout=log, stderr=log)
        while client.poll() is None:
            peak = max(peak, resident_mb(client.pid))
            time.sleep(0.1)
        for orphan in set(map(int, tree(os.getpid()))) - {os.getpid(), spare}:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(orphan, 0)
        results = [json.loads(path.read_text()) for path in Path(folder).glob("results*.json")]
        if client.returncode and not results:
            sys.exit(f"{argv[0]} failed:\n{Path(log.name).read_text()[-2000:]}")
        return {"cpu_s": tree_cpu_s() - before, "mb": peak, "result": results[0] if results else {}}


def measure(client, ttft_ms, itl_ms, isl, osl, concurrency, count):
    """One run against a fresh server, with the server's own account of it as `truth`."""
    argv = [TOOLS / "sse_server", "0", str(ttft_ms), str(itl_ms), "900"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = "http://" + server.stdout.readline().split()[-1]
            seen = run(client(url, isl, osl, concurrency, count), spare=server.pid)
            truth = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url + "/stats"))
        finally:
            server.kill()
    if truth["requests"] < count:
        sys.exit(f"the server completed only {truth['requests']} of {count} requests")
    return seen | {"truth": truth}


def medians(clients, figure, repeats=REPEATS):
    """Clients take turns, so that a busy spell falls on all of them."""
    rounds = [[figure(client) if client else None for client in clients] for _ in range(repeats)]
    return [None if None in values else statistics.median(values) for values in zip(*rounds, strict=True)]


def compare(label, mine, name, theirs, unit, target, higher_is_better=False):
    line = f"{label}: ours {mine:,.2f} {unit}"
    if theirs is not None:
        ratio = mine / theirs if higher_is_better else theirs / mine
        line += f", {name} {theirs:,.2f}: {ratio:.1f}x (target {target}x{'' if ratio >= target else ', MISSED'})"
    print(line, flush=True)


def job():
    for isl, osl, streams in ((8192, 1024, 256), (3000, 400, 700)):
        cpu = lambda client: measure(client, 200, 10, isl, osl, streams, streams)["cpu_s"]  # noqa: B023, E731
        mine, theirs = medians([ours, rust_client()], cpu)
        compare(f"whole job, {streams} x {isl} in, {osl} out", mine, "Rust", theirs, "CPU s", 2)


def events():
    def thousands_per_cpu_s(client):
        short, long = (measure(client, 100, 20, 32, osl, 256, 256) for osl in (64, 1088))
        return (long["truth"]["events"] - short["truth"]["events"]) / (long["cpu_s"] - short["cpu_s"]) / 1000

    if client := aiperf():
        measure(client, 1, 1, 8, 2, 1, 1)  # its first run compiles its modules
    mine, rust, python = medians([ours, rust_client(), client], thousands_per_cpu_s, repeats=5)
    compare("events", mine, "Rust", rust, "k per CPU s", 1.5, higher_is_better=True)
    compare("events", mine, "aiperf", python, "k per CPU s", 6, higher_is_better=True)


def prompts():
    def scaled(client):
        few, many = (measure(client, 0, 0, 8192, 1, 16, count)["cpu_s"] for count in (16, 528))
        return few + (many - few) * (40960 - 16) / 512

    (rust,) = medians([rust_client()], scaled, repeats=1)
    made = statistics.median(run([sys.executable, "-c", PREPARE, TOKENIZER])["cpu_s"] for _ in range(REPEATS))
    compare("40,960 prompts of 8,192 tokens, made", made, "Rust (scaled from 512)", rust, "CPU s", 50)
    sent = measure(ours, 20, 0, 8192, 1, 64, 40960)["cpu_s"]
    compare("the same, made and sent", sent, "Rust (scaled from 512)", rust, "CPU s", 50)


def accuracy():
    for name, client in (("ours", ours), ("Rust", rust_client())):
        runs = [measure(client, 200, 20, 1024, 128, 2048, 4096) for _ in range(REPEATS if client else 0)]
        ttft = [seen["result"]["mean_ttft_ms"] - seen["truth"]["mean_ttft_ms"] for seen in runs]
        tpot = [seen["result"]["mean_tpot_ms"] / seen["truth"]["mean_tpot_ms"] - 1 for seen in runs]
        if runs:
            errors = f"TTFT {statistics.median(ttft):+.1f} ms (target 10), TPOT {statistics.median(tpot):+.2%} (1%)"
            print(f"error of the mean at 2,048 streams, {name}: {errors}", flush=True)


def memory():
    seen = measure(ours, 5000, 250, 8192, 40, 16500, 16500)
    held, status = seen["truth"]["peak_concurrency"], seen["result"]["status"]
    print(f"{held:,} streams held ({status}): {seen['mb']:.0f} MB (target 250)", flush=True)


def main():
    import ctypes

    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    TOOLS.mkdir(exist_ok=True)
    subprocess.run(["cc", "-O2", "-o", TOOLS / "sse_server", ROOT / "perf/sse_server.c"], check=True)
    if "BENCH_TOKENIZER" not in os.environ:
        subprocess.run(["make", "--silent", "-C", ROOT, ".tools/tokenizer"], check=True)
    parts = {part.__name__: part for part in (job, events, prompts, accuracy, memory)}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
