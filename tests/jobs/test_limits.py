"""Which of Slurm's limits counts. The answers are stand-ins, in the form that test_site.py gets from the real one."""

import pytest

from srtslurm.jobs import doctor, limits, reasons
from srtslurm.site.cluster import Cluster
from tests.jobs.builders import point

HOUR = 3600
QOS = """\
normal||||||
long|1-00:00:00|||||
endless|2-00:00:00|||||PartitionTimeLimit
boss|03:00:00|||||OverPartQOS
debug|00:30:00|node=4|gres/gpu=8|||"""
USER = """\
perf|other|perf|||normal|00:01:00|
perf|here|perf||normal|boss,long,normal|02:00:00|node=9
perf|here|side|||debug||"""
PARTITIONS = """\
PartitionName=batch Default=YES QoS=N/A MaxNodes=UNLIMITED MaxTime=08:00:00 TotalNodes=20
PartitionName=quick Default=NO QoS=debug MaxNodes=2 MaxTime=UNLIMITED TotalNodes=20"""


@pytest.fixture
def site(command):
    def configure(*settings):
        config = "\n".join(["ClusterName = here", *settings])
        command("scontrol", f"case $* in *config) echo '{config}' ;; *partition) echo '{PARTITIONS}' ;; esac")
        command("sacctmgr", f"case $* in *withassoc*) echo '{USER}' ;; *) echo '{QOS}' ;; esac")
        command("sbatch", "true")

    return configure


@pytest.mark.parametrize(
    ("directives", "hours", "source"),
    [
        ({}, 2, "the account perf"),
        ({"qos": "long"}, 8, "the partition batch"),
        ({"qos": "endless"}, 48, "the QOS endless"),
        ({"account": "side"}, 0.5, "the QOS debug"),
        ({"partition": "quick", "qos": "long"}, 0.5, "the QOS debug"),
        ({"partition": "quick", "qos": "boss"}, 3, "the QOS boss"),
        ({"partition": "quick,batch"}, 2, "the account perf"),
        ({"qos": "long,normal"}, 8, "the partition batch"),
    ],
)
def test_the_first_limit_in_slurms_order_counts(site, directives, hours, source):
    site("AccountingStorageEnforce = associations,limits")
    assert limits.job_limits(directives).time_s == limits.Limit(hours * HOUR, source)


def test_sbatchs_variables_choose_as_they_do_for_sbatch(site, monkeypatch):
    site("AccountingStorageEnforce = safe")
    monkeypatch.setenv("SBATCH_PARTITION", "quick")
    found = limits.job_limits({})
    assert (found.nodes.most, found.gpus.most) == (2, 8)
    assert limits.job_limits({"partition": "batch"}).nodes.most == 9


@pytest.mark.parametrize(
    ("settings", "levels"),
    [
        (["AccountingStorageEnforce = none"], {"ok"}),
        (["AccountingStorageEnforce = limits", "JobSubmitPlugins = (null)"], {"ok", "error"}),
        (["AccountingStorageEnforce = limits", "JobSubmitPlugins = lua"], {"ok", "warning"}),
    ],
)
def test_only_a_limit_that_is_sure_to_apply_refuses_a_job(site, settings, levels):
    site(*settings)
    assert {each.level for each in doctor.examine([point(limit_s=4 * HOUR)], Cluster(), local=False)} == levels


@pytest.mark.parametrize(
    ("reason", "lasts"),
    [
        ("job requeued in held state", True),
        ("launch failed requeued held", True),
        ("ReservationDeleted", True),
        ("ReservationInvalid", True),
        ("Reservation", False),
        ("QOSMaxGRESPerUser", False),
    ],
)
def test_a_reason_that_waiting_does_not_clear_is_told_apart(reason, lasts):
    assert bool(reasons.lasting_cause(reason)) == lasts
