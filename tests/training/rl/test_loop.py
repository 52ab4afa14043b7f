"""Whole steps of the loop, recomputed from the dump with plain transformers and Python loops."""

import json
import math
from statistics import fmean, stdev

import pytest
import torch
import transformers

import rlhf
from rlhf.models.layers import checkpoint_layers
from tests.support import oracle
from tests.support.small_runs import checksum, dump, optimizer_steps, train, untimed
from tests.support.tiny import END, save_tiny, tiny_model, tiny_tokenizer
from tests.training.marks import slow

pytestmark = pytest.mark.usefixtures("no_report")

PPO = {"algo__estimator__lam": 0.95, "critic__lr": 3e-3}


@pytest.fixture(scope="module")
def tiny_critic(tmp_path_factory):
    auto_class = transformers.AutoModelForSequenceClassification
    return save_tiny(tmp_path_factory.mktemp("critic"), seed=1, auto_class=auto_class, num_labels=1)


def load(folder, weights=None, auto_class=transformers.AutoModelForCausalLM):
    model = auto_class.from_pretrained(folder, dtype=torch.float32).eval()
    for parameter, weight in zip(model.parameters(), weights or model.parameters(), strict=True):
        parameter.data = weight.detach().clone()
    return model


def some_unscored(completion_ids, **_):
    return [
        None if ids[0] % 3 == 0 else score for ids, score in zip(completion_ids, checksum(completion_ids), strict=True)
    ]


