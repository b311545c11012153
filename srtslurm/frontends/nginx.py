"""nginx, which spreads clients over several routers."""

from srtslurm.engines.base import ServerProcess
from srtslurm.frontends.base import Frontend
from srtslurm.rundir import tokens

_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


def launch(
    frontend: Frontend, routers: list[ServerProcess], node: int, host: str, port: str, binary: str
) -> ServerProcess:
    session = "$http_" + frontend.nginx_session_affinity_header.lower().replace("-", "_")
    affinity = frontend.nginx_session_affinity
    lines = [
        "daemon off;",
        "worker_processes auto;",
        "worker_rlimit_nofile 1048576;" if frontend.nginx_raise_ulimit else "",
        "error_log stderr;",
        f'pid "{tokens.SCRATCH}/nginx.pid";',  # with the temporary paths below, it needs no root and no writable image
        "events { worker_connections 65535; }",
        "http {",
        *(f'  {kind}_temp_path "{tokens.SCRATCH}/nginx-{kind}";' for kind in _TEMPORARY),
        "  access_log off;",
        "  client_max_body_size 0;",
        f"  keepalive_timeout {frontend.nginx_keepalive_timeout};",
        # Requests without a session must not all hash to one router.
        f'  map {session} $session {{ default {session}; "" $request_id; }}' if affinity else "",
        "  upstream routers {",
        "    zone routers 1m;",  # one round robin for all of nginx's processes
        "    hash $session consistent;" if affinity else "",
        *(f"    server {router.address};" for router in routers),
        "    keepalive 512;",
        f"    keepalive_timeout {frontend.nginx_keepalive_timeout};",
        "  }",
        "  server {",
        f"    listen {host}:{port} backlog=65535;",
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
    files = {"nginx.conf": "".join(f"{line}\n" for line in lines if line)}
    argv = [binary, "-e", "stderr", "-c", f"{tokens.FILES}/nginx.conf"]
    return ServerProcess(argv, (node,), ports=[port], files=files, http=port)
