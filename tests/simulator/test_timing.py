"""The timing model, driven on a virtual clock so that nothing here depends on how busy the machine is."""

import heapq
import itertools
import random
import statistics
from types import SimpleNamespace

import pytest

from srtslurm.simulator import scheduler
from srtslurm.simulator.load import shorten
from srtslurm.simulator.scheduler import DecodeScheduler, Generation, PrefillScheduler, TimingModel


class Clock:
    """Stands in for the time and the event loop. Each timer fires up to `lateness_s` late."""

    def __init__(self):
        self.now, self.lateness_s, self.timers = 1000.0, 0, []
        self.order, self.random = itertools.count(), random.Random(0)

    def call_later(self, delay, callback):
        due = self.now + delay + self.random.uniform(0, self.lateness_s)
        heapq.heappush(self.timers, (due, next(self.order), callback))

    def run(self):
        while self.timers:
            self.now, _, callback = heapq.heappop(self.timers)
            callback()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(time=lambda: clock.now))
    monkeypatch.setattr(scheduler, "asyncio", SimpleNamespace(get_running_loop=lambda: clock))
    return clock


def timing(role, gpus=4, max_batch=256, **more):
    return TimingModel(role, gpus, max_batch, **{"graph_max": max_batch, **more})


def submit(clock, worker, prompt_tokens=100, max_tokens=10):
    """Returns the generation, and a list that will hold (tokens, seconds from now) for each chunk."""
    chunks, start = [], clock.now
    generation = Generation(prompt_tokens, max_tokens, start, lambda tokens, at: chunks.append((tokens, at - start)))
    worker.submit(generation)
    return generation, chunks


def test_a_decode_worker_alone_waits_for_no_handoff(clock):
    _, usual = submit(clock, DecodeScheduler(timing("decode")))
    _, alone = submit(clock, DecodeScheduler(timing("decode", handoff_s=0)))
    clock.run()
    assert usual[0][1] - alone[0][1] == pytest.approx(scheduler.HANDOFF_S)


def closed_loop(clock, prefills, decodes, decode_gpus, max_batch, concurrency, isl=8192, osl=1024):
    load = shorten(isl, osl, [concurrency])
    prefill = [PrefillScheduler(timing("prefill", seed=n)) for n in range(prefills)]
    decode = [DecodeScheduler(timing("decode", decode_gpus, max_batch, stream_interval=30)) for _ in range(decodes)]
    next_prefill, total, start = itertools.cycle(prefill), int(load.num_prompts_mult * concurrency), clock.now
    in_flight, unsent, tpots = dict.fromkeys(decode, 0), iter(range(total)), []

    def hand_over(_, at):
        worker, first = min(decode, key=in_flight.get), []
        in_flight[worker] += 1

        def emit(tokens, at):
            first.append(at)
            if tokens == load.osl:
                in_flight[worker] -= 1
                tpots.append((at - first[0]) / (tokens - 1))
                clock.call_later(0, send)

        worker.submit(Generation(load.isl, load.osl, at, emit))

    def send():
        if next(unsent, None) is not None:
            next(next_prefill).submit(Generation(load.isl, 1, clock.now, hand_over))

    for _ in range(concurrency):
        send()
    clock.run()
    assert len(tpots) == total
    seconds = clock.now - start
    return SimpleNamespace(
        per_gpu=total * (load.isl + load.osl) / seconds / (4 * prefills + decode_gpus * decodes),
        per_user=1 / statistics.median(tpots),
        prefill_load=prefill[0].busy_s / seconds,
        decode_load=decode[0].busy_s / seconds,
    )


def test_the_flagship_points_trade_throughput_for_interactivity(clock):
    low_latency = [(1, 17, 4, 1, 12), (1, 15, 4, 16, 16), (1, 9, 4, 32, 32), (1, 5, 4, 64, 64), (1, 3, 4, 128, 128)]
    high_throughput = [(5, 1, 32, 4096, 2048), (7, 1, 32, 4096, 3072), (10, 1, 32, 4096, 4096)]
    points = [closed_loop(clock, *point) for point in low_latency + high_throughput]
    for left, right in itertools.pairwise(points):
        assert left.per_gpu < right.per_gpu
        assert left.per_user > right.per_user * 0.99
    assert points[0].per_user > 3 * points[-1].per_user


