"""The code that a run carries to its compute nodes."""

import functools
import hashlib
import importlib.util
import io
import marshal
import zipfile
from pathlib import Path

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
            code = compile(source, f"srtslurm.pyz/{name}", "exec", dont_inherit=True)
            archive.writestr(name, source)
            archive.writestr(name + "c", header + marshal.dumps(code))
    return buffer.getvalue()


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
