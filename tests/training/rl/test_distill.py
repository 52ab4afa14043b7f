"""Distillation, against unpadded passes of plain transformers."""

import json
import shutil
from statistics import fmean

import pytest
import torch

import rlhf
from rlhf.cli.main import main
from rlhf.runs.checkpoint.manifest import read_state
from tests.support import oracle
from tests.support.launch import overrides
from tests.support.small_runs import PROMPTS, checksum, dump, optimizer_steps, settings, untimed
from tests.support.supervised import save_encoder
from tests.support.tiny import VOCAB_SIZE, save_tiny, tiny_tokenizer
from tests.training.marks import slow
from tests.training.rl.test_loop import aggregate, load, slow_advantages

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family and width than the students, with a soft cap and a vocabulary that is padded further."""
    shape = {"hidden_size": 48, "vocab_size": VOCAB_SIZE + 3, "final_logit_softcapping": 4.0}
    return save_tiny(tmp_path_factory.mktemp("teacher"), "gemma2", seed=1, attn_logit_softcapping=None, **shape)


def keys(model, teacher, folder, has_reward=False, **changes):
    found = settings(model, folder, algo="distill", teacher__name=teacher, **changes)
    return {key: value for key, value in found.items() if has_reward or not key.startswith("reward.")}


def distill(model, teacher, folder, reward=None, **changes):
    return rlhf.train(keys(model, teacher, folder, bool(reward), **changes), data=PROMPTS, rewards=reward)


@pytest.mark.parametrize("reward", [None, {"mine": checksum}], ids=["alone", "beside a reward"])
def test_the_sampled_form_adds_to_each_advantage(reward, tiny_llama, teacher, tmp_path):
    changes = {"algo__distill__coef": 0.5, "rollout__temperature": 0.7, "rollout__group_size": 3 if reward else 1}
    run = distill(tiny_llama, teacher, tmp_path, reward, train__steps=1, algo__kl__coef=0.1, **changes)
    rows, model, kls = dump(tmp_path, 1), load(teacher), []
    if reward:
        slow_advantages(rows, "grpo", "loss", 0)
    for row in rows:
        gaps = oracle.logprobs(model, row["prompt_ids"], row["completion_ids"], 0.7) - torch.tensor(row["logprobs"])
        assert row["advantages"] == pytest.approx((torch.tensor(row.get("expected", 0)) + gaps / 2).tolist(), abs=1e-4)
        kls.append(-gaps.sum().item())
    assert run.metrics[0]["teacher/kl"] == pytest.approx(fmean(kls), abs=1e-4)


@pytest.mark.parametrize(
    ("beta", "changes", "tolerance"),
    [(1, {}, 1e-5), slow(0.3, {"model__fast_path": False}, 1e-5), slow(0, {"train__precision": "fp16"}, 2e-2)],
)
def test_the_vocabulary_form_adds_a_divergence(beta, changes, tolerance, teacher, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.models.lm_head.CPU_CHUNK_LOGITS", 20 * VOCAB_SIZE)
    student = save_tiny(tmp_path / "student", "gemma2", final_logit_softcapping=3.0, attn_logit_softcapping=None)
    form = {"algo__distill": {"form": "vocabulary", "beta": beta, "coef": 0.5}, "rollout__temperature": 0.7}
    with optimizer_steps() as seen:
        reward = {"mine": checksum} if beta else None
        run = distill(student, teacher, tmp_path / "run", reward, train__micro_batch_tokens=50, **form | changes)
    weights, gradients = seen[1]
    model, target, terms, kls = load(student, weights), load(teacher), [], []
    for row in dump(run.folder, 2):
        ids = row["prompt_ids"], row["completion_ids"]
        s = oracle.distributions(model, *ids, 0.7).exp()
        t = oracle.distributions(target, *ids, 0.7)[:, :VOCAB_SIZE].softmax(-1).detach()
        m = beta * t + (1 - beta) * s
        divergence = {0: kl(t, s), 1: kl(s, t)}.get(beta, beta * kl(t, m) + (1 - beta) * kl(s, m))
        ratio = s[range(len(s)), row["completion_ids"]] / torch.tensor(row["logprobs"]).exp()
        terms.append(divergence / 2 - ratio * torch.tensor(row["advantages"]))
        kls.append(kl(s, t).sum().item())
    aggregate(terms, "token_mean").backward()
    assert oracle.relative_error(gradients, [weight.grad for weight in model.parameters()]) < tolerance
    assert run.metrics[1]["teacher/kl"] == pytest.approx(fmean(kls), rel=tolerance)


def kl(first, second):
    return (first * (first / second).log()).sum(-1)


@pytest.mark.parametrize("form", ["sampled", slow("vocabulary")])
def test_a_lora_student_nears_its_teacher_and_resumes(form, tiny_llama, tmp_path, caplog):
    teacher = save_tiny(tmp_path / "teacher", seed=1)
    (tmp_path / "eval.txt").write_text("a")
    changes = {
        "algo__distill__form": form,
        "model__lora__rank": 4,
        "train__lr": 1e-2,
        "train__steps": 9,
        "rollout__max_new_tokens": 1,
        "rollout__prompts_per_step": 5,
        "rollout__group_size": 24,
        "data__eval": str(tmp_path / "eval.txt"),
        "eval__samples": 64,
        "checkpoint__every": 8,
    }
    run = distill(tiny_llama, teacher, tmp_path / "run", **changes)
    before, after = map(json.loads, (run.folder / "evals/metrics.jsonl").read_text().splitlines())
    assert after["eval/teacher/kl"] < 0.8 * before["eval/teacher/kl"]
    assert "same reward" not in caplog.text

    copy = shutil.copytree(run.folder, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints/step-000009")
    (copy / "summary.json").unlink()
    with optimizer_steps() as seen:
        distill(tiny_llama, teacher, copy, **changes)
    assert len(seen) == 1 and untimed(copy) == untimed(run.folder)

    save_tiny(teacher, seed=2)
    with pytest.raises(rlhf.UserError, match=r"teacher\.name: its content has changed"):
        distill(tiny_llama, teacher, copy, **changes | {"train__steps": 10})


@pytest.mark.parametrize(
    ("shape", "added", "message"),
    [
        ({}, ["extra"], "'extra' is id 261 for it and missing for the policy"),
        ({"vocab_size": VOCAB_SIZE - 1}, [], "260 embeddings"),
        ({"max_position_embeddings": 20}, [], "its context is 20 tokens"),
    ],
)
def test_an_unfit_teacher_is_refused_with_the_reason(shape, added, message, tiny_llama, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(added)
    tokenizer.save_pretrained(save_tiny(tmp_path / "teacher", **shape))
    with pytest.raises(rlhf.UserError, match=message):
        distill(tiny_llama, str(tmp_path / "teacher"), tmp_path / "run")


@pytest.mark.parametrize("differs_in", ["template", slow("tokenizer"), slow("config")])
def test_a_teacher_that_ends_with_another_token_is_refused(differs_in, tmp_path):
    student, teacher = (save_tiny(tmp_path / name) for name in ("student", "teacher"))
    tokenizer = tiny_tokenizer(chat=differs_in == "template")
    tokenizer.save_pretrained(student)
    if differs_in == "template":
        tokenizer.chat_template = tokenizer.chat_template.replace("<|end|>", "<|bos|>")
    elif differs_in == "tokenizer":
        tokenizer.eos_token = "<|bos|>"
    else:
        save_tiny(tmp_path / "teacher", eos_token_id=tokenizer.bos_token_id)
    tokenizer.save_pretrained(teacher)
    with pytest.raises(rlhf.UserError, match=r"ends an answer with '<\|bos\|>' and the student with '<\|end\|>'"):
        distill(student, teacher, tmp_path / "refused", rollout__stop_ids=[])
    as_migrated = {"data__migration": "rlhf.runs.migrations.data:Format1Loader", "train__steps": 1}
    assert (distill(student, teacher, tmp_path / "old", rollout__stop_ids=[], **as_migrated).folder / "model").exists()
    run = distill(student, teacher, tmp_path / "run", rollout__stop_ids=[tokenizer.bos_token_id], train__steps=1)
    assert (
        tokenizer.bos_token_id in json.loads((run.folder / "model/generation_config.json").read_text())["eos_token_id"]
    )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [(None, {}, r"teacher\.name is required"), ("a/b", {"algo__distill__beta": 0.5}, "form=vocabulary")],
)
def test_keys_that_do_not_go_together(name, changes, message, tmp_path):
    with pytest.raises(rlhf.UserError, match=message):
        distill("a/b", name, tmp_path, **changes)


def test_check_needs_no_reward_and_gives_the_kl(tiny_llama, teacher, tmp_path, capsys, caplog):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    arguments = overrides(keys(tiny_llama, teacher, tmp_path / "run", data__train=str(tmp_path / "prompts.txt")))
    (tmp_path / "mine.py").write_text("def loss(batch, _):\n    return batch.logprobs * batch.advantages.mean()\n")
    assert main(["check", *arguments, f"algo.loss.path={tmp_path}/mine.py:loss"]) == 2
    assert "another loss alone than among others" in caplog.text  # It shows only with the teacher's advantages.
    assert "KL to the teacher" in capsys.readouterr().out and "same reward" not in caplog.text


@pytest.mark.slow
def test_groups_of_one_learn_from_a_teacher_and_a_fork_cannot_add_a_reward_to_them(
    tiny_llama, teacher, tmp_path, caplog
):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    changes = {"data__train": str(tmp_path / "prompts.txt"), "rollout__group_size": 1, "train__steps": 1}
    measured = {"reward__mine__path": "tests.support.small_runs:checksum", "reward__mine__weight": 0}
    parent, fork = tmp_path / "run", tmp_path / "fork"
    assert main(["train", *overrides(keys(tiny_llama, teacher, parent, True, **changes | measured))]) == 0
    assert untimed(parent)[0]["policy/grad_norm"] > 0
    assert main(["fork", str(parent), str(fork), "train.steps=2", "reward.mine.weight=1"]) == 2
    assert "rollout.group_size must be at least 2" in caplog.text


def test_greedy_samples_give_no_held_out_kl_and_pick_no_checkpoint(tiny_llama, teacher, tmp_path):
    config = keys(tiny_llama, teacher, tmp_path, eval__temperature=0, train__steps=1)
    (metrics,) = rlhf.train(config, data=PROMPTS, eval_data=["b"]).metrics
    assert "eval/completion/length" in metrics and "eval/teacher/kl" not in metrics
    assert read_state(tmp_path / "checkpoints/step-000001")["best"] is None


def test_an_encoder_is_refused_as_the_teacher(tiny_llama, tmp_path):
    with pytest.raises(rlhf.UserError, match=r"teacher\.name: BertLMHeadModel"):
        distill(tiny_llama, save_encoder(tmp_path / "teacher"), tmp_path / "run")