def test_the_busier_role_is_the_one_worth_adding_to(clock):
    prefill_bound = closed_loop(clock, 1, 4, 4, 64, 256)
    assert prefill_bound.prefill_load > 0.85 > 0.4 > prefill_bound.decode_load
    assert closed_loop(clock, 2, 3, 4, 64, 256).per_gpu > 1.3 * prefill_bound.per_gpu
    decode_bound = closed_loop(clock, 4, 1, 4, 64, 256)
    assert decode_bound.decode_load > 0.85 > 0.4 > decode_bound.prefill_load
    assert closed_loop(clock, 3, 2, 4, 64, 256).per_gpu > 1.3 * decode_bound.per_gpu


def test_prefill_queues_and_follows_tokens_gpus_scale_and_speed(clock):
    def times(tokens, **settings):
        worker = PrefillScheduler(timing("prefill", **settings))
        generations = [submit(clock, worker, tokens) for _ in range(3)]
        assert len(worker.waiting) == 2
        clock.run()
        return [chunks[0][1] for _, chunks in generations]

    base = times(4000)
    assert base == pytest.approx([0.1, 0.2, 0.3], rel=0.02)
    assert times(8000, gpus=8) == pytest.approx(base)
    assert times(8000, speed=2) == pytest.approx(base)


def test_steps_slow_with_the_batch_and_past_the_graph_maximum():
    worker = timing("decode", graph_max=64)
    assert worker.step_s(1) < worker.step_s(63) < worker.step_s(64) < worker.step_s(65) / 1.4


def test_a_request_past_the_batch_cap_waits_for_a_slot(clock):
    worker = DecodeScheduler(timing("decode", max_batch=2))
    first, second, third = (submit(clock, worker)[1] for _ in range(3))
    clock.run()
    assert first == second
    assert third[0][1] > first[-1][1]


def test_an_aggregated_worker_stalls_its_streams_for_a_new_prompt(clock):
    worker = DecodeScheduler(timing("agg"))
    _, chunks = submit(clock, worker, max_tokens=50)
    clock.call_later(0.1, lambda: submit(clock, worker, prompt_tokens=8000))
    clock.run()
    assert max(b[1] - a[1] for a, b in itertools.pairwise(chunks)) == pytest.approx(0.208, rel=0.05)


def test_late_timers_do_not_move_the_model_clock(clock):
    def run():
        worker = DecodeScheduler(timing("decode", max_batch=4))
        generations = [submit(clock, worker, max_tokens=20 + n) for n in range(12)]
        clock.run()
        return [at for _, chunks in generations for _, at in chunks]

    on_time = run()
    clock.lateness_s = 0.1
    assert run() == pytest.approx(on_time)


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_in_full_and_the_engine_empties(clock, seed):
    draw, clock.lateness_s = random.Random(seed), 0.03
    interval = draw.choice([1, 3, 30])
    worker = DecodeScheduler(
        timing(draw.choice(["agg", "decode"]), max_batch=draw.randint(1, 9), stream_interval=interval)
    )
    generations = []

    def arrive():
        generations.append(submit(clock, worker, draw.randint(0, 3000), draw.randint(1, 70)))
        if draw.random() < 0.2:
            clock.call_later(
                draw.random(), lambda generation=generations[-1][0]: setattr(generation, "cancelled", True)
            )

    for _ in range(40):
        clock.call_later(draw.uniform(0, 8), arrive)
    clock.run()
    for generation, chunks in generations:
        expected = [*range(1, generation.max_tokens, interval), generation.max_tokens]
        assert [tokens for tokens, _ in chunks] == expected[: len(chunks) if generation.cancelled else None]
    assert (worker.running, worker.kv_tokens, worker.active, len(worker.due)) == (0, 0, False, 0)


def test_shortening_keeps_the_ratio_and_keeps_shapes_apart():
    shapes = [(1024, 1024), (8192, 1024), (1024, 8192), (2048, 2048), (131072, 1024), (128, 128)]
    short = [shorten(isl, osl, [64]) for isl, osl in shapes]
    assert len({(load.isl, load.osl) for load in short}) == len(shapes)
    for (isl, osl), load in zip(shapes, short, strict=True):
        assert load.osl < 100
        assert load.isl / load.osl == pytest.approx(isl / osl, rel=0.05)


@pytest.mark.parametrize(("isl", "osl"), [(1, 1), (64, 16), (8192, 1), (2, 5)])
def test_shortening_neither_lengthens_nor_empties(isl, osl):
    load = shorten(isl, osl, [1, 100_000])
    assert 1 <= load.isl <= isl
    assert min(osl, 2) <= load.osl <= osl
