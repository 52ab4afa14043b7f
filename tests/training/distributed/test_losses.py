"""A user's loss and a teacher's whole distributions give the same step on two processes as on one."""

import json
import os

import pytest

from rlhf.cli.main import main
from tests.support.launch import finish, launch_commands, overrides
from tests.support.small_runs import settings, untimed
from tests.support.tiny import save_tiny
from tests.training.rl.test_own_loss import OVER_SEQUENCES, ROWS, over_sequences

HERE = "tests.training.distributed.test_losses"


def fails_on_one_process(batch, settings):
    """At the second step, when the policy has left the reference."""
    has_moved = (batch.logprobs - batch.ref_logprobs).abs().max() > 1e-4
    losses, metrics = over_sequences(batch, settings)
    return (losses.sum() if has_moved and os.environ["RANK"] == "1" else losses), metrics


@pytest.mark.slow
def test_two_processes_take_the_same_steps_and_fail_together(tiny_llama, tmp_path, no_report):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    common = OVER_SEQUENCES | {
        "algo__name": "distill",
        "algo__kl__coef": 0.1,
        "algo__correction__kind": "truncate",
        "algo__loss__path": f"{HERE}:over_sequences",
        "teacher__name": save_tiny(tmp_path / "teacher", seed=1, tie_word_embeddings=True),
        "data__train": str(tmp_path / "rows.jsonl"),
        "reward__mine__path": "tests.support.small_runs:checksum",
    }

    def command(name, form, **changes):
        return [
            "train",
            *overrides(settings(tiny_llama, tmp_path / name, algo__distill__form=form, **common | changes)),
        ]

    # The check for mixed rows moves the log-probabilities, and so would meet the fault before the first step.
    failing = command(
        "failing", "sampled", algo__loss__path=f"{HERE}:fails_on_one_process", algo__loss__mixes_rows=True
    )
    launch = launch_commands([command("sharded", "vocabulary", train__sharding="fsdp2"), failing], processes=2)
    assert main(command("vocabulary", "vocabulary")) == main(command("sampled", "sampled", train__steps=1)) == 0
    output = finish(launch, code=1)

    for several, one in (("sharded", "vocabulary"), ("failing", "sampled")):
        for found, expected in zip(untimed(tmp_path / several), untimed(tmp_path / one), strict=True):
            assert {"teacher/kl", "loss/entropy", "policy/grad_norm"} <= found.keys()
            assert found == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert "it returned shape []" in output and (tmp_path / "failing/checkpoints/step-000001").is_dir()
