"""Reading files and expanding them into points."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from srtslurm.errors import UserError
from srtslurm.recipe.document import MAX_BYTES, parse, read
from srtslurm.recipe.edits import parse_set, parse_unset
from srtslurm.recipe.expand import expand

BUNDLE = """\
base: {name: b, a: {x: 1, tp-size: 2}, keep: [1, 2]}
zip_override_z:
  a: {x: [10, null, 30], one: [7], flat: 5}
  new: {deep: [null, 2, 3]}
  keep: [[9]]
override_o: {a: {tp_size: 4, x: null}}
override_named: {name: own}
"""


def points(text, selector="", sets=(), unsets=()):
    return list(expand(parse(text, "f.yaml"), selector, [*map(parse_set, sets), *map(parse_unset, unsets)]))


def test_overrides_come_first_and_base_is_left_out():
    places = [(point.name, point.group, point.zip_index) for point in points(BUNDLE)]
    assert places == [("own", "named", 0), ("b_o", "o", 0), ("b_z_0", "z", 0), ("b_z_1", "z", 1), ("b_z_2", "z", 2)]


def test_zip_broadcasts_and_null_deletes():
    first, second, _ = (point.data for point in points(BUNDLE, "zip_override_z"))
    assert first["a"] == {"x": 10, "tp-size": 2, "one": 7, "flat": 5}
    assert "x" not in second["a"]
    assert (first["new"], second["new"], first["keep"]) == ({}, {"deep": 2}, [9])


def test_an_override_replaces_a_flag_in_either_spelling():
    assert points(BUNDLE, "override_o")[0].data["a"] == {"tp-size": 4}


@pytest.mark.parametrize(
    ("selector", "names"),
    [
        ("base", ["b"]),
        ("zip_override_z[2]", ["b_z_2"]),
        ("z[0]", ["b_z_0"]),
        ("override_*", ["own", "b_o"]),
        ("*_?", ["b_o", "b_z_0", "b_z_1", "b_z_2"]),
    ],
)
def test_selectors(selector, names):
    assert [point.name for point in points(BUNDLE, selector)] == names


def test_set_wins_over_every_variant_and_keeps_their_names_apart():
    changed = points(
        BUNDLE, "z", sets=["a.x=8", "name=n", 'a."b.c"={"j": 1}', "keep[0]=[3]", "env.V=1.10"], unsets=["new"]
    )
    assert [point.name for point in changed] == ["n_z_0", "n_z_1", "n_z_2"]
    for point in changed:
        assert (point.data["a"]["x"], point.data["a"]["b.c"], point.data["keep"]) == (8, '{"j": 1}', [[3]])
        assert point.data["env"] == {"V": "1.10"}
        assert "new" not in point.data


def test_grid_placeholders_keep_their_type():
    text = (
        "name: g\nsweep: {n: [1, 2], on: [false], c: [[4, 8]]}\na: {n: '{n}', on: {on}, c: '{c}', t: 'x{n}-{c}-${n}'}"
    )
    first, second = points(text)
    assert first.data["a"] == {"n": 1, "on": False, "c": [4, 8], "t": "x1-4,8-${n}"}
    assert (second.name, second.zip_index) == ("g_n2_onFalse_c[4, 8]", 1)


def test_a_topology_list_gives_a_point_each():
    assert [(p.name, p.data["topology"]) for p in points("name: t\ntopology: [1p3d, 2p1d]")] == [
        ("t_1p3d", "1p3d"),
        ("t_2p1d", "2p1d"),
    ]


@pytest.mark.parametrize(
    ("text", "selector", "message"),
    [
        ("base: {a: 1}\noveride_a: {a: 2}", "", r"f.yaml:2: .*did you mean override_a"),
        (
            "base: {a: 1}\nzip_override_z:\n  a: [1, 2]\n  b: [1, 2]\n  c: [1, 2, 3]",
            "",
            r":5: .*c has 3 values but a has 2",
        ),
        ("base: {a: 1}\nzip_override_z: {a: []}", "", "0 values"),
        ("base: {a: 1}\nzip_override_z: {a: 1}", "", "no list to zip"),
        ("override_a: {a: 1}", "", "there is no base"),
        (BUNDLE, "zip_override_z[3]", "has no point 3"),
        (BUNDLE, "override_nmed", "did you mean override_named"),
        ("a: 1", "base", "no variant or point"),
        ("sweep: {a: []}", "", "at least one"),
        ("# nothing", "", "empty"),
        ("a:\n\tb: 1", "", r":2: .*not valid YAML"),
        ("a: 1\nb:2\nc: 3", "", r":2: .*space after the colon"),
        ("a: [1, 2\nb: 3", "", r":1: .*close the bracket"),
        ("a: 1\n  b: 2", "", r":2: .*indentation"),
        ("a: 1\nb: 2\noverride_a: {a: 2}", "", r"^[^\n]*there is no base[^\n]*$"),
        (BUNDLE, "[0:1]", "as dry-run shows"),
        ("a:\xa01\nb: 2", "", "no-break space"),
        ("a:\n\xa0\xa0b: 2", "", r":2: .*no-break space"),
        ("a: 1\n---\na: 2", "", r":3: .*second YAML document"),
        ("a: !!python/name:os.system x", "", "is not read"),
        ("a: &a [*a]", "", "no anchor"),
        ("a: <<secret:X>>", "", "reserved"),
        (b"a: caf\xe9\n", "", "UTF-8"),
        ("a: " + "[" * 99 + "]" * 99, "", "nesting is past the limit"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)),
            "",
            "aliases expand",
        ),
        ("sweep: {" + ", ".join(f"p{i}: [1, 2, 3, 4]" for i in range(30)) + "}", "", "over the limit"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_faulty_files_are_refused_with_line_and_cause(text, selector, message):
    with pytest.raises(UserError, match=message):
        points(text, selector)


def test_a_huge_file_is_refused_unread(tmp_path):
    (tmp_path / "big.yaml").write_text("#" * (MAX_BYTES + 1))
    with pytest.raises(UserError, match="over the limit"):
        read(str(tmp_path / "big.yaml"))


def test_variables_and_versions_stay_as_typed():
    data = parse("env: {A: off, B: 1.10, C: 007, D: True}\nversion: 1.10\nt: 4:00:00\nn: 010\nd: 2026-01-02", "f").data
    assert data == {
        "env": {"A": "off", "B": "1.10", "C": "007", "D": "True"},
        "version": "1.10",
        "t": "4:00:00",
        "n": 10,
        "d": "2026-01-02",
    }


_TEXT = st.text(st.characters(exclude_categories=("Cs", "Cc"), exclude_characters="<"))
_DATA = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**18), 10**18) | st.floats(allow_nan=False) | _TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(st.text("abc_-. :#", min_size=1), inner),
    max_leaves=12,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(_DATA)
def test_it_reads_what_pyyaml_writes(value):
    data = {"first": value, "again": value}  # the repeat becomes an alias
    assert parse(yaml.safe_dump(data), "f").data == data
