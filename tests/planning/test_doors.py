"""Which of a job's services ask for a password, and which counters are held against the client."""

import json
import re
from dataclasses import asdict

import pytest

from srtslurm.rundir import tokens

PASSWORDS = {"ETCD_AUTH_PASSWORD", "NATS_AUTH_PASSWORD"}


def test_every_dynamo_process_logs_in_and_waits_until_etcd_is_locked(plan):
    steps = plan.steps()
    for name in ("prefill-0", "decode-1", "frontend-0"):
        assert steps[name].env.keys() >= PASSWORDS
        assert "etcd-password" in steps[name].after
    assert not steps["etcd"].env  # it would log the variables of its own prefix that it does not know
    assert not PASSWORDS & steps["benchmark"].env.keys()
    assert tokens.GENERATED not in json.dumps([asdict(step) | {"env": {}} for step in steps.values()])


@pytest.mark.parametrize(
    "changes",
    [
        {"services": [{"name": name, "type": name, "external": "elsewhere:1"} for name in ("etcd", "nats")]},
        {"services": [{"name": name, "type": name, "command": ["mine"]} for name in ("etcd", "nats")]},
        {"services": [{"name": name, "type": name, "options": {"authenticate": False}} for name in ("etcd", "nats")]},
        {"dynamo": {"source": {"pypi": "0.7.1"}}},
        {"frontend": {"type": "sglang-router"}, "services": [{"name": "etcd", "type": "etcd"}]},
    ],
    ids=["someone else's", "the recipe's own command", "turned off", "an older Dynamo", "no Dynamo"],
)
def test_no_password_is_set_that_a_client_could_not_send(plan, changes):
    steps = plan.steps(**changes)
    assert "etcd-password" not in steps
    assert tokens.GENERATED not in json.dumps([asdict(step) for step in steps.values()])


def total(pattern, page):
    return sum(float(line.split()[-1]) for line in page.splitlines() if re.match(pattern, line))


def test_vllms_own_counters_are_found(plan, shared):
    page = (shared / "corpus/results/engine-output/vllm-prefill.metrics").read_text()
    prefill, decode = plan.point(engine="vllm", frontend={"type": "vllm-router"}).plan.audits
    (standing,) = plan.point(site={"server": "http://127.0.0.1:8000"}).plan.audits
    for audit in (prefill, standing):
        assert (total(audit.requests, page), total(audit.cache_queries, page)) == (3, 332)
    assert (len(decode.urls), decode.requests, decode.cache_hits) == (2, prefill.requests, "")


def test_under_dynamo_every_frontend_counts_requests_and_prefill_counts_cache_hits(plan):
    frontends, prefill = plan.point().plan.audits
    assert (len(frontends.urls), bool(frontends.requests), frontends.cache_hits) == (2, True, "")
    assert (len(prefill.urls), prefill.requests, bool(prefill.cache_hits)) == (1, "", True)
