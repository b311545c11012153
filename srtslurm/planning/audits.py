"""The servers' counters that show whether a measurement had the servers, and their caches, to itself."""

from srtslurm.engines import ENGINES
from srtslurm.engines.base import CounterNames
from srtslurm.engines.simulated import Simulated
from srtslurm.frontends import FRONTENDS
from srtslurm.frontends.base import RouterFrontend
from srtslurm.planning.servers import Servers, metrics_url
from srtslurm.rundir.steps import Audit, Step


def deployment_audits(servers: Servers, frontends: list[Step]) -> tuple[Audit, ...]:
    audits = []
    router_urls = tuple(step.scrape.url for step in frontends if step.scrape)
    if servers.router and servers.router.counters.requests and router_urls:
        audits.append(Audit("the frontends", router_urls, requests=servers.router.counters.requests))
    roles = list(servers.engines)
    for role, engine in servers.engines.items():
        leaders = [process for process in servers.leaders.values() if process.role == role]
        urls = tuple(metrics_url(engine, process) for process in leaders if process.system or process.serves_http)
        # Under Dynamo only the frontend takes requests, and workers also count the ones that check their health.
        requests = engine.counters.requests if not servers.serving.dynamo else ""
        # Decode workers may count what prefill sent them as found in their cache.
        cache = engine.counters if role == roles[0] and role != "decode" else CounterNames()
        if urls and (requests or cache.cache_hits):
            audits.append(Audit(f"the {role} workers", urls, requests, cache.cache_hits, cache.cache_queries))
    return tuple(audits)


def server_audits(url: str) -> tuple[Audit, ...]:
    """For a server that was already up. Whichever program it is, only that program's counters will be there."""
    known = [Simulated.counters, *(engine.counters for engine in ENGINES.values())]
    known += [frontend.counters for frontend in FRONTENDS.values() if issubclass(frontend, RouterFrontend)]
    requests = _any_of([counters.requests for counters in known])
    hits = _any_of([counters.cache_hits for counters in known])
    queries = _any_of([counters.cache_queries for counters in known])
    return (Audit("the server", (f"{url}/metrics",), requests, hits, queries),)


def _any_of(patterns: list[str]) -> str:
    return "(" + "|".join(pattern for pattern in patterns if pattern) + ")"
