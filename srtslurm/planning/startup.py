"""Steps that shorten a start: a hub model from the site's cache, weights read ahead, and kernels compiled before."""

from srtslurm.benchmarks.base import READY, host_safe
from srtslurm.cache import entries, hub
from srtslurm.cache.kernels import RESTORED_FACT
from srtslurm.cache.store import LIMIT_VARIABLE
from srtslurm.planning.context import Context
from srtslurm.planning.roles import SizedRole
from srtslurm.planning.routers import SERVING
from srtslurm.rundir import tokens
from srtslurm.rundir.records import revised
from srtslurm.rundir.steps import Container, Step

FETCH_MODEL = "fetch-model"
_LINK_MODEL = "link-model"
_HUB_FOLDER = f"{tokens.SCRATCH}/hub"
_OWN_HUB_CACHE = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")
_CACHE_MOUNT = f"{tokens.CACHE}:{tokens.CACHE_INSIDE}:ro"
_KERNELS_INSIDE = "/srtslurm/kernels"
_OUR_CODE = (tokens.HOST_PYTHON, tokens.ZIPAPP)

_LIBRARY_VARIABLES = {
    "DG_JIT_CACHE_DIR": "deep_gemm",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "torch_extensions",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUDA_CACHE_PATH": "cuda",
}
_ALL_KERNELS = ("SGLANG_CACHE_DIR", "TRTLLM_CACHE_DIR", "XDG_CACHE_HOME")  # one of these places every library's
_PUBLISH_TIMEOUT_S = 300


def with_fast_start(context: Context, steps: list[Step], after: tuple[str, ...]) -> list[Step]:
    """Takes all of a deployed point's steps. `after` names those that prepare the hosts."""
    if context.site.simulate:
        return steps
    fetching: list[Step] = []
    weights = context.model_folder
    if _caches_hub_model(context, steps):
        entry = entries.model(context.model, tokens.pin(f"hf:{context.model}"))
        fetching, steps = _with_hub_model(context, steps, entry, after)
        weights = f"{tokens.CACHE}/{entry}/{hub.FILES}"
        after = (FETCH_MODEL,)
    side_tasks = _read_ahead(context, steps, weights, after) if weights else []
    if context.recipe.startup.kernel_cache:
        for role in context.roles:
            publishing, steps = _with_kernel_cache(context, role, steps)
            side_tasks += publishing
    # Neither may still be at work during a measurement.
    names = tuple(task.name for task in side_tasks)
    steps = [revised(step, after=step.after + names) if step.name == READY else step for step in steps]
    return [*fetching, *steps, *side_tasks]


def _workers(steps: list[Step]) -> list[Step]:
    return [step for step in steps if step.worker is not None and step.service]


def _caches_hub_model(context: Context, steps: list[Step]) -> bool:
    """Whether the model comes from the hub, and the recipe and the site have made no arrangement of their own."""
    roles = [role for role in context.roles if role.engine.cache_variables]  # a mocker needs no weights
    if context.model_folder or not roles or any("revision" in role.effective for role in roles):
        return False
    environ = context.site.environ
    for step in _workers(steps):
        if any(name in step.env for name in (*_OWN_HUB_CACHE, "HF_HUB_OFFLINE")):
            return False
    if environ.get("HF_HUB_OFFLINE", "0") not in ("0", ""):
        return False
    inherited = [environ[name] for name in _OWN_HUB_CACHE if environ.get(name)]
    if not context.contained:
        return not inherited
    targets = ["/" + mount.partition(":/")[2].partition(":")[0] for mount in context.mounts]
    mounted = [folder for folder in inherited for target in targets if f"{folder}/".startswith(f"{target}/")]
    return not mounted and not any("/.cache/huggingface" in target or target.endswith("/.cache") for target in targets)


def _with_hub_model(
    context: Context, steps: list[Step], entry: str, after: tuple[str, ...]
) -> tuple[list[Step], list[Step]]:
    """Return the tasks that fetch the model and link it on each node, and the steps with its users made to wait."""
    model = context.model
    users = {step.name: step for step in steps if step.argv and _uses_model(step, model)}
    given = host_safe(_workers(steps)[0].env)
    env = {name: value for name, value in given.items() if name.startswith(("HF_", "SSL_")) or "proxy" in name.lower()}
    download = (tokens.PYTHON, tokens.ZIPAPP, "loadgen.download", model, tokens.pin(f"hf:{model}"))
    argv = (*_OUR_CODE, "cache.fill", tokens.CACHE, entry, model, *download)
    fetch = Step(FETCH_MODEL, "setup", argv, (0,), service=False, env=env, after=after, cache_entry=entry)
    seen_at = tokens.CACHE_INSIDE if context.contained else tokens.CACHE
    link_argv = (*_OUR_CODE, "cache.hub", model, f"{tokens.CACHE}/{entry}", f"{seen_at}/{entry}", _HUB_FOLDER)
    nodes = context.distinct(node for step in users.values() for node in step.nodes)
    link = Step(_LINK_MODEL, "setup", link_argv, nodes, service=False, after=(FETCH_MODEL,))

    def linked(step: Step) -> Step:
        env = step.env | {"HF_HUB_CACHE": _HUB_FOLDER}
        return revised(step, env=env, container=_with_cache(step.container), after=(*step.after, _LINK_MODEL))

    return [fetch, link], [linked(step) if step.name in users else step for step in steps]