def slow_advantages(rows, algo, placement, beta):
    """Sets each row's `expected` advantages and `returns`. Returns the rows that count."""
    rows = [row for row in rows if row["score"] is not None]
    if algo in ("rloo", "grpo"):
        rows = [row for row in rows if sum(other["group"] == row["group"] for other in rows) > 1]
    for row in rows:
        row["k"] = [old - ref for old, ref in zip(row["logprobs"], row["ref_logprobs"], strict=True)]
        row["s"] = row["score"] - (beta * sum(row["k"]) if placement == "sequence" else 0)
    for row in rows:
        peers = [other["s"] for other in rows if algo == "reinforce_pp" or other["group"] == row["group"]]
        if algo == "rloo":
            x = row["s"] - (sum(peers) - row["s"]) / (len(peers) - 1)
        else:
            x = row["s"] if algo == "ppo" else (row["s"] - fmean(peers)) / (stdev(peers) + 1e-8) * (stdev(peers) > 0)
        rewards = [-beta * k if placement == "token" else 0.0 for k in row["k"]]
        rewards[-1] += x
        values = [*row.get("values", [0.0] * len(rewards)), 0.0]
        deltas = [reward + values[t + 1] - values[t] for t, reward in enumerate(rewards)]
        decay = PPO["algo__estimator__lam"] if algo == "ppo" else 1
        row["expected"] = [sum(decay**n * delta for n, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
        row["returns"] = torch.tensor(row["expected"]) + torch.tensor(values[:-1])
    if algo == "ppo":
        every = [advantage for row in rows for advantage in row["expected"]]
        mean, deviation = fmean(every), stdev(every)
        for row in rows:
            row["expected"] = [(advantage - mean) / (deviation + 1e-8) for advantage in row["expected"]]
    return rows


def aggregate(terms, aggregation):
    if aggregation == "sequence_mean":
        return sum(term.mean() for term in terms) / len(terms)
    return sum(term.sum() for term in terms) / (len(terms) * 8 if aggregation == "constant" else sum(map(len, terms)))


@pytest.mark.parametrize(
    ("algo", "placement", "aggregation", "more"),
    [
        ("ppo", "token", "token_mean", {"train__micro_batch_tokens": 40}),
        slow("ppo", "loss", "sequence_mean", {"model__fast_path": False}),
        slow("rloo", "token", "token_mean", {"algo__recompute_logprobs": True}),
        ("rloo", "sequence", "constant", {"train__micro_batch_tokens": 1}),
        ("grpo", "loss", "token_mean", {"train__activation_checkpointing": True}),
        slow("grpo", "token", "sequence_mean", {"algo__loss__entropy_coef": 0.1}),
        ("reinforce_pp", "token", "token_mean", {"rollout__group_size": 1, "rollout__prompts_per_step": 9}),
    ],
)
def test_a_step_is_the_documented_maths(algo, placement, aggregation, more, tiny_llama, tiny_critic, tmp_path):
    beta, temperature = 0.2, 0.5
    changes = {"algo__kl__placement": placement, "algo__kl__coef": beta, "algo__loss__aggregation": aggregation}
    with optimizer_steps() as seen:
        run = train(
            tiny_llama,
            tmp_path,
            some_unscored,
            algo=algo,
            train__epochs=2,
            train__lr=3e-3,
            rollout__temperature=temperature,
            **changes | more | (PPO | {"critic__name": tiny_critic} if algo == "ppo" else {}),
        )
    policy_steps, critic_steps = (seen[0::2], seen[1::2]) if algo == "ppo" else (seen, [])
    dumped, metrics = dump(tmp_path, 2), run.metrics[1]
    sampler, reference = load(tiny_llama, policy_steps[2][0]), load(tiny_llama)
    for row in dumped:
        for key, model in (("logprobs", sampler), ("ref_logprobs", reference)):
            expected = oracle.logprobs(model, row["prompt_ids"], row["completion_ids"], temperature)
            assert row[key] == pytest.approx(expected.tolist(), abs=1e-4)
    rows = slow_advantages(dumped, algo, placement, beta)
    assert 2 < len(rows) < len(dumped)
    for row in dumped:
        assert row["advantages"] == pytest.approx(row.get("expected", [0] * len(row["logprobs"])), abs=1e-4)
    assert metrics["kl/mean"] == pytest.approx(fmean(sum(row["k"]) for row in rows), abs=1e-5)
    assert metrics["reward/mean"] == pytest.approx(fmean(row["score"] for row in dumped if row["score"] is not None))
    assert abs(run.metrics[0]["kl/mean"]) < 1e-4 and metrics["policy/logprob_gap"] < 1e-4
    assert metrics["policy/clip_fraction"] > 0

    for weights, gradients in policy_steps[2:]:  # The second epoch is off-policy, so it meets the clip.
        model, terms = load(tiny_llama, weights), []
        for row in rows:
            distribution = oracle.distributions(model, row["prompt_ids"], row["completion_ids"], temperature)
            current = distribution[range(len(distribution)), row["completion_ids"]]
            ratio, advantages = (current - torch.tensor(row["logprobs"])).exp(), torch.tensor(row["advantages"])
            term = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            gap = torch.tensor(row["ref_logprobs"]) - current
            term = term + (beta * (gap.exp() - 1 - gap) if placement == "loss" else 0)
            terms.append(term + more.get("algo__loss__entropy_coef", 0) * (distribution.exp() * distribution).sum(-1))
        aggregate(terms, aggregation).backward()
        assert oracle.relative_error(gradients, [weight.grad for weight in model.parameters()]) < 1e-5
    norms = [torch.cat([part.flatten() for part in gradients]).norm().item() for _, gradients in policy_steps[2:]]
    assert metrics["policy/grad_norm"] == pytest.approx(fmean(norms), rel=1e-4)

    for epoch, (weights, gradients) in enumerate(critic_steps[2:]):
        critic, terms = load(tiny_critic, weights, transformers.AutoModelForSequenceClassification), []
        for row in rows:
            hidden = critic.model(torch.tensor([row["prompt_ids"] + row["completion_ids"]]))[0][0]
            values, old = critic.score(hidden)[len(row["prompt_ids"]) - 1 : -1, 0], torch.tensor(row["values"])
            assert epoch or torch.allclose(values, old, atol=1e-4)
            clipped = old + (values - old).clamp(-0.2, 0.2)
            terms.append(torch.maximum((values - row["returns"]) ** 2, (clipped - row["returns"]) ** 2) / 2)
        aggregate(terms, aggregation).backward()
        assert oracle.relative_error(gradients, [weight.grad for weight in critic.parameters()]) < 1e-5


def low_tokens(completion_ids, **_):
    return [fmean(token < 100 for token in ids) for ids in completion_ids]


@pytest.mark.parametrize("algo", [slow("ppo"), slow("rloo"), "grpo", slow("reinforce_pp")])
def test_each_estimator_learns(algo, tiny_llama, tmp_path):
    changes = {"rollout__max_new_tokens": 4, "rollout__group_size": 8, "rollout__stop_ids": [], "log__tokens": False}
    changes |= {"critic__lr": 1e-3} if algo == "ppo" else {}
    run = train(tiny_llama, tmp_path, low_tokens, algo=algo, train__steps=25, train__lr=1e-2, **changes)
    rewards = [row["reward/mean"] for row in run.metrics]
    assert fmean(rewards[:2]) < 0.55 and fmean(rewards[-3:]) > 0.85


def test_skipping_zero_advantages_changes_no_gradient(tiny_llama, tmp_path, monkeypatch):
    def sparse(prompts, completion_ids, **_):
        return [
            score if prompt == "a" else 0.35 for prompt, score in zip(prompts, checksum(completion_ids), strict=True)
        ]

    gradients, fed = [], []
    forward = rlhf.models.policy.Policy.forward

    def counted(self, examples, objective=None):
        fed[-1] += len(examples) * (objective is not None)
        return forward(self, examples, objective)

    monkeypatch.setattr("rlhf.models.policy.Policy.forward", counted)
    for name in ("skipping", "whole"):
        fed.append(0)
        with optimizer_steps() as seen:
            train(tiny_llama, tmp_path / name, sparse, algo__kl__coef=0, rollout__prompts_per_step=5, train__steps=1)
        gradients.append(seen[0][1])
        monkeypatch.setattr("rlhf.training.rl.update.Update._with_gradient", lambda _, rows: rows.tolist())
    assert fed[0] <= 3 and fed[1] == 15
    assert oracle.relative_error(*gradients) < 1e-5


@pytest.mark.slow
def test_equal_scores_step_with_zero_gradients_and_no_scores_take_no_step(tiny_llama, tmp_path):
    with optimizer_steps() as seen:
        run = train(tiny_llama, tmp_path / "equal", lambda prompts, **_: [0.35] * len(prompts), algo__kl__coef=0)
    assert len(seen) == 2 and not any(gradient.any() for _, gradients in seen for gradient in gradients)
    assert "kl/mean" not in run.metrics[0] and "ref_logprobs" not in dump(run.folder, 1)[0]
    with optimizer_steps() as seen, pytest.raises(rlhf.TrainingError, match="no completion had a score"):
        train(tiny_llama, tmp_path / "none", lambda prompts, **_: [None] * len(prompts), algo="ppo")
    assert not seen and untimed(tmp_path / "none")[1]["batch/unscored"] == 1


def test_per_token_rewards_add_to_the_return_and_enter_no_baseline(tiny_llama, tmp_path):
    train(
        tiny_llama, tmp_path, lambda completion_ids, **_: [[0.5] * len(ids) for ids in completion_ids], train__steps=1
    )
    for row in dump(tmp_path, 1):
        assert row["advantages"] == [0.5 * left for left in range(len(row["completion_ids"]), 0, -1)]


def test_tokens_are_trained_as_sampled_with_the_stop_token_even_if_it_is_the_pad_token(tmp_path):
    model = tiny_model("gpt2", pad_token_id=END, resid_pdrop=0.5)
    model.transformer.ln_f.bias.data = model.lm_head.weight[END].detach() * 2  # Makes the stop token likely.
    model.save_pretrained(tmp_path / "model")
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path / "model")
    run = train(str(tmp_path / "model"), tmp_path / "run", train__steps=1, rollout__stop_ids=[], rollout__group_size=6)
    rows = dump(run.folder, 1)
    assert {row["finish_reason"] for row in rows} == {"stop", "length"}
    for row in rows:
        ids = row["completion_ids"]
        assert (ids[-1] == END) == (row["finish_reason"] == "stop") and "<|end|>" not in row["completion"]
        assert len(row["advantages"]) == len(ids) and row["advantages"][-1] == row["advantages"][0]
        assert row["logprobs"] == pytest.approx(oracle.logprobs(model, row["prompt_ids"], ids).tolist(), abs=1e-4)
    assert any(
        tokenizer.encode(row["completion"]) != row["completion_ids"] for row in rows if row["finish_reason"] == "length"
    )
    assert run.metrics[0]["policy/logprob_gap"] < 1e-4 and run.metrics[0]["policy/clip_fraction"] == 0


@pytest.mark.parametrize(("precision", "rank"), [slow("fp32", 0), ("bf16", 0), slow("bf16", 2)])
def test_a_bfloat16_checkpoint_moves_at_a_small_rate(precision, rank, tmp_path):
    start = tiny_model().bfloat16()
    start.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    changes = {
        "train__precision": precision,
        "train__lr": 1e-6,
        "model__lora__rank": rank,
        "algo__recompute_logprobs": True,
    }
    with optimizer_steps() as seen:
        run = train(str(tmp_path / "model"), tmp_path / "run", algo="ppo", **changes)
    assert {weight.dtype for weights, _ in seen for weight in weights} == {torch.float32}
    before, after = (model.model.layers[0].mlp.up_proj.weight.float() for model in (start, run.model))
    assert (before != after).float().mean() > 0.9 and run.metrics[0]["policy/logprob_gap"] < 0.3


def test_recomputing_the_mlps_changes_no_weight(tiny_llama, tmp_path, monkeypatch):
    kept = train(tiny_llama, tmp_path / "kept", algo="ppo")
    checkpointed = []
    monkeypatch.setattr("rlhf.memory.estimate.CPU_MOST_ACTIVATIONS", 0)
    monkeypatch.setattr(
        "rlhf.training.setup.checkpoint_layers", lambda mlps: checkpointed.append(mlps) or checkpoint_layers(mlps)
    )
    recomputed = train(tiny_llama, tmp_path / "recomputed", algo="ppo")
    assert [len(mlps) for mlps in checkpointed] == [2, 2]
    torch.testing.assert_close(*(run.model.state_dict() for run in (recomputed, kept)), atol=0, rtol=0)


def test_lora_s_reference_is_the_starting_policy_with_its_adapter(tiny_llama, tmp_path):
    import peft

    start = peft.get_peft_model(
        load(tiny_llama), peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    )
    start.save_pretrained(tmp_path / "adapter")
    run = train(str(tmp_path / "adapter"), tmp_path / "run", algo="ppo", model__lora__rank=2, train__lr=1e-2)
    for row in dump(run.folder, 2):
        ids = (row["prompt_ids"], row["completion_ids"])
        assert row["ref_logprobs"] == pytest.approx(oracle.logprobs(start, *ids).tolist(), abs=1e-4)
        assert row["ref_logprobs"] != pytest.approx(oracle.logprobs(load(tiny_llama), *ids).tolist(), abs=1e-2)
        assert row["ref_logprobs"] != pytest.approx(row["logprobs"], abs=1e-3)


def test_the_critic_warms_up_alone_and_the_schedule_advances_once_per_optimiser_step(tiny_llama, tmp_path):
    changes = {
        "train__schedule": "linear",
        "train__warmup_steps": 2,
        "train__minibatches": 2,
        "critic__warmup_steps": 1,
    }
    run = train(tiny_llama, tmp_path, algo="ppo", train__steps=4, **changes)
    assert "policy/grad_norm" not in run.metrics[0] and run.metrics[0]["critic/grad_norm"] > 0
    assert abs(run.metrics[1]["kl/mean"]) < 1e-4
    assert [row["policy/lr"] for row in run.metrics[1:]] == pytest.approx([0.5e-3, 0.75e-3, 0.25e-3])


def test_the_gradient_is_clipped_after_its_norm_is_logged(tiny_llama, tmp_path):
    with optimizer_steps() as seen:
        run = train(tiny_llama, tmp_path, train__steps=1, train__max_grad_norm=0.01)
    assert torch.cat([part.flatten() for part in seen[0][1]]).norm() == pytest.approx(0.01, rel=1e-3)
    assert run.metrics[0]["policy/grad_norm"] > 0.1


def test_the_kl_coefficient_adapts(tiny_llama, tmp_path):
    run = train(tiny_llama, tmp_path, algo__kl__target=5.0, algo__kl__horizon=120)
    assert [row["kl/coef"] for row in run.metrics] == pytest.approx([0.01, 0.01 * (1 - 0.2 * 12 / 120)])


def test_a_non_finite_gradient_is_skipped_and_counted_and_repeated_ones_stop_the_run(tiny_llama, tmp_path, monkeypatch):
    def poison(step, _):
        monkeypatch.setattr(
            "rlhf.training.rl.loss.kl_loss", lambda logprobs, *_: logprobs * (0 if step == 2 else math.nan)
        )

    with optimizer_steps() as seen, pytest.raises(rlhf.TrainingError, match="not finite 3 times"):
        train(tiny_llama, tmp_path, callbacks=[poison], train__steps=9, checkpoint__every=1)
    assert [row["policy/skipped_updates"] for row in untimed(tmp_path)] == [0, 1, 1, 2, 3] and len(seen) == 2
    weights, _ = rlhf.runs.checkpoint.store.read_checkpoint(tmp_path)
    assert all(weight.isfinite().all() for weight in weights.values())


def test_dynamic_sampling_replaces_equal_groups_a_bounded_number_of_times(tiny_llama, tmp_path):
    def varies_for(wanted):
        return lambda prompts, **_: [float(index) * (prompt in wanted) for index, prompt in enumerate(prompts)]

    changes = {
        "data": list("abcdefghijkl"),
        "data__shuffle": False,
        "rollout__prompts_per_step": 2,
        "rollout__max_refills": 2,
    }
    run = train(tiny_llama, tmp_path, varies_for("bdk"), **changes)
    assert [row["batch/refills"] for row in run.metrics] == [1, 2]
    assert [{row["prompt"] for row in dump(tmp_path, step)} for step in (1, 2)] == [{"b", "d"}, {"e", "f"}]


@pytest.mark.slow
def test_estimators_share_their_draws_and_evaluation_leaves_them_alone(tiny_llama, tmp_path):
    (tmp_path / "eval.txt").write_text("one\ntwo\n")
    first = train(
        tiny_llama, tmp_path / "a", algo="rloo", data__eval=str(tmp_path / "eval.txt"), eval__every=1, train__lr=0
    )
    train(tiny_llama, tmp_path / "b", algo="ppo", train__lr=0)
    train(tiny_llama, tmp_path / "c", algo="ppo", train__lr=0, seed=1)
    a, b, c = ([row["completion_ids"] for row in dump(tmp_path / name, 2)] for name in "abc")
    assert a == b != c
    evaluations = [json.loads(line) for line in (first.folder / "evals/metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in evaluations] == [0, 1, 2]
    assert {row["eval/reward/mean"] for row in evaluations + first.metrics} == {evaluations[0]["eval/reward/mean"]}


def test_too_few_prompts_repeat_and_truncated_sampling_is_pointed_out(tiny_llama, tmp_path, caplog):
    caplog.set_level("INFO", "rlhf")
    train(tiny_llama, tmp_path, data=["only"], rollout__top_k=5)
    assert caplog.text.count("they repeat") == caplog.text.count("bias the gradient") == 1
    assert {row["group"] for row in dump(tmp_path, 1)} == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__name": "no/such-model"}, "model.name: cannot load"),
        ({"rollout__max_new_tokens": 256}, "rollout.max_new_tokens"),
        ({"model__lora__rank": 2, "model__lora__targets": ["c_attn"]}, "q_proj"),
    ],
)
def test_a_mistake_names_its_key_and_leaves_the_folder_free(changes, message, tiny_llama, tmp_path):
    with pytest.raises(rlhf.UserError, match=message):
        train(tiny_llama, tmp_path, **changes)
    assert not list(tmp_path.iterdir())


def test_a_critic_must_share_the_tokenizer(tiny_llama, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["extra"])
    tokenizer.save_pretrained(save_tiny(tmp_path / "critic"))
    with pytest.raises(rlhf.UserError, match=r"critic\.name: its tokenizer"):
        train(tiny_llama, tmp_path / "run", algo="ppo", critic__name=str(tmp_path / "critic"))


def test_running_out_of_memory_names_the_phase_and_the_keys(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.training.rl.update.Update.run", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(rlhf.TrainingError, match=r"memory in the update phase.*train\.micro_batch_tokens"):
        train(tiny_llama, tmp_path)


@pytest.mark.slow
def test_rotary_scaling_that_changes_with_length_touches_only_the_rows_that_reach_it(tmp_path, caplog):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    model = save_tiny(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=30)
    train(model, tmp_path / "short", data=["a", "bc"], train__steps=1)
    assert "plain path" not in caplog.text
    run = train(model, tmp_path / "mixed", data=["a", "b" * 40], train__steps=1)
    assert "plain path" in caplog.text
    assert abs(run.metrics[0]["kl/mean"]) < 1e-4 and run.metrics[0]["policy/logprob_gap"] < 1e-4


@pytest.mark.slow
def test_a_home_folder_is_found_and_a_quantised_model_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_tiny(tmp_path / "model")
    assert train("~/model", tmp_path / "run", train__steps=1).metrics
    config = json.loads((tmp_path / "model/config.json").read_text())
    (tmp_path / "model/config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(rlhf.UserError, match="quantised"):
        train("~/model", tmp_path / "other")


@pytest.mark.slow
def test_refills_without_a_limit_end_where_no_group_ever_differs(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.rollout.training_worker.MAX_FRUITLESS_REFILLS", 3)
    changes = {"rollout__max_refills": 10**9, "rollout__max_new_tokens": 1, "train__steps": 1}
    run = train(tiny_llama, tmp_path, lambda completions: [0] * len(completions), **changes)
    assert run.metrics[0]["batch/refills"] == 3


def test_an_evaluation_of_millions_is_refused_before_it_samples(tiny_llama, tmp_path):
    prompts = [f"prompt {number}" for number in range(40)]
    with pytest.raises(rlhf.UserError, match="1,310,720 completions in one evaluation"):
        train(tiny_llama, tmp_path, data=prompts, data__holdout=20, eval__samples=65536)
