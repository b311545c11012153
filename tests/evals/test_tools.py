"""Tools from the site's cache, with a package index that is a folder."""

import shutil
import zipfile
from dataclasses import replace

import pytest

from srtslurm.rundir import tokens
from tests.evals.test_accuracy import LM_EVAL


def write_wheel(folder, name, module=None):
    folder.mkdir(exist_ok=True)
    info = f"{name}-0.4.13.dist-info"
    with zipfile.ZipFile(folder / f"{name}-0.4.13-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.4.13\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
        if module:
            wheel.writestr(f"{name}.py", f"def main():\n    exec({module!r}, {{}})\n")
            wheel.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")


@pytest.mark.slow
def test_a_tool_is_installed_once_and_then_needs_no_index(job, tmp_path):
    write_wheel(tmp_path / "index", "lm_eval", LM_EVAL)
    write_wheel(tmp_path / "index", "transformers")
    offline = {"PIP_NO_INDEX": "1", "UV_OFFLINE": "1", "PIP_FIND_LINKS": "", "UV_FIND_LINKS": ""}
    index = offline | dict.fromkeys(("PIP_FIND_LINKS", "UV_FIND_LINKS"), str(tmp_path / "index"))
    fetch, setup, client = job.steps({"type": "gsm8k", "lm_eval_package": "lm_eval==0.4.13"})
    assert fetch.cache_entry and not fetch.after and fetch.name in setup.after
    assert job.run([replace(fetch, env=index)])[0] is None

    shutil.rmtree(tmp_path / "index")
    assert job.run([replace(step, env=offline) for step in (fetch, setup, client)])[0] is None
    assert job.report("gsm8k")["score"] == 0.5
    assert [path.suffix for path in (job.values[tokens.CACHE] / fetch.cache_entry).glob("[!.]*")] == [".tar"]


def test_a_package_that_can_change_under_its_name_is_not_kept(job):
    for package in ("git+https://example.org/lm-eval", "/wheels/lm_eval.whl", "lm_eval.whl"):
        assert not any(step.cache_entry for step in job.steps({"type": "gsm8k", "lm_eval_package": package}))
