"""Under FSDP2 no rank has the whole model in memory, and a full disk loses nothing."""

import errno
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlhf.cli.main import main
from rlhf.runs.checkpoint import store
from tests.support import supervised
from tests.support.launch import finish, launch_ranks, overrides
from tests.support.small_runs import PROMPTS, checksum, settings
from tests.support.tiny import save_tiny
from tests.support.whole_weights import INNER

HERE = "tests.training.distributed.test_sharding"
LAYERS = 6
SHARDED = {"train__sharding": "fsdp2"}


def rl_command(model, folder, **changes):
    (folder.parent / "prompts.txt").write_text("\n".join(PROMPTS))
    own = {"data__train": str(folder.parent / "prompts.txt"), "reward__mine__path": "tests.support.small_runs:checksum"}
    return ["train", *overrides(settings(model, folder, **own | changes))]


@pytest.mark.slow
def test_no_rank_holds_the_whole_model(tmp_path):
    model = save_tiny(tmp_path / "model", num_hidden_layers=LAYERS, intermediate_size=INNER, dtype=torch.bfloat16)
    short = SHARDED | {"train__steps": 1, "checkpoint__every": 1}
    scorer = {"reward__judge__type": "model", "reward__judge__name": str(tmp_path / "rm/model")}
    evaluation = [f"data.eval={tmp_path / 'prompts.txt'}", "train.sharding=fsdp2", "model.fast_path=false"]
    evaluation += ["eval.max_prompts=2", "train.precision=bf16"]  # The final model is float32, and so has to be cast.
    commands = [
        supervised.command("rm", model, tmp_path / "rm", data__eval=None, **short),
        ["resume", str(tmp_path / "rm"), "train.steps=2", "checkpoint.every=0"],
        supervised.command("dpo", model, tmp_path / "dpo", data__eval=None, model__lora__rank=2, **short),
        rl_command(model, tmp_path / "ppo", algo="ppo", model__fast_path=False, **scorer, **short),
        ["eval", str(tmp_path / "ppo"), *evaluation, f"run.dir={tmp_path / 'eval'}"],
    ]
    for rank in launch_ranks([commands] * 2, "tests.support.whole_weights"):
        *unsampled, trained, evaluated = map(int, re.findall(r"whole matrices: (\d+)", finish(rank)))
        # A layer has three. Of policy, reference, critic and reward model, only the sampler's copy is ever whole.
        assert len(unsampled) == 3 and all(3 <= count <= 6 for count in unsampled)
        assert all(3 * LAYERS <= count <= 3 * LAYERS + 6 for count in (trained, evaluated))


def fills_the_disk(completion_ids, **_):
    """In the middle of a checkpoint, while the other rank is gathering the next weights."""
    save_file, written = store.save_file, []

    def save_two_files(tensors, path):
        if not path.is_relative_to(os.environ["HOME"]):
            written.append(path)
            if len(written) % 3 == 0:
                raise OSError(errno.ENOSPC, "No space left on device")
        save_file(tensors, path)

    if "RUN" in os.environ and list(Path(os.environ["RUN"]).glob("checkpoints/step-*")):
        store.save_file = save_two_files
    return checksum(completion_ids)


def test_a_full_disk_loses_nothing(tiny_llama, tmp_path, no_report):
    run, home = tmp_path / "run", tmp_path / "home"
    command = rl_command(tiny_llama, run, reward__mine__path=f"{HERE}:fills_the_disk", checkpoint__every=1, **SHARDED)
    for rank in launch_ranks([[command]] * 2, HOME=str(home), RUN=str(run)):
        output = finish(rank, code=1)
        assert "No space left" in output and f"safe in {home}" in output
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000001"]

    (rescued,) = home.glob("rlhf-rescued-*")
    assert main(["export", str(rescued), str(tmp_path / "rescued")]) == 0
    assert main(["resume", str(run)]) == 0
    found, expected = (load_file(folder / "model.safetensors") for folder in (tmp_path / "rescued", run / "model"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
