"""`rlhf dpo` against padded transformers passes, and its promises about the reference."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
import transformers

from rlhf.cli.main import main
from rlhf.training.dpo import logprobs as reference
from tests.support.oracle import relative_error
from tests.support.small_runs import optimizer_steps, untimed
from tests.support.supervised import LABELLED, PAIRS, command, read_rows, run
from tests.support.tiny import BOS, END, save_tiny, tiny_tokenizer
from tests.training.marks import slow

pytestmark = pytest.mark.usefixtures("no_report")
load = transformers.AutoModelForCausalLM.from_pretrained
encode = tiny_tokenizer().encode


def padded_logprobs(model, answers):
    """Of one padded batch. An answer is a list of (ids, whether they are learned)."""
    ids = [torch.tensor([token for tokens, _ in answer for token in tokens]) for answer in answers]
    learned = [torch.tensor([flag for tokens, flag in answer for _ in tokens]) for answer in answers]
    mask = [torch.ones_like(row) for row in ids]
    ids, learned, mask = (torch.nn.utils.rnn.pad_sequence(rows, batch_first=True) for rows in (ids, learned, mask))
    logprobs = model(input_ids=ids, attention_mask=mask).logits[:, :-1].log_softmax(-1)
    return (logprobs.gather(2, ids[:, 1:, None])[..., 0] * learned[:, 1:]).sum(1)


def plain(prompt, answer):
    return [(encode(prompt), False), ([*encode(answer), END], True)]


def log_ratios(model, start, answers):
    return padded_logprobs(model, answers) - padded_logprobs(start, answers).detach()


def at_second_step(base, updates):
    """The policy as it then was, and its gradient."""
    model, (weights, gradient) = load(base), updates[1]
    for weight, ours in zip(model.parameters(), weights, strict=True):
        weight.data.copy_(ours)
    return model, gradient


def gradient_of(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("llama", {}), slow("gpt2", {"train__micro_batch_tokens": 30}), slow("llama", {"model__fast_path": False})],
)
def test_loss_gradient_and_held_out_figures_equal_padded_passes(model_type, changes, tmp_path):
    base = save_tiny(tmp_path / "base", model_type)
    with optimizer_steps() as updates:
        folder = run("dpo", base, tmp_path / "run", dpo__label_smoothing=0.2, dpo__sft_coef=0.1, **changes)
    answers = [plain(pair["prompt"], pair[side]) for pair in PAIRS for side in ("chosen", "rejected")]
    start, (model, gradient), (first, second) = load(base), at_second_step(base, updates), untimed(folder)
    chosen, rejected = 0.1 * log_ratios(model, start, answers).view(-1, 2).T
    loss = F.binary_cross_entropy_with_logits(chosen - rejected, torch.full_like(chosen, 0.8))
    loss -= 0.1 * padded_logprobs(model, answers[::2]).sum() / sum(len(pair["chosen"]) + 1 for pair in PAIRS)
    assert relative_error(gradient, gradient_of(loss, model)) < 1e-5
    expected = {"loss": loss, "margin": (chosen - rejected).mean(), "chosen_reward": chosen.mean()}
    for name, value in (expected | {"accuracy": (chosen > rejected).float().mean()}).items():
        assert second[f"train/{name}"] == pytest.approx(value.item(), abs=1e-5)

    before = read_rows(folder / "evals/metrics.jsonl")[0]
    assert (first["train/accuracy"], before["eval/accuracy"], before["eval/margin"]) == (0.5, 0.5, 0)
    rewards = 0.1 * log_ratios(load(folder / "model"), start, answers)
    scores = [row["score"] for row in read_rows(folder / "evals/step-000002.jsonl")]
    assert scores == pytest.approx(rewards.tolist(), abs=1e-4)
    assert second["eval/accuracy_low"] < second["eval/accuracy"] == (rewards[::2] > rewards[1::2]).float().mean()


def test_only_the_assistants_turns_of_a_longer_answer_count(tmp_path):
    base = save_tiny(tmp_path / "base", chat=True)
    conversations = [["hi", "it is", "so?", "it is good"], ["hi", "it isn't", "so?", "no"]]

    def messages(texts):
        return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]

    def tokens(texts):
        parts = [([BOS], False)]
        for asked, answered in zip(texts[::2], texts[1::2], strict=True):
            parts += plain(f"<|user|>{asked}<|end|><|assistant|>", answered)
        return parts

    rows = [dict(zip(("chosen", "rejected"), map(messages, conversations), strict=True))]
    with optimizer_steps() as updates:
        run("dpo", base, tmp_path / "run", rows, dpo__loss="ipo")
    model, gradient = at_second_step(base, updates)
    chosen, rejected = log_ratios(model, load(base), list(map(tokens, conversations)))
    assert relative_error(gradient, gradient_of((chosen / 17 - rejected / 12 - 5) ** 2, model)) < 1e-5


def test_kto_on_pairs_learns_both_answers_and_borrows_from_the_row_before(tiny_llama, tmp_path):
    rows = [{"prompt": prompt, "chosen": " fine" + prompt, "rejected": "!"} for prompt in ("a", "why?", "is it so?")]
    settings = {"dpo__loss": "kto", "train__micro_batch_tokens": 10, "data__max_tokens": 16}
    with optimizer_steps() as updates:
        folder = run("dpo", tiny_llama, tmp_path / "run", rows, **settings)
    start, (model, gradient) = load(tiny_llama), at_second_step(tiny_llama, updates)

    def cut(prompt, answer):
        return [(encode(prompt), False), ([*encode(answer), END][: 16 - len(prompt)], True)]

    sides = ("chosen", "rejected")
    lent = [cut(rows[1]["prompt"], rows[0][side]) for side in sides]
    lent += [cut(rows[2]["prompt"], rows[1][side]) for side in sides]
    lent += [[(encode("a"), False), (encode(" fineis"), True)], cut("a", "!")]  # That answer was cut in its own row.
    point = log_ratios(model, start, lent).mean().item()
    assert point > 0.05 and untimed(folder)[1]["train/reference_point"] == pytest.approx(point, abs=1e-4)
    own = log_ratios(model, start, [cut(row["prompt"], row[side]) for row in rows for side in sides])
    loss = 1 - torch.cat([0.1 * (own[::2] - point), 0.1 * (point - own[1::2])]).sigmoid().mean()
    assert relative_error(gradient, gradient_of(loss, model)) < 1e-5


@pytest.mark.parametrize(("rows", "own"), [slow(PAIRS, {}), (LABELLED, {"dpo__loss": "kto", "model__lora__rank": 2})])
def test_resuming_and_extending_are_bit_for_bit_and_read_no_answer_twice(rows, own, tiny_llama, tmp_path):
    settings = {"train__batch_size": 2, "checkpoint__every": 1, "checkpoint__keep": 9, "data__shuffle": True} | own
    settings |= {"eval__every": 1, "eval__max_prompts": 1}

    def answers_read(action):
        with patch.object(reference, "infer_logprobs", wraps=reference.infer_logprobs) as spy:
            action()
        return sum(len(call.args[1]) for call in spy.call_args_list)

    def start(name, steps):
        return answers_read(lambda: run("dpo", tiny_llama, tmp_path / name, rows, train__steps=steps, **settings))

    def resume(name):
        return answers_read(lambda: main(["resume", str(tmp_path / name), "train.steps=4"]))

    in_all, in_first_step = start("whole", 4), start("extended", 1)
    assert in_first_step < in_all == len(json.loads((tmp_path / "whole/reference.json").read_text())["logprobs"])
    later = shutil.ignore_patterns("step-*[3-4]", "summary.*", "model")
    shutil.copytree(tmp_path / "whole", tmp_path / "stopped", ignore=later)
    assert [resume("stopped"), resume("extended")] == [0, in_all - in_first_step]
    for name in ("stopped", "extended"):
        assert untimed(tmp_path / name) == untimed(tmp_path / "whole")
        for file in ("model/model.safetensors", "reference.json"):
            assert (tmp_path / name / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()


@pytest.mark.slow
def test_a_damaged_file_is_made_again_from_the_starting_model(tiny_llama, tmp_path, caplog):
    whole = run("dpo", tiny_llama, tmp_path / "whole", data__eval=None)
    folder = run("dpo", tiny_llama, tmp_path / "run", data__eval=None, train__steps=1)
    (folder / "reference.json").write_text('{"reference": ')
    assert main(["resume", str(folder), "train.steps=2"]) == 0
    assert "reference.json cannot be read" in caplog.text and untimed(folder) == untimed(whole)


@pytest.mark.slow
def test_a_fork_with_a_smaller_batch_goes_on_with_rows_that_its_parent_never_drew(tiny_llama, tmp_path):
    parent = run("dpo", tiny_llama, tmp_path / "run", data__eval=None, train__steps=1, train__batch_size=4)
    assert main(["fork", str(parent), str(tmp_path / "fork"), "train.steps=2", "train.batch_size=1"]) == 0
    assert [row["train/epoch"] for row in untimed(tmp_path / "fork")] == [0.8, 1]


@pytest.mark.slow
def test_a_refused_resume_keeps_the_references_figures(tmp_path, caplog):
    folder = run("dpo", save_tiny(tmp_path / "base"), tmp_path / "run", train__steps=1)
    kept = (folder / "reference.json").read_bytes()
    save_tiny(tmp_path / "base", seed=1)
    assert main(["resume", str(folder), "train.steps=2"]) == 2
    assert "model.name: its content has changed" in caplog.text
    assert (folder / "reference.json").read_bytes() == kept


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        (PAIRS, {"dpo__loss": "ipo", "dpo__label_smoothing": 0.1}, "dpo.label_smoothing has no effect on dpo.loss=ipo"),
        (PAIRS, {"dpo__undesirable_weight": 0}, "it needs dpo.loss=kto"),
        (PAIRS, {"dpo__label_smoothing": 0.5}, "less than 0.5"),
        (PAIRS, {"data__label_column": "good"}, "Add dpo.loss=kto"),
        (LABELLED, {}, "add dpo.loss=kto"),
        (LABELLED[:1], {"dpo__loss": "kto"}, "needs two rows"),
    ],
)
def test_mistakes_exit_with_2(rows, changes, message, tiny_llama, tmp_path, caplog):
    assert main(command("dpo", tiny_llama, tmp_path / "run", rows, **changes)) == 2
    assert message in caplog.text
