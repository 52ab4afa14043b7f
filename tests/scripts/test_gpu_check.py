"""The harness and the pack, with checks that need no GPU. tests/gpu/test_gpu_check.py runs the real ones."""

import logging
import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from scripts import gpu_pack
from scripts.gpu_check import __main__ as gpu_check
from scripts.gpu_check.harness.results import Results
from scripts.gpu_check.pack import unpack
from scripts.gpu_check.stages import Check

pytestmark = pytest.mark.slow


def machine(shop, card):
    shop.note(card, gb=85, cores=1)


def fine(shop):
    (shop.folder / "model").touch()
    shop.note("All is well", folder=str(shop.folder), pid=os.getpid(), saw=list(Results(shop.output).by_name))


def crashes(shop):
    shop.note("So far so good")
    return 1 / 0


def dies(shop):
    os._exit(9)


def falls_back(shop):
    logging.getLogger("rlhf.tracking.diagnostics").warning("The reward is flat")
    logging.getLogger("rlhf.sampling.selection").warning("Sampling without CUDA graphs")


def is_slow(shop):
    shop.aim(False, "70%")


def hangs(shop):
    child = subprocess.Popen(["sleep", "600"])
    shop.note("Step 1 took 2 s", folder=str(shop.folder), child=child.pid)
    time.sleep(600)


def meets(shop, other):
    """Ends only if the other check runs at the same time."""
    shop.output.mkdir(exist_ok=True)
    (shop.output / f"not-{other}").touch()
    while len(list(shop.output.glob("not-*"))) < 2:
        time.sleep(0.01)


def check(function, name=None, limit=60, shares_gpu=False, **arguments):
    return Check(
        name or function.__name__, f"tests.scripts.test_gpu_check:{function.__name__}", arguments, limit, shares_gpu
    )


@pytest.fixture
def run_stage(monkeypatch, tmp_path):
    def run(checks, *arguments, card="NVIDIA H100"):
        monkeypatch.setattr(gpu_check, "PACK", tmp_path / "no-pack")
        if card:
            monkeypatch.setattr(gpu_check, "MACHINE", check(machine, card=card))
        monkeypatch.setattr(gpu_check, "STAGES", {"stage": checks})
        monkeypatch.setattr(gpu_check, "CHECKS", {one.name: one for one in checks})
        code = gpu_check.main([*arguments, f"--out={tmp_path / 'out'}"])
        return code, Results(tmp_path / "out").by_name

    return run


def test_every_kind_of_failure_is_reported_and_the_rest_still_run(run_stage, tmp_path, capsys):
    code, results = run_stage([check(function) for function in (crashes, dies, falls_back, is_slow, fine)])
    assert code == 1
    assert [result.verdict for result in results.values()] == ["FAIL", "FAIL", "FAIL", "SLOW", "ok"]
    assert results["crashes"].figures == ["So far so good"] and "ZeroDivisionError" in results["crashes"].faults[0]
    assert results["dies"].faults == ["Its process ended with code 9"]
    assert results["falls_back"].faults == ["The trainer said: Sampling without CUDA graphs"]
    assert results["fine"].values["saw"] == ["crashes", "dies", "falls_back", "is_slow"]
    assert not Path(results["fine"].values["folder"]).exists()
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["log.txt", "results.json", "results.md"]
    assert "| fine | ok |" in (tmp_path / "out/results.md").read_text()
    assert "Failed: crashes dies falls_back is_slow" in capsys.readouterr().out


def test_a_check_past_its_limit_keeps_its_figures_and_leaves_nothing(run_stage, tmp_path):
    code, results = run_stage([check(hangs, limit=5)])
    result = results["hangs"]
    assert (code, result.figures) == (1, ["Step 1 took 2 s"]) and "limit of 5 s" in result.faults[0]
    assert "in hangs" in (tmp_path / "out/log.txt").read_text()
    assert not Path(result.values["folder"]).exists()
    child = result.values["child"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_stage_goes_on_where_its_time_ran_out(run_stage):
    checks = [check(fine, "first"), check(fine, "long", limit=600)]
    code, before = run_stage(checks, "stage", "--minutes=1")
    assert (code, list(before)) == (75, ["first"])
    code, after = run_stage(checks, "stage")
    assert (code, list(after), after["first"]) == (0, ["first", "long"], before["first"])
    assert run_stage(checks, "first")[1]["first"].values["pid"] != before["first"].values["pid"]
    assert run_stage(checks, "stage", card="NVIDIA L4")[0] == 2


def test_checks_that_share_the_gpu_run_together_and_a_timing_alone(run_stage):
    sharing = [check(meets, name, shares_gpu=True, other=other) for name, other in ("ab", "ba")]
    code, results = run_stage([*sharing, check(fine)], "--jobs=3")
    assert (code, sorted(results["fine"].values["saw"])) == (0, ["a", "b"])


def test_without_a_gpu_it_says_so_and_does_not_pass(run_stage, capsys):
    assert run_stage([check(fine)], card=None) == (2, {})
    assert "no CUDA GPU" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        gpu_check.main(["qwne"])


def make_wheel(folder, name, version, *requires, tag="py3-none-any", size=0):
    folder.mkdir(exist_ok=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {one}" for one in requires)]
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{name}/__init__.py", "#" * size)


def test_only_what_the_interpreter_lacks_is_taken_from_the_pack(tmp_path):
    pack, target = tmp_path / "pack", tmp_path / "target"
    make_wheel(pack, "absent", "1", "needed", "unasked; extra == 'more'")
    make_wheel(pack, "needed", "1")
    make_wheel(pack, "unasked", "1")
    make_wheel(pack, "pytest", "999")
    make_wheel(pack, "psutil", "999")
    make_wheel(pack, "foreign", "1", tag="cp27-cp27m-win32")
    wanted = map(Requirement, ["absent", "pytest>=1", "psutil>=999", "foreign", "numpy>=999"])
    assert unpack(pack, wanted, target) == (["absent", "needed", "psutil"], ["foreign", "numpy>=999"])
    assert [file.parent.name for file in sorted(target.glob("*/__init__.py"))] == ["absent", "needed", "psutil"]


def test_the_pack_follows_dependencies_and_keeps_to_its_size(monkeypatch, tmp_path):
    index, pack = tmp_path / "index", tmp_path / "pack"
    make_wheel(index, "top", "1", "torch", "low<2", "old; python_version < '3.12'", "new; python_version >= '3.12'")
    make_wheel(index, "new", "1", size=2_000_000)
    for version in "12":
        make_wheel(index, "low", version)

    def fetch(versions, folder):
        for name, allowed in versions.items():
            shutil.copy(max(one for one in index.glob(f"{name}-*") if one.name.split("-")[1] in allowed), folder)

    monkeypatch.setattr(gpu_pack, "_fetch", fetch)
    wanted = [Requirement("top"), Requirement("low")]
    gpu_pack.make_pack(wanted, pack)
    with pytest.raises(gpu_pack.PackError, match=r"take 2.0 MB, and the limit is 1. The largest are new 2.0 MB"):
        gpu_pack.make_pack(wanted, pack, most_mb=1)
    assert sorted(file.name.removesuffix("-py3-none-any.whl") for file in pack.iterdir()) == ["low-1", "new-1", "top-1"]


def test_the_harness_imports_nothing_that_a_bare_machine_lacks():
    code = "import sys, scripts.gpu_check.__main__; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=gpu_check.ROOT).split()
    names = {requirement.name.replace("-", "_") for requirement in gpu_check.project_requirements()}
    assert not {*names, "hydra", "yaml"} & set(loaded)
