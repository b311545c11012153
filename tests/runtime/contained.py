"""One image and one job, which every real container runtime is held to."""

import re
import shutil
import subprocess
from dataclasses import replace

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container, Probe

ODD = "a 'b' \"c\" $(d) `e` \\ , :\né"


def small_image(root):
    """A root file system of this machine's own shell and a few tools."""
    for folder in ("bin", "etc", "proc", "sys", "dev", "tmp", "opt", "root", ".singularity.d/env"):
        (root / folder).mkdir(parents=True)
    for name in ("sh", "bash", "cat", "chown", "sleep"):
        shutil.copy(shutil.which(name), root / "bin" / name)
        for library in re.findall(r"/\S+", subprocess.check_output(["ldd", shutil.which(name)], text=True)):
            (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library[1:])
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / ".singularity.d/env/10-docker2singularity.sh").write_text("export A=image B=image C=image\n")
    return root


def contained_job(rig, image, folder):
    """Installs on two nodes; two services on one of them then use that, and say what they see."""

    rig.move_to(folder / "a, b:c $(d)")
    (folder / "model").mkdir()
    (folder / "model/config").write_text("weights")
    mounts = (f"{folder}/model:/model:ro", f"{tokens.SCRATCH}/cache:/cache")
    named = Container(str(image), mounts, "engine")
    script = """echo "$(cat /opt/installed) $A $B ${C-unset} $D $(cat /model/config "$1")"
        echo x > /model/config; echo x > /opt/mine-$0 && echo x > /cache/x && printf %s "$ODD$2" > /logs/$0.txt
        trap 'echo stopped politely; exit' TERM; echo ready; while :; do sleep 0.1; done"""
    fields = {"env": {"A": "recipe", "ODD": ODD}, "unset": ("C",), "preamble": "D=preamble; export D"}
    fields |= {"service": True, "after": ("install",), "probes": (Probe("log", "^ready"),), "files": {"f": "+file"}}
    return (
        rig.shell("install", "echo once >> /opt/installed", role="setup", nodes=(0, 1), container=named),
        *(rig.shell(name, script, f"{tokens.FILES}/f", ODD, nodes=(1,), container=named, **fields) for name in "ab"),
        rig.shell("fresh", "test ! -e /opt/installed", after=("install",), container=replace(named, name="")),
    )


def check_contained_job(rig, point="p"):
    for name in "ab":
        assert "once recipe image unset preamble weights+file" in rig.log(name, point)
        assert "Read-only" in rig.log(name, point) and "stopped politely" in rig.log(name, point)
        assert (rig.run.point(point).logs / f"{name}.txt").read_text() == ODD * 2
