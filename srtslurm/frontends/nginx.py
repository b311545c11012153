"""nginx, which spreads clients over several routers."""

from srtslurm.frontends.base import Endpoint, Frontend, RouterProcess
from srtslurm.rundir import tokens

_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")

# enroot starts a login shell, and in Debian's images that leaves /usr/sbin on the PATH only for root.
IN_ITS_IMAGE = ("sh", "-c", 'PATH=$PATH:/usr/sbin exec "$@"', "nginx")


def launch(frontend: Frontend, routers: list[Endpoint], endpoint: Endpoint, binary: str) -> RouterProcess:
    lines = ["daemon off;", "worker_processes auto;"]
    if frontend.nginx_raise_ulimit:
        lines.append("worker_rlimit_nofile 1048576;")
    lines += [
        "error_log stderr;",
        f'pid "{tokens.SCRATCH}/nginx.pid";',  # with the temporary paths below, it needs no root and no writable image
        "events { worker_connections 65535; }",
        "http {",
        *(f'  {kind}_temp_path "{tokens.SCRATCH}/nginx-{kind}";' for kind in _TEMPORARY),
        "  access_log off;",
        "  client_max_body_size 0;",
        f"  keepalive_timeout {frontend.nginx_keepalive_timeout};",
        *_upstream(frontend, routers),
        "  server {",
        f"    listen {endpoint.host}:{endpoint.port} backlog=65535;",
        # Counters that came from each router in turn would seem to jump.
        f"    location = /metrics {{ proxy_pass http://{routers[0].address}; }}",
        "    location / {",
        "      proxy_pass http://routers;",
        "      proxy_http_version 1.1;",
        '      proxy_set_header Connection "";',
        "      proxy_buffering off;",
        "      proxy_request_buffering off;",
        "      proxy_read_timeout 24h;",
        "      proxy_send_timeout 24h;",
        "    }",
        "  }",
        "}",
    ]
    argv = [binary, "-e", "stderr", "-c", f"{tokens.FILES}/nginx.conf"]
    return RouterProcess(argv, files={"nginx.conf": "".join(f"{line}\n" for line in lines)})


def _upstream(frontend: Frontend, routers: list[Endpoint]) -> list[str]:
    lines = []
    if frontend.nginx_session_affinity:
        session = "$http_" + frontend.nginx_session_affinity_header.lower().replace("-", "_")
        # Requests without a session must not all hash to one router.
        lines.append(f'  map {session} $session {{ default {session}; "" $request_id; }}')
    lines.append("  upstream routers {")
    lines.append("    zone routers 1m;")  # one round robin for all of nginx's processes
    if frontend.nginx_session_affinity:
        lines.append("    hash $session consistent;")
    lines += [f"    server {router.address};" for router in routers]
    return [*lines, "    keepalive 512;", f"    keepalive_timeout {frontend.nginx_keepalive_timeout};", "  }"]
