"""Corrected steps, recomputed from the dump with plain transformers."""

from dataclasses import replace
from statistics import fmean

import pytest
import torch

from rlhf.models.policy import Policy
from rlhf.training.rl.batch import Batch
from tests.support import oracle
from tests.support.small_runs import checksum, dump, optimizer_steps, train
from tests.training.rl.test_loop import load

pytestmark = pytest.mark.usefixtures("no_report")


def equal_for_a(prompts, completion_ids, **_):
    return [0.5 if prompt == "a" else score for prompt, score in zip(prompts, checksum(completion_ids), strict=True)]


@pytest.mark.parametrize(
    ("kind", "level", "epochs"), [("truncate", "token", 2), ("mask", "sequence", 1), ("mask", "token", 1)]
)
def test_a_corrected_step_follows_the_decoupled_loss(kind, level, epochs, tiny_llama, tmp_path, monkeypatch):
    of = Batch.of

    def from_another_sampler(groups):
        batch = of(groups)
        sampled = batch.sampled + torch.randn(batch.mask.shape, generator=torch.Generator().manual_seed(0)) / 3
        return replace(batch, sampled=sampled, old=sampled)

    monkeypatch.setattr(Batch, "of", from_another_sampler)
    bounds = {"algo__correction": {"kind": kind, "level": level, "low": 0.7, "high": 1.5}}
    updates = {"train__epochs": epochs, "train__micro_batch_tokens": 50, "train__lr": 3e-3, "train__steps": 1}
    forward, fed = Policy.forward, []
    monkeypatch.setattr(Policy, "forward", lambda *given: fed.extend(given[1]) or forward(*given))
    with optimizer_steps() as seen:
        run = train(
            tiny_llama, tmp_path, equal_for_a, algo__kl__coef=0, rollout__prompts_per_step=5, **bounds | updates
        )
    rows, start = dump(tmp_path, 1), load(tiny_llama)
    is_from_the_update = (level, epochs) == ("token", 1)
    useful = next(row for row in rows if any(row["advantages"]))
    passes = sum(list(example.targets) == useful["completion_ids"] for example in fed)
    assert passes == epochs + (not is_from_the_update) and not all(any(row["advantages"]) for row in rows)
    for row in rows:
        row["old"] = oracle.logprobs(start, row["prompt_ids"], row["completion_ids"]).detach()
        assert row["logprobs"] == pytest.approx(row["old"].tolist(), abs=1e-4)
        ratio = (row["old"] - torch.tensor(row["sampler_logprobs"])).exp()
        ratio = ratio.prod().expand_as(ratio) if level == "sequence" else ratio
        row["outside"] = (ratio < 0.7) | (ratio > 1.5)
        row["w"] = ratio * ~row["outside"] if kind == "mask" else ratio.clamp(0.7, 1.5)
    w, outside = (torch.cat([row[name] for row in rows]) for name in ("w", "outside"))
    metrics = run.metrics[0]
    assert 0 < metrics["policy/corrected_fraction"] == pytest.approx(fmean(outside.tolist()))
    assert metrics["policy/effective_samples"] == pytest.approx(float(w.sum() ** 2 / w.square().sum() / len(w)), 1e-4)
    assert (metrics["policy/clip_fraction"] > 0) == (epochs > 1)

    for weights, gradients in seen:
        model, total = load(tiny_llama, weights), 0
        for row in rows:
            ratio = (oracle.logprobs(model, row["prompt_ids"], row["completion_ids"]) - row["old"]).exp()
            advantages = torch.tensor(row["advantages"])
            total -= (row["w"] * torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)).sum()
        (total / len(w)).backward()
        assert oracle.relative_error(gradients, [weight.grad for weight in model.parameters()]) < 1e-5
