"""`model.lora.dropout`."""

import pytest
import torch

import rlhf
from tests.support import supervised
from tests.support.small_runs import train, untimed
from tests.training.marks import slow

pytestmark = pytest.mark.usefixtures("no_report")


def run(kind, model, folder, **changes):
    settings = {"model__lora__rank": 2, "model__lora__dropout": 0.5, "eval__every": 1}
    return supervised.run(kind, model, folder, **settings | changes)


def norms(folder):
    return [row["train/grad_norm"] for row in untimed(folder)]


@pytest.mark.parametrize("kind", ["sft", slow("rm")])
def test_it_changes_training_and_a_resumed_run_draws_the_same_masks(kind, tiny_llama, tmp_path):
    whole = run(kind, tiny_llama, tmp_path / "whole", train__steps=3)
    run(kind, tiny_llama, tmp_path / "broken", train__steps=2)
    torch.manual_seed(123)
    assert untimed(run(kind, tiny_llama, tmp_path / "broken", train__steps=3)) == untimed(whole)
    without = run(kind, tiny_llama, tmp_path / "without", model__lora__dropout=0)
    assert norms(without)[0] != pytest.approx(norms(whole)[0], rel=1e-3)


@pytest.mark.slow
def test_each_step_has_new_masks(tiny_llama, tmp_path):
    first, second = norms(run("sft", tiny_llama, tmp_path / "run", train__lr=0))
    assert first != pytest.approx(second, rel=1e-3)


@pytest.mark.slow
def test_recomputed_layers_draw_the_same_masks(tiny_llama, tmp_path):
    kept = run("sft", tiny_llama, tmp_path / "kept")
    recomputed = run("sft", tiny_llama, tmp_path / "recomputed", train__activation_checkpointing=True)
    assert norms(recomputed) == pytest.approx(norms(kept), rel=1e-5)


def test_evaluation_has_none(tiny_llama, tmp_path):
    folder = run("rm", tiny_llama, tmp_path / "run", train__lr=0.05)
    expected = supervised.plain_scores(folder / "model", supervised.pair_texts())
    torch.testing.assert_close(supervised.held_out_scores(folder), expected, atol=1e-4, rtol=1e-4)


def test_reinforcement_learning_refuses_it(tiny_llama, tmp_path):
    with pytest.raises(rlhf.UserError, match=r"model\.lora\.dropout is for `rlhf sft`"):
        train(tiny_llama, tmp_path, model__lora__rank=2, model__lora__dropout=0.1)
