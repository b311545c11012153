"""Tables and paragraphs that fit a terminal, or go into Markdown."""

import re
from collections.abc import Sequence

from srtslurm.report.words import elide
from srtslurm.text import inert, table

Columns = dict[str, list[str]]  # each title to its cells

METRIC_TITLES = {
    "tput_per_gpu": "tok/s/GPU",
    "output_throughput": "out tok/s",
    "interactivity": "tok/s/user",
    "p90_e2e_interactivity": "p90 e2e tok/s/user",
    "median_ttft_ms": "TTFT ms",
    "median_tpot_ms": "TPOT ms",
    "request_goodput": "good req/s",
    "cache_hit_rate": "cache hits",
    "predicted_cache_hit_rate": "predicted",
    "accuracy_score": "accuracy",
}
_GAP = 2
_READABLE_NAME = 24  # characters; spare columns are dropped rather than cut a name shorter
_SHORTEST_NAME = 12
_MARKUP = re.compile(r"[\\`*\[\]<>|~&!#$]|(?<![^\W_])_|_(?![^\W_])")


def wrap(text: str, width: int, indent: str = "") -> str:
    """A paragraph whose later lines are indented twice. textwrap takes seconds over a large sweep's."""
    rest = inert(text).strip()
    lines = []
    prefix = indent
    while len(prefix) + len(rest) > width:
        cut = rest.rfind(" ", 0, width - len(prefix) + 1)
        if cut < 0 and (cut := rest.find(" ")) < 0:  # a long word, such as a path, stays whole
            break
        lines.append(prefix + rest[:cut].rstrip())
        rest = rest[cut:].lstrip()
        prefix = indent + indent
    return "\n".join([*lines, prefix + rest])


def grid(columns: Columns, left: Sequence[str], spare: Sequence[str], width: int) -> str:
    """A table without its empty columns. To fit, the spare columns go first, and then the middle of the first one."""
    cells = {
        title: [title, *values] for title, values in columns.items() if any(value not in ("-", "") for value in values)
    }
    sizes = {title: max(map(len, values)) for title, values in cells.items()}
    first = next(iter(cells))

    def excess() -> int:
        return max(0, sum(sizes.values()) + _GAP * (len(sizes) - 1) - width)

    for title in spare:
        if excess() > max(0, sizes[first] - _READABLE_NAME):
            sizes.pop(title, None)
    room = max(_SHORTEST_NAME, sizes[first] - excess())
    cells[first] = [elide(text, room) for text in cells[first]]
    right = [number for number, title in enumerate(sizes) if title not in left]
    return table(zip(*(cells[title] for title in sizes), strict=True), right)


def escape_markdown(text: object) -> str:
    """Markdown would otherwise take a name for markup, a link or a mention."""
    return _MARKUP.sub(r"\\\g<0>", inert(text)).replace("@", "@\u200b")


def markdown_table(columns: Columns, left: Sequence[str]) -> str:
    lines = [
        "| " + " | ".join(columns) + " |",
        "|" + "|".join("---" if title in left else "--:" for title in columns) + "|",
    ]
    for cells in zip(*columns.values(), strict=True):
        lines.append("| " + " | ".join(map(escape_markdown, cells)) + " |")
    return "\n".join(lines)
