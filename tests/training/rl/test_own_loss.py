"""A user's loss, against the same formula on unpadded passes of plain transformers."""

import json
from statistics import fmean

import pytest
import torch

import rlhf
from rlhf.cli.main import main
from tests.support import oracle
from tests.support.launch import overrides
from tests.support.small_runs import PROMPTS, checksum, dump, optimizer_steps, settings
from tests.support.tiny import VOCAB_SIZE
from tests.training.marks import slow
from tests.training.rl.test_correction import equal_for_a
from tests.training.rl.test_loop import aggregate, load

pytestmark = pytest.mark.usefixtures("no_report")
ROWS = [{"prompt": prompt, "care": len(prompt) % 5} for prompt in PROMPTS]


def train(model, folder, loss, reward=checksum, **changes):
    return rlhf.train(settings(model, folder, **changes), data=ROWS, rewards={"mine": reward}, loss=loss)


def over_sequences(batch, settings):
    """Every token's loss depends on its whole completion, and padding gives NaN."""
    drift = (batch.logprobs - batch.ref_logprobs).sum(1, keepdim=True)
    care = torch.tensor(batch.columns["care"])[:, None]
    ratio = (batch.logprobs - batch.old_logprobs).exp() / batch.mask
    losses = -care * batch.advantages * ratio + drift.sin() * batch.entropy
    metrics = {"entropy": batch.entropy, "mine/care": care[:, 0], "one": 1.0, "policy/loss": 2.0}
    return settings.kwargs["scale"] * losses, metrics


OVER_SEQUENCES = {
    "algo__loss": {"needs_entropy": True, "kwargs": {"scale": 0.5}, "aggregation": "sequence_mean"},
    "algo__kl__placement": "none",
    "rollout__prompts_per_step": 5,
    "train__micro_batch_tokens": 50,
}


@pytest.mark.parametrize("fast_path", [True, slow(False)])
def test_a_loss_over_sequences_is_right_in_chunks_and_micro_batches(fast_path, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.models.lm_head.CPU_CHUNK_LOGITS", 5 * VOCAB_SIZE)
    with optimizer_steps() as seen:
        run = train(tiny_llama, tmp_path, over_sequences, equal_for_a, model__fast_path=fast_path, **OVER_SEQUENCES)
    weights, gradients = seen[1]
    model, terms, entropies, cares = load(tiny_llama, weights), [], [], []
    for row in dump(tmp_path, 2):
        distribution = oracle.distributions(model, row["prompt_ids"], row["completion_ids"])
        current = distribution[range(len(distribution)), row["completion_ids"]]
        entropy = -(distribution.exp() * distribution).sum(-1)
        old, ref, advantages = (torch.tensor(row[name]) for name in ("logprobs", "ref_logprobs", "advantages"))
        care = len(row["prompt"]) % 5
        terms.append((-care * advantages * (current - old).exp() + (current - ref).sum().sin() * entropy) / 2)
        entropies += entropy.tolist()
        cares += [care] * len(current)
    loss = aggregate(terms, "sequence_mean")
    loss.backward()
    assert oracle.relative_error(gradients, [weight.grad for weight in model.parameters()]) < 1e-5
    expected = {"policy/loss": loss.item(), "loss/entropy": fmean(entropies), "mine/care": fmean(cares), "loss/one": 1}
    expected["loss/policy/loss"] = 2
    assert {name: run.metrics[1][name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda batch, _: batch.logprobs.mean(), r"shape \[\]; expected \[\d+, \d+\].*algo.loss.aggregation"),
        (lambda batch, _: [1.0], "it returned list"),
        (lambda batch, _: batch.old_logprobs * torch.ones((), requires_grad=True), "no gradient"),
        (lambda batch, _: batch.logprobs.log(), "it is NaN or infinite"),
        (lambda batch, _: (batch.logprobs * 0).sqrt(), "its gradient is NaN"),
        (lambda batch, _: (batch.logprobs, {"note": "text"}), "its metric 'note'"),
        (lambda batch, _: batch.logprobs * batch.entropy, r"test_own_loss.py, line \d+.*algo.loss.needs_entropy=true"),
        (lambda batch, _: batch.columns["cure"], r"KeyError.*columns has \['care'\]"),
        (lambda batch: batch.logprobs, r"called as loss\(batch, settings\)"),
        ("mine.py:loss", "loss must be a function"),
    ],
)
def test_a_bad_loss_is_explained_before_any_update(loss, message, tiny_llama, tmp_path):
    with optimizer_steps() as seen, pytest.raises(rlhf.UserError, match=message):
        train(tiny_llama, tmp_path, loss, model__fast_path=False, algo__kl__coef=0)
    assert not seen


def command(model, tmp_path, source, **changes):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    (tmp_path / "mine.py").write_text(f"def loss(batch, settings):\n    return {source}\n")
    paths = {"data__train": f"{tmp_path}/rows.jsonl", "algo__loss__path": f"{tmp_path}/mine.py:loss"}
    return overrides(
        settings(model, tmp_path / "run", reward__mine__path="tests.support.small_runs:checksum", **paths | changes)
    )


def test_a_run_keeps_the_file_of_its_loss(tiny_llama, tmp_path):
    assert main(["train", *command(tiny_llama, tmp_path, "-batch.advantages * batch.logprobs", train__steps=1)]) == 0
    assert (tmp_path / "run/code/algo.loss/step-000001.py").read_text() == (tmp_path / "mine.py").read_text()


@pytest.mark.parametrize(
    "loss",
    [
        lambda batch, _: batch.advantages * batch.logprobs.mean(),
        lambda batch, _: 1e-9 * batch.advantages * batch.logprobs / batch.mask.sum(),
        lambda batch, _: batch.advantages * batch.logprobs.mean(1, keepdim=True),  # Over the padding too.
        lambda batch, _: batch.advantages * (batch.logprobs - batch.logprobs.detach()) * len(batch.mask),
    ],
)
def test_a_loss_that_mixes_completions_is_refused_even_if_the_first_scores_are_equal(loss, tiny_llama, tmp_path):
    with optimizer_steps() as seen, pytest.raises(rlhf.UserError, match="another loss alone than among others"):
        train(tiny_llama, tmp_path, loss, lambda completions, **_: [1.0] * len(completions))
    assert not seen


def test_a_random_loss_is_not_taken_for_one_that_mixes(tiny_llama, tmp_path):
    run = train(tiny_llama, tmp_path, lambda batch, _: batch.logprobs * torch.rand(batch.mask.shape), train__steps=1)
    assert run.metrics[0]["policy/grad_norm"] > 0


@pytest.mark.parametrize(("is_meant", "code"), [(False, 2), (True, 0)])
def test_check_refuses_it_too_unless_it_is_meant(is_meant, code, tiny_llama, tmp_path):
    source = "batch.advantages * batch.logprobs.mean()"
    assert main(["check", *command(tiny_llama, tmp_path, source, algo__loss__mixes_rows=is_meant)]) == code
