"""The code that a run carries to its compute nodes."""

import functools
import hashlib
import importlib.util
import io
import marshal
import zipfile
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

PACKAGE = Path(__file__).parent.parent
SHIPPED = (
    "__init__.py",
    "errors.py",
    "web.py",
    "cache/**/*.py",
    "runtime/**/*.py",
    "loadgen/**/*.py",
    "simulator/**/*.py",
    "evals/**/*.py",
    "rundir/**/*.py",
)
MAIN = b"""import runpy, sys
runpy.run_module("srtslurm." + sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


@functools.cache
def zipapp() -> bytes:
    """The archive. Its bytecode saves each process compiling it, and other Pythons fall back on the source."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = source_digest().encode()
        for name, source in _sources().items():
            # PEP 552's header. Flag 1 ties the bytecode to no time stamp.
            header = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + importlib.util.source_hash(source)
            archive.writestr(name, source)
            archive.writestr(name + "c", header + marshal.dumps(_compiled(name, source)))
    return buffer.getvalue()


def _compiled(name: str, source: bytes) -> CodeType:
    """Python's own cache has the code, unless this is a module that it has never seen, and is ten times as quick."""
    if name == "__main__.py":
        return compile(source, f"srtslurm.pyz/{name}", "exec", dont_inherit=True)
    code = SourceFileLoader(name, str(PACKAGE.parent / name)).get_code(name)
    assert code
    return _relocated(code, f"srtslurm.pyz/{name}")


def _relocated(code: CodeType, file: str) -> CodeType:
    """Tracebacks must not quote the installed file, which an upgrade may have changed."""
    constants = tuple(_relocated(each, file) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=file, co_consts=constants)


def source_digest() -> str:
    return hashlib.sha256(b"\0".join(_sources().values())).hexdigest()[:16]


def digest_of(path: Path) -> str | None:
    """The source digest of an archive that was written earlier, if it can be read."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment.decode(errors="replace")
    except (OSError, zipfile.BadZipFile):
        return None


@functools.cache
def _sources() -> dict[str, bytes]:
    sources = {"__main__.py": MAIN}
    for pattern in SHIPPED:
        for path in sorted(PACKAGE.glob(pattern)):
            sources[str(path.relative_to(PACKAGE.parent))] = path.read_bytes()
    return sources
