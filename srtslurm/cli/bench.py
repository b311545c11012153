"""`srtslurm bench`: the load generator, against any server."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from srtslurm.errors import UserError
from srtslurm.loadgen import own_process
from srtslurm.loadgen.spec import Load, check_load
from srtslurm.rundir.status import Status
from srtslurm.text import parse_concurrencies


def bench(
    url: Annotated[str, Option(help="The server, such as http://localhost:8000.")],
    model: Annotated[str, Option(help="The name that it serves the model under.")],
    concurrency: Annotated[str, Option(metavar="N[,N...]", help="Requests in flight. With --slo, the upper bound.")],
    tokenizer: Annotated[str | None, Option(help="A folder or a hub name. [default: the model's name]")] = None,
    isl: Annotated[int | None, Option(help="The longest prompt, in tokens.")] = None,
    osl: Annotated[int | None, Option(help="The longest answer, in tokens.")] = None,
    num_prompts: Annotated[int | None, Option(help="Requests to measure. [default: 10 x concurrency]")] = None,
    warmup: Annotated[int | None, Option(help="Requests to send first. [default: 2 x concurrency]")] = None,
    range_ratio: Annotated[float, Option(help="The shortest length, as a share of the longest.")] = 0.8,
    request_rate: Annotated[float | None, Option(help="Poisson arrivals per second. [default: no limit]")] = None,
    chat: Annotated[bool, Option("--chat", help="Use /v1/chat/completions.")] = False,
    no_chat_template: Annotated[bool, Option("--no-chat-template", help="Send prompts bare.")] = False,
    skip_length_check: Annotated[bool, Option("--skip-length-check", help="Ignore the server's count.")] = False,
    dataset: Annotated[Path | None, Option(help="A file of prompts, in place of random ones.")] = None,
    prefix_ratio: Annotated[float, Option(help="The share of each prompt that all have in common.")] = 0,
    seed: Annotated[int | None, Option(help="Send a recorded run's prompts again.")] = None,
    slo: Annotated[
        list[str] | None, Option(metavar="METRIC=LIMIT", help="Search for the highest concurrency within. Repeatable.")
    ] = None,
    capacity: Annotated[int | None, Option(min=1, help="The server's batch cap, as a hint for --slo.")] = None,
    steady: Annotated[float | None, Option(metavar="SHARE", help="Stop once throughput is known this well.")] = None,
    steady_metric: Annotated[list[str] | None, Option(help="A latency that must be known too. Repeatable.")] = None,
    reuse_connections: Annotated[bool, Option("--reuse-connections", help="Keep connections open.")] = False,
    stall_timeout: Annotated[float, Option(help="Give up after this many seconds without any token.")] = Load.stall_s,
    processes: Annotated[int | None, Option(help="[default: sized to the load and the cores]")] = None,
    output: Annotated[Path | None, Option(help="The folder for results. [default: bench-DATE-TIME]")] = None,
) -> None:
    """Measure an OpenAI-compatible server. Its API key, if any, is read from OPENAI_API_KEY.

    \b
    srtslurm bench --url http://localhost:8000 --model Qwen/Qwen3-8B --isl 1024 --osl 128 --concurrency 8,64
    srtslurm bench ... --concurrency 1024 --slo p99_ttft_ms=2000 --slo interactivity=40
    """
    if dataset is None and (isl is None or osl is None):
        raise typer.BadParameter("give --isl and --osl, or --dataset")
    load = Load(
        url=url,
        model=model,
        output=str(output or time.strftime("bench-%Y%m%d-%H%M%S")),
        isl=isl or 0,
        osl=osl or 0,
        concurrencies=_concurrencies(concurrency),
        tokenizer=tokenizer or model,
        endpoint="/v1/chat/completions" if chat else Load.endpoint,
        request_rate=request_rate,
        range_ratio=range_ratio,
        num_prompts=num_prompts,
        num_warmup=warmup,
        chat_template=not no_chat_template,
        length_check=not skip_length_check,
        reuse_connections=reuse_connections,
        dataset_path=str(dataset) if dataset else None,
        prefix_ratio=prefix_ratio,
        seed=seed,
        slo=_limits(slo or []),
        capacity=capacity,
        steady_tolerance=steady,
        steady_metrics=steady_metric or [],
        stall_s=stall_timeout,
        processes=processes,
    )
    try:
        check_load(load)
    except UserError as error:
        raise typer.BadParameter(str(error)) from None
    own_process()
    if not _measure(load):
        raise typer.Exit(1)


def _concurrencies(text: str) -> list[int]:
    try:
        return list(parse_concurrencies(text))
    except ValueError as error:
        raise typer.BadParameter(f"--concurrency: {error}") from None


def _limits(settings: list[str]) -> dict[str, float]:
    limits = {}
    for setting in (part for option in settings for part in option.split(",")):
        name, _, limit = (part.strip() for part in setting.partition("="))
        if name in limits:
            raise typer.BadParameter(f"--slo limits {name} twice")
        try:
            limits[name] = float(limit)
        except ValueError:
            raise typer.BadParameter(f"--slo takes METRIC=LIMIT, such as p99_ttft_ms=2000, not {setting}") from None
    return limits


def _measure(load: Load) -> bool:
    from srtslurm.cli.bench_display import BenchDisplay
    from srtslurm.loadgen import search
    from srtslurm.loadgen.session import Session

    results = Session(load, BenchDisplay()).run()
    if load.slo:
        print(search.conclusion(results, load.slo))
    elif skipped := [str(concurrency) for concurrency in load.concurrencies if concurrency not in results]:
        print(f"not measured, as they would fail too: concurrency {', '.join(skipped)}", file=sys.stderr)
    print(f"results are in {load.output}", file=sys.stderr)
    if load.slo and search.answer(results, load.slo) is None:
        return False
    return all(result["status"] == Status.OK for result in results.values())


COMMANDS = [bench]