def _uses_model(step: Step, model: str) -> bool:
    """Workers load it, and routers and the tokenizer's export read its tokenizer, all in the engine's container."""
    if not step.container or step.cache_entry:
        return False
    return step.worker is not None or step.role == "frontend" or f"--model={model}" in step.argv


def _with_cache(container: Container | None) -> Container | None:
    if container is None or any(mount.startswith(tokens.CACHE) for mount in container.mounts):
        return container
    return revised(container, mounts=(*container.mounts, _CACHE_MOUNT))


def _read_ahead(context: Context, steps: list[Step], weights: str, after: tuple[str, ...]) -> list[Step]:
    if not context.recipe.startup.read_ahead or context.staged_model:  # a copy has just been read in order
        return []
    roles = {
        role.name
        for role in context.roles
        if role.engine.cache_variables and not role.engine.prefetches_weights(role.effective)
    }
    nodes = context.distinct(node for step in _workers(steps) if step.role in roles for node in step.nodes)
    if not nodes:
        return []
    argv = (*_OUR_CODE, "cache.weights", weights)
    return [Step("read-ahead", "setup", argv, nodes, service=False, after=after, go_after=(SERVING,), critical=False)]


def _with_kernel_cache(context: Context, role: SizedRole, steps: list[Step]) -> tuple[list[Step], list[Step]]:
    """Return the task that publishes a role's kernels, if any, and the steps with its workers made to restore them."""
    workers = [step for step in _workers(steps) if step.role == role.name]
    variables = _kernel_variables(role, workers[0].env) if workers else {}
    if not variables:
        return [], steps
    first = workers[0]
    # The image's own variables and the submitter's win too, so a variable is only set where it is still missing.
    exports = " ".join(f'{name}="${{{name}-$3/{folder}}}"' for name, folder in variables.items())
    python = first.argv[0] if first.argv[0].rpartition("/")[2].startswith("python") else "python3"
    key = _kernel_key(context, role)
    arguments = " ".join(f'"${{{number}}}"' for number in range(2, 5 + len(key)))
    script = f'"$0" "$1" cache.kernels restore {arguments}; export {exports}; shift {4 + len(key)}; exec "$@"'
    cache = tokens.CACHE_INSIDE if context.contained else tokens.CACHE
    label = f"{role.name} of {context.served_name} on {context.roles.gpu_type}, {context.image(role)}"
    shared = _with_cache(first.container) if context.contained else first.container
    log_facts = first.log_facts | RESTORED_FACT

    def restoring(step: Step) -> Step:
        container = shared
        home = _kernel_home(step)
        if shared and context.contained:  # build files hold absolute paths, so every worker must see the same one
            container = revised(shared, mounts=(*shared.mounts, f"{home}:{_KERNELS_INSIDE}"))
            home = _KERNELS_INSIDE
        wrapper = ("sh", "-c", script, python, tokens.ZIPAPP, cache, f"{home}/files", label, *key, *step.wrapper)
        return revised(step, wrapper=wrapper, container=container, log_facts=log_facts)

    # A node's workers differ in their ports, which vLLM makes a part of its own keys.
    folders = [f"{_kernel_home(step)}/files" for step in workers if step.nodes[0] == first.nodes[0]]
    argv = [*_OUR_CODE, "cache.kernels", "publish", tokens.CACHE, *folders]
    if context.recipe.startup.reuse_autotuning:
        argv.append("autotuning")
    publish = Step(
        f"keep-kernels-{role.name}",
        "setup",
        tuple(argv),
        first.nodes[:1],
        service=False,
        env={LIMIT_VARIABLE: str(int(context.site.cluster.cache_limit_gb * 1e9))},
        after=(SERVING,),
        timeout_s=_PUBLISH_TIMEOUT_S,
        critical=False,
    )
    names = {step.name for step in workers}
    return [publish], [restoring(step) if step.name in names else step for step in steps]


def _kernel_variables(role: SizedRole, given: dict[str, str]) -> dict[str, str]:
    """Each variable that the recipe leaves to us, to its place in a worker's folder."""
    if not role.engine.cache_variables or any(name in given for name in _ALL_KERNELS):
        return {}
    variables = role.engine.cache_variables | _LIBRARY_VARIABLES
    placed = {folder for name, folder in variables.items() if name in given}  # a library may go by two variables
    return {name: folder for name, folder in variables.items() if folder not in placed}


def _kernel_key(context: Context, role: SizedRole) -> list[str]:
    """What kernels are kept by, besides the packages and the processor, which only the node knows."""
    recipe = context.recipe
    parts: list[object] = [role.engine.type, role.name, context.model_folder or context.model, recipe.setup_script]
    parts += [context.roles.gpu_type.lower(), context.roles.hardware.arch, context.image(role)]
    if recipe.startup.reuse_autotuning:
        parts.append(role.shape)
    if context.contained:
        return [entries.digest(*parts), tokens.pin(context.image(role))]
    return [entries.digest(*parts)]


def _kernel_home(step: Step) -> str:
    return f"{tokens.SCRATCH}/kernels/{step.name}"
