"""The load generator beside vLLM's Rust client and aiperf, against sse_server.c.

    python perf/bench_loadgen.py [job] [events] [prompts] [accuracy] [memory]

CPU is user + system time of a client's whole process tree. The peers are installed into .tools/ unless VLLM_RS and
AIPERF name them. BENCH_TOKENIZER names a tokenizer folder, BASELINE another srtslurm to compare with, and
BENCH_REPEATS the number of runs that each median is of.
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
REPEATS = int(os.environ.get("BENCH_REPEATS", 3))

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


def baseline():
    program = os.environ.get("BASELINE")
    return program and (lambda *load: (program, *ours(*load)[1:]))


def rust_client():
    install = ["pip", "install", "--no-deps", "--only-binary", ":all:", "--target", TOOLS / "vllm-rs", "vllm==0.36.0"]
    path = peer("VLLM_RS", TOOLS / "vllm-rs/vllm/vllm-rs", install)
    return path and (
        lambda url, isl, osl, concurrency, count: (
            *(path, "bench", "serve", "--backend", "vllm", "--base-url", url, "--model", "mock-model"),
            *("--tokenizer", TOKENIZER, "--dataset-name", "random", "--random-input-len", isl),
            *("--random-output-len", osl, "--num-prompts", count, "--max-concurrency", concurrency, "--ignore-eos"),
            *(
                "--disable-tqdm",
                "--percentile-metrics",
                "ttft,tpot,itl",
                "--save-result",
                "--result-filename",
                "results.json",
            ),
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
    for isl, osl, streams, target in ((8192, 1024, 256, 3), (8192, 1024, 2048, 10), (3000, 700, 1300, 10)):
        cpu = lambda client: measure(client, 200, 20, isl, osl, streams, streams)["cpu_s"]  # noqa: B023, E731
        mine, theirs, earlier = medians([ours, rust_client(), baseline()], cpu)
        label = f"whole job, {streams} x {isl} in, {osl} out"
        compare(label, mine, "Rust", theirs, "CPU s", target)
        if earlier:
            compare(label, mine, "the baseline", earlier, "CPU s", 1)


def events():
    if client := aiperf():
        measure(client, 1, 1, 8, 2, 1, 1)  # its first run compiles its modules
    for streams, longer, target in ((256, 1088, 1.3), (2048, 576, 4), (3100, 400, 4)):

        def thousands_per_cpu_s(client, streams=streams, longer=longer):
            itl_ms = max(20, streams / 100)  # the server has one thread
            short, long = (measure(client, 100, itl_ms, 32, osl, streams, streams) for osl in (64, longer))
            return (long["truth"]["events"] - short["truth"]["events"]) / (long["cpu_s"] - short["cpu_s"]) / 1000

        peers = {"Rust": (rust_client(), target), "the baseline": (baseline(), 1)}
        if streams == 256:
            peers["aiperf"] = (client, 6)
        mine, *others = medians([ours, *(peer for peer, _ in peers.values())], thousands_per_cpu_s)
        for (name, (_, wanted)), theirs in zip(peers.items(), others, strict=True):
            if theirs or name == "Rust":
                compare(
                    f"events at {streams} streams", mine, name, theirs, "k per CPU s", wanted, higher_is_better=True
                )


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
    for streams, itl_ms, osl in ((2048, 20, 256), (900, 12, 400)):
        for name, client in (("ours", ours), ("Rust", rust_client())):
            runs = [
                measure(client, 200, itl_ms, 1024, osl, streams, 2 * streams) for _ in range(REPEATS if client else 0)
            ]

            def error(key, runs=runs):
                return statistics.median(seen["result"][key] - seen["truth"][key] for seen in runs)

            if runs:
                statuses = ", ".join(seen["result"].get("status", "-") for seen in runs)
                print(
                    f"error at {streams} streams, {name} ({statuses}): "
                    f"mean TTFT {error('mean_ttft_ms'):+.1f} ms (target 5), "
                    f"mean TPOT {error('mean_tpot_ms') / itl_ms:+.2%} (0.5%), "
                    f"median ITL {error('median_itl_ms'):+.2f} ms and p99 {error('p99_itl_ms'):+.2f} ms (1)",
                    flush=True,
                )


def memory():
    core = max(os.sched_getaffinity(0))
    seen = measure(lambda *load: ("taskset", "-c", core, *ours(*load)), 1000, 125, 8192, 160, 16500, 16500)
    held, result = seen["truth"]["peak_concurrency"], seen["result"]
    outcome = f"{result['status']}, {result['client_busy']:.0%} busy, {seen['mb']:.0f} MB (target 250)"
    print(f"{held:,} streams at 8 tokens a second, on one core: {outcome}", flush=True)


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
