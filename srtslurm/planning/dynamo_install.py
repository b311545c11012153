"""Dynamo's wheels are downloaded or built once, into the site's cache, and each node then installs them from there."""

import functools

from srtslurm.cache.entries import digest
from srtslurm.engines.dynamo import Dynamo, DynamoSource
from srtslurm.planning.context import Context
from srtslurm.rundir import tokens
from srtslurm.rundir.records import revised
from srtslurm.rundir.steps import Container, Step

_PIP = "python3 -m pip install --break-system-packages --quiet"
_VENDOR_INDEX = "--extra-index-url=https://pypi.nvidia.com"  # pre-releases are only there
_STAGED = "--no-index --find-links=/configs/wheels"  # wheels that are staged there need no network at all

# Keeps in $wheels only what the image lacks, of the arguments and all that they depend on.
_DOWNLOAD = f"""\
download() {{
    report=$(mktemp)
    {_PIP} --dry-run --report="$report" --find-links="$wheels" {_VENDOR_INDEX} "$@"
    python3 -c '
import json, sys
for found in json.load(open(sys.argv[1]))["install"]:
    print(found["metadata"]["name"] + "==" + found["metadata"]["version"])' "$report" >"$report.txt"
    [ -s "$report.txt" ] || return 0
    python3 -m pip wheel --quiet --no-deps --wheel-dir="$wheels" --find-links="$wheels" {_VENDOR_INDEX} -r "$report.txt"
}}
"""

_FETCH_RELEASE = f"""\
{_DOWNLOAD}wheels=$SRTSLURM_DRAFT
{_PIP} --dry-run {_STAGED} "$@" 2>/dev/null || download "$@"
"""

# A set-up script may have changed what is installed since the wheels were chosen, so the network is the last resort.
_INSTALL_RELEASE = f"""\
wheels=$1; shift
{_PIP} {_STAGED} "$@" 2>/dev/null || {_PIP} --no-index --find-links="$wheels" "$@" 2>/dev/null ||
    {_PIP} --find-links="$wheels" {_VENDOR_INDEX} "$@"
"""

# The build is for the builder's own processor, as srt-slurm's is: the frontend's speed depends on it.
_BUILD = f"""\
cpu_features() {{ grep -m1 -E '^(flags|Features)' /proc/cpuinfo | tr ' ' '\\n' | sort -u; }}
build() (
    repository=$1 revision=$2; shift 2
    apt-get update -qq && apt-get install -qq -y curl git libclang-dev protobuf-compiler
    export PATH=$PATH:$HOME/.cargo/bin RUSTFLAGS="${{RUSTFLAGS:-}} -C target-cpu=native --cfg tokio_unstable"
    command -v cargo || curl -sSf https://sh.rustup.rs | sh -s -- -y
    {_PIP} maturin
    cd "$(mktemp -d)"
    git clone --filter=blob:none -- "$repository" .
    git checkout "$revision" -- || {{ git fetch origin -- "$revision" && git checkout FETCH_HEAD; }}
    for line; do
        find . -name Cargo.toml -exec env LINE="$line" perl -pi -e \\
            'BEGIN {{ ($crate) = $ENV{{LINE}} =~ /^\\s*([\\w-]+)/ }} s/^$crate\\s*=.*/$ENV{{LINE}}/' {{}} +
    done
    (cd lib/bindings/python && maturin build --release --out "$built")
    python3 -m pip wheel --no-deps --wheel-dir "$built" .
    cpu_features >"$built/cpu-features"
)
"""

_FETCH_BUILD = f"""\
{_DOWNLOAD}{_BUILD}wheels=$SRTSLURM_DRAFT built=$SRTSLURM_DRAFT/built
build "$@"
download "$built"/*.whl
"""

_INSTALL_BUILD = f"""\
{_BUILD}wheels=$1 built=$1/built; shift
if [ -n "$(cpu_features | comm -13 - "$built/cpu-features")" ]; then
    echo "warning: the cached Dynamo was built for another processor, so this node builds its own" >&2
    built=$(mktemp -d)
    build "$@"
fi
{_PIP} --force-reinstall --no-deps "$built"/*.whl
{_PIP} --no-index --find-links="$wheels" "$built"/*.whl 2>/dev/null || {_PIP} "$built"/*.whl
"""

_BUILD_TIMEOUT_S = 2 * 3600


def fetch_step(context: Context, dynamo: Dynamo, name: str, user: Step, container: Container, setup: str) -> Step:
    """The task that puts the wheels for `user` in the cache. `setup` is shell that may configure pip first."""
    source = dynamo.to_install
    entry = _entry(context, source, container.image)
    script = _FETCH_BUILD if source.rev else _FETCH_RELEASE
    label = f"Dynamo {source.rev or source.pypi or source.wheel} for {container.image}"
    fill = ("python3", tokens.ZIPAPP, "cache.fill", tokens.CACHE_INSIDE, entry, label)
    return Step(
        name,
        "setup",
        (*fill, "bash", "-ec", setup + script, "fetch", *_arguments(source)),
        user.nodes[:1],
        service=False,
        env={name: value for name, value in user.env.items() if not _is_wiring(value)},
        preamble=user.preamble,
        # A name makes it root, as apt-get needs. Its own keeps the build tools out of the workers' containers.
        container=revised(_with_cache(container), name="fetch-dynamo"),
        timeout_s=_BUILD_TIMEOUT_S,
        cache_entry=entry,
    )


def install_step(context: Context, dynamo: Dynamo, task: Step, container: Container) -> Step:
    """Makes of `task` the one that installs Dynamo from the cache into that container."""
    source = dynamo.to_install
    wheels = f"{tokens.CACHE_INSIDE}/{_entry(context, source, container.image)}"
    script = _INSTALL_BUILD if source.rev else _INSTALL_RELEASE
    argv = ("bash", "-ec", script, "install", wheels, *_arguments(source))
    return revised(task, argv=argv, container=_with_cache(container, ":ro"))


def _arguments(source: DynamoSource) -> tuple[str, ...]:
    if source.rev:
        return (source.git, source.sha or source.rev, *source.patches)
    packages = tuple(f"{name}=={source.pypi or source.wheel}" for name in ("ai-dynamo", "ai-dynamo-runtime"))
    return ("--no-deps", *packages) if source.wheel else packages


def _entry(context: Context, source: DynamoSource, image: str) -> str:
    processor = (context.site.cluster.architecture, context.roles.hardware.cpu, context.roles.gpu_type.lower())
    key = digest(_arguments(source), image, processor, context.recipe.setup_script)
    entry = f"wheels/dynamo-{key}-{tokens.pin(image)}"
    revision = source.sha or source.rev or ""
    if revision == "HEAD" or revision.startswith("refs/"):  # it moves, so a build serves only one run
        entry += "-" + tokens.pin(f"git:{source.git}#{revision}")
    return entry


@functools.lru_cache(maxsize=1024)
def _is_wiring(value: str) -> bool:
    """Whether a variable belongs to the deployment, which the job that fills the cache does not have."""
    kinds = {kind for kind, _ in tokens.PATTERN.findall(value)}
    return bool(kinds & {"ip", "host", "nic", "port"}) or tokens.GENERATED in value


def _with_cache(container: Container, flags: str = "") -> Container:
    return revised(container, mounts=(*container.mounts, f"{tokens.CACHE}:{tokens.CACHE_INSIDE}{flags}"))
