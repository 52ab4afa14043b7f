"""`rlhf dpo` against TRL's `DPOTrainer` and `KTOTrainer`, on the same weights and rows."""

from unittest.mock import patch

import pytest
import transformers

from tests.support.oracle import relative_error
from tests.support.small_runs import optimizer_steps, untimed
from tests.support.supervised import LABELLED, PAIRS, run
from tests.support.tiny import tiny_tokenizer

trl = pytest.importorskip("trl")

KTO_WEIGHTS = {"desirable_weight": 1.2, "undesirable_weight": 1.5}


def trl_gradient_and_logs(kind, folder, output_dir, rows, weights, settings):
    from datasets import Dataset

    gradients = []

    class FollowOurWeights(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            for weight, ours in zip(model.parameters(), weights, strict=True):
                weight.data.copy_(ours)

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            gradients.extend(weight.grad.clone() for weight in model.parameters())

    config = getattr(trl, f"{kind}Config")(
        output_dir=str(output_dir),
        model_init_kwargs={"dtype": "float32"},
        max_steps=1,
        logging_steps=1,
        per_device_train_batch_size=len(rows),
        max_grad_norm=0,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    inputs = {"train_dataset": Dataset.from_list(rows), "processing_class": tiny_tokenizer()}
    # KTO's trainer would shuffle once, and so lend each prompt another answer than ours does in the file's order.
    with patch.object(Dataset, "shuffle", lambda self, **_: self):
        trainer = getattr(trl, f"{kind}Trainer")(folder, args=config, callbacks=[FollowOurWeights()], **inputs)
    trainer.train()
    return gradients, trainer.state.log_history[0]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss": "robust", "label_smoothing": 0.1}, {"loss_type": ["robust"], "label_smoothing": 0.1}),
        ({"length_normalize": True, "beta": 2}, {"loss_type": ["sigmoid_norm"], "beta": 2}),
        ({"loss": "ipo"}, {"loss_type": ["ipo"]}),
        ({"sft_coef": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
        ({"loss": "kto", **KTO_WEIGHTS}, KTO_WEIGHTS),
    ],
    ids=["sigmoid", "robust", "length-normalised", "ipo", "with sft", "kto"],
)
def test_a_loss_gives_trls_gradient(tiny_llama, no_report, tmp_path, ours, theirs):
    kind, rows = ("KTO", LABELLED) if ours.get("loss") == "kto" else ("DPO", PAIRS)
    keys = {f"dpo__{name}": value for name, value in ours.items()}
    with optimizer_steps() as updates:
        folder = run("dpo", tiny_llama, tmp_path / "run", rows, train__micro_batch_tokens=60, **keys)
    (weights, gradient), metrics = updates[1], untimed(folder)[1]  # By then the policy has left the reference.
    assert metrics["train/margin"] > 0.02 and metrics.get("train/reference_point", 1) > 0.05

    expected, logs = trl_gradient_and_logs(kind, tiny_llama, tmp_path / "trl", rows, weights, theirs)
    assert relative_error(gradient, expected) < 1e-5
    assert metrics["train/loss"] == pytest.approx(logs["loss"], rel=1e-4)
    if ours.get("loss") != "ipo" and "length_normalize" not in ours:  # TRL logs rewards of whole answers even there.
        assert metrics["train/margin"] == pytest.approx(logs["rewards/margins"], rel=1e-4)
