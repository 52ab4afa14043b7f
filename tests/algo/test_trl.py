"""`rlhf.train` with the TRL presets against TRL's own trainers, on the same weights and completions."""

import pytest
import torch
import transformers

from tests.small_runs import checksum, dump, optimizer_steps, train
from tests.tiny import tiny_tokenizer

trl = pytest.importorskip("trl")

GROUP_SIZE, TEMPERATURE = 4, 0.8
GSPO = {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 3e-4, "epsilon_high": 4e-4}


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def our_second_step(model, folder, overrides):
    """By its second step the policy has left the reference. That step's second epoch is also off-policy."""
    with optimizer_steps() as updates:
        run = train(
            model,
            folder,
            rollout__group_size=GROUP_SIZE,
            rollout__temperature=TEMPERATURE,
            train__epochs=2,
            train__lr=5e-4,
            train__micro_batch_tokens=48,
            **overrides,
        )
    return updates[2:], dump(folder, 2), run.metrics[-1]


def trl_gradients(kind, folder, output_dir, rows, weights_by_update, settings):
    from datasets import Dataset

    gradients = []

    class Replay(getattr(trl, f"{kind}Trainer")):
        def _generate_single_turn(self, prompt_ids, *_):
            assert prompt_ids == [row["prompt_ids"] for row in rows]
            completions = [row["completion_ids"] for row in rows]
            return (completions, None, None) if kind == "GRPO" else completions

    class FollowOurWeights(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            for weight, ours in zip(model.parameters(), weights_by_update[state.global_step], strict=True):
                weight.data.copy_(ours)

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            gradients.append(flat(weight.grad for weight in model.parameters()))

    config = getattr(trl, f"{kind}Config")(
        output_dir=str(output_dir),
        model_init_kwargs={"dtype": "float32"},
        max_steps=2,
        num_iterations=2,
        num_generations=GROUP_SIZE,
        temperature=TEMPERATURE,
        per_device_train_batch_size=len(rows) // 2,
        gradient_accumulation_steps=2,
        max_grad_norm=0,
        shuffle_dataset=False,
        activation_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    data = Dataset.from_list([{"prompt": row["prompt"]} for row in rows[::GROUP_SIZE]])
    Replay(folder, checksum, config, data, processing_class=tiny_tokenizer(), callbacks=[FollowOurWeights()]).train()
    return gradients


@pytest.mark.parametrize(
    ("kind", "ours", "theirs"),
    [
        ("GRPO", {"algo": "trl_grpo"}, {}),
        ("GRPO", {"algo": "trl_grpo", "algo.kl.coef": 0.5}, {"beta": 0.5}),
        ("RLOO", {"algo": "trl_rloo"}, {}),
        ("GRPO", {"algo": "gspo", "algo.estimator.eps": 1e-4}, GSPO),
    ],
    ids=["grpo", "grpo with KL", "rloo", "gspo"],
)
def test_a_preset_gives_trls_gradient(tiny_llama, no_report, tmp_path, kind, ours, theirs):
    updates, rows, metrics = our_second_step(tiny_llama, tmp_path / "run", ours)
    assert len({len(row["completion_ids"]) for row in rows}) > 2
    assert 0 < metrics["policy/clip_fraction"] < 0.5
    assert metrics["kl/coef"] == 0 or abs(metrics["kl/mean"]) > 0.01

    expected = trl_gradients(kind, tiny_llama, tmp_path / "trl", rows, [weights for weights, _ in updates], theirs)
    errors = [float((flat(got) - want).norm() / want.norm()) for (_, got), want in zip(updates, expected, strict=True)]
    assert len(errors) == 2 and max(errors) < 1e-5
