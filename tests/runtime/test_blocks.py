"""A worker stays within one block of nodes, or the point says that it did not."""

import random

import pytest

from srtslurm.jobs import segments
from srtslurm.runtime import agent, blocks


def groups_of(*widths):
    """Workers of these widths, side by side from node 0."""
    starts = [sum(widths[:index]) for index in range(len(widths))]
    return [frozenset(range(start, start + width)) for start, width in zip(starts, widths, strict=True) if width > 1]


@pytest.mark.parametrize(
    ("widths", "block_size", "segment"),
    [
        ((1,) * 17 + (1,), 18, 18),
        ((2, 8), 18, 10),
        ((4,) * 5, 18, 4),
        ((1,) * 8 + (16,), 18, None),
        ((2,) * 10 + (8, 8), 18, 18),
        ((1, 2), 2, None),
        ((4,), 2, None),
    ],
)
def test_the_segment_is_the_largest_that_splits_no_worker(widths, block_size, segment):
    assert segments.choose(sum(widths), groups_of(*widths), block_size) == segment


def test_whatever_blocks_slurm_gives_the_segments_no_worker_is_split():
    draw = random.Random(1)
    checked = 0
    for _ in range(500):
        widths = draw.choices((1, 1, 2, 4, 8), k=draw.randint(1, 12))
        groups = groups_of(*widths)
        nodes = range(sum(widths))
        if segment := segments.choose(len(nodes), groups, draw.choice((4, 9, 18))):
            names = [name for _ in nodes[::segment] for name in [draw.choice("abcdef")] * segment]
            draw.shuffle(names)
            order = blocks.arrange(nodes, groups, names)
            assert sorted(order) == list(nodes)
            assert all(len({names[order[node]] for node in group}) == 1 for group in groups)
            checked += 1
    assert checked > 100


def test_slurms_order_stands_if_it_splits_nothing():
    assert blocks.arrange(range(2, 6), [frozenset({3, 4})], "xxabbc") == [2, 3, 4, 5]
    assert blocks.arrange(range(2, 6), [frozenset({2, 3})], "xxabbc") == [3, 4, 2, 5]


@pytest.mark.parametrize(
    ("fabric", "block"),
    [(["a1-b2", "7"], "a1-b2.7"), (["00000000-0000", "0"], ""), (["[N/A]", "[N/A]"], "")],
)
def test_without_slurms_blocks_a_grace_node_is_known_by_its_nvlink_domain(monkeypatch, fabric, block):
    monkeypatch.delenv("SLURM_TOPOLOGY_ADDR_PATTERN", raising=False)
    monkeypatch.setattr(agent.os, "uname", lambda: type("Uname", (), {"machine": "aarch64"}))
    monkeypatch.setattr(agent, "nvidia_smi", lambda _: [fabric])
    assert agent.block() == block
