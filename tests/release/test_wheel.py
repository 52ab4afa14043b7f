import os
import shutil
import subprocess
import sys

from tests.support.launch import ROOT


def test_the_wheel_trains_outside_the_checkout(tiny_llama, tmp_path):
    def python(*arguments, **options):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for name in ("rlhf", "configs"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *tmp_path.glob("dist/*.whl"))

    # Without site's start-up files, the development install of the checkout cannot be seen.
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    alone = {"env": os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *libraries])}}
    assert python("-S", "-c", "import rlhf; print(rlhf.__file__)", **alone).startswith(str(tmp_path / "site"))
    keys = ["task=sentiment", "algo=ppo", f"model.name={tiny_llama}", "reward=length", "train.steps=1", "run.dir=run"]
    python("-S", "site/bin/rlhf", "train", *keys, "log.wandb.mode=disabled", **alone)
    for name in (
        "config.yaml",
        "run.json",
        "metrics.jsonl",
        "rollouts/step-000001.jsonl",
        "model/model.safetensors",
        "report.html",
    ):
        assert (tmp_path / "run" / name).stat().st_size
