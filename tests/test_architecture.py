"""The rules that keep the parts apart."""

import ast
import collections
import sys

import pytest

from srtslurm.benchmarks import BENCHMARKS
from srtslurm.engines import ENGINES
from srtslurm.frontends import FRONTENDS
from tests.conftest import ROOT

CARRIED = ["errors", "rundir", "web", "cache", "runtime", "loadgen", "simulator", "evals"]  # by a run, in its zipapp
# A package may import only those before it, so those that a run carries need no others.
ORDER = [
    *CARRIED,
    *(
        "text",
        "fields",
        "registry",
        "engines",
        "frontends",
        "benchmarks",
        "tuning",
        "recipe",
        "site",
        "planning",
        "sweep",
    ),
    *("convert", "jobs", "results", "report", "tuner", "api", "cli"),
]
SOURCES = {
    path.relative_to(ROOT / "srtslurm"): ast.parse(path.read_bytes()) for path in (ROOT / "srtslurm").rglob("*.py")
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def within(*packages):
    return [(path, tree) for path, tree in SOURCES.items() if path.parts[0].removesuffix(".py") in packages]


@pytest.mark.parametrize("package", ORDER)
def test_imports_flow_one_way(package):
    allowed = {*ORDER[: ORDER.index(package) + 1], "__version__"}
    for path, tree in within(package):
        ours = {name.split(".")[1] for name in imports(tree) if name.startswith("srtslurm.")}
        assert ours <= allowed, path


def test_every_package_has_its_place():
    assert {path.parts[0].removesuffix(".py") for path in SOURCES} == {*ORDER, "__init__"}


def test_the_supervisor_needs_only_the_standard_library():
    for path, tree in within("rundir", "cache", "runtime", "errors", "web"):
        needed = set(imports(tree)) - {"typing_extensions.dataclass_transform"}  # only the type checker imports that
        assert {name.partition(".")[0] for name in needed} <= {*sys.stdlib_module_names, "srtslurm"}, path


def test_planning_has_no_way_to_read_the_world():
    for path, tree in within("planning", "tuning", "engines", "frontends", "benchmarks"):
        roots = {name.partition(".")[0] for name in imports(tree)}
        assert not roots & {"os", "time", "datetime", "random", "socket", "subprocess", "shutil", "uuid"}, path


def test_only_an_engine_compares_its_name():
    # These two read srt-slurm's names for a frontend and for tokenizer classes, which have engines' names in them.
    for path, tree in SOURCES.items():
        for node in (
            ast.walk(tree) if path.parts[0] != "engines" and path.name not in ("schema1.py", "export.py") else ()
        ):
            if isinstance(node, ast.Compare | ast.MatchValue):
                names = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
                assert not names & ENGINES.keys(), f"{path}:{node.lineno}"


def test_no_class_name_has_two_meanings():
    homes = collections.defaultdict(list)
    for path, tree in SOURCES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(str(path))
    assert not {name: paths for name, paths in homes.items() if len(paths) > 1}


def test_only_the_command_line_prints_on_the_login_node():
    for path, tree in within(*ORDER[ORDER.index("fields") : ORDER.index("cli")]):
        calls = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
        assert not calls & {"print", "sys.stdout.write", "sys.stderr.write"}, path


@pytest.mark.parametrize("registry", [ENGINES, FRONTENDS, BENCHMARKS])
def test_each_type_is_listed_under_its_own_name(registry):
    assert [model.default().type for model in registry.values()] == list(registry)
