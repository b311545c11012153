"""Keeps other users out of a job's etcd and NATS, with passwords that each job makes for itself."""

from srtslurm.planning.context import Context
from srtslurm.recipe.services import Service
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Step

NATS_USER = "dynamo"
NATS_PASSWORD_VARIABLE = "NATS_AUTH_PASSWORD"

# Dynamo reads these. NATS parses its own copy as configuration, where a leading digit would start a number.
_CLIENT_ENV = {
    "etcd": {"ETCD_AUTH_USERNAME": "root", "ETCD_AUTH_PASSWORD": tokens.generated_secret("etcd")},
    "nats": {"NATS_AUTH_USERNAME": NATS_USER, NATS_PASSWORD_VARIABLE: "p" + tokens.generated_secret("nats")},
}


def credentials(context: Context, service: Service) -> dict[str, str]:
    """The variables with which clients log in to a service, if we start it and all its clients can."""
    dynamo = context.dynamo
    if not dynamo or dynamo.before((0, 8)):
        return {}
    if service.external or service.command or not service.options.get("authenticate", True):
        return {}
    return _CLIENT_ENV.get(service.type, {})


def password_step(server: Step, url: str) -> Step:
    """The task that turns on authentication in the etcd that `server` starts."""
    return Step(
        "etcd-password",
        "setup",
        (tokens.HOST_PYTHON, tokens.ZIPAPP, "runtime.etcd", url),
        server.nodes,
        service=False,
        env=_CLIENT_ENV["etcd"],
        after=(server.name,),
        timeout_s=server.timeout_s,
    )
