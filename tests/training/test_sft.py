import pytest
import torch
import transformers

from rlhf.cli.main import main
from tests.support.oracle import relative_error
from tests.support.small_runs import optimizer_steps, untimed
from tests.support.supervised import command, read_rows, run
from tests.support.tiny import BOS, CHAT_TEMPLATE, END, save_tiny, tiny_tokenizer
from tests.training.marks import slow

pytestmark = pytest.mark.usefixtures("no_report")
CONVERSATIONS = [
    ["a shared start of some length: one", "yes", "and?", "no more"],
    ["a shared start of some length: two", "no, and at some length"],
    ["b", "!", "c", "?", "d", "."],
]


def padded_loss(model):
    """transformers' own loss on one padded batch, whose labels are put together by hand."""
    encode, rows = tiny_tokenizer().encode, []
    for texts in CONVERSATIONS:
        ids, labels = [BOS], [-100]
        for asked, answered in zip(texts[::2], texts[1::2], strict=True):
            prompt, answer = encode(f"<|user|>{asked}<|end|><|assistant|>"), [*encode(answered), END]
            ids, labels = ids + prompt + answer, labels + [-100] * len(prompt) + answer
        rows.append([torch.tensor(values) for values in (ids, [1] * len(ids), labels)])
    ids, mask, labels = (
        torch.nn.utils.rnn.pad_sequence(list(column), batch_first=True, padding_value=padding)
        for column, padding in zip(zip(*rows, strict=True), (END, 0, -100), strict=True)
    )
    return model(input_ids=ids, attention_mask=mask, labels=labels).loss


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("llama", {}), slow("gpt2", {"train__micro_batch_tokens": 30}), slow("llama", {"model__fast_path": False})],
)
def test_loss_and_gradient_equal_a_padded_transformers_pass(model_type, changes, tmp_path):
    base = save_tiny(tmp_path / "base", model_type, chat=True, pad_token_id=END)
    rows = [
        {"messages": [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]}
        for texts in CONVERSATIONS
    ]
    with optimizer_steps() as steps:
        folder = run("sft", base, tmp_path / "run", rows, train__steps=1, **changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    loss = padded_loss(model)
    loss.backward()
    (metrics,) = untimed(folder)
    assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(steps[0][1], [weight.grad for weight in model.parameters()]) < 1e-5
    trained = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    assert metrics["eval/loss"] == pytest.approx(padded_loss(trained).item(), rel=1e-5)


def test_a_base_model_learns_a_template_and_stops_at_its_end_token(tiny_llama, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(CHAT_TEMPLATE.replace("<|end|>", "<|system|>"))
    rows = [{"prompt": "a", "completion": "yes"}, {"prompt": "b", "completion": "no"}]
    settings = {"train__steps": None, "train__epochs": 25, "train__lr": 1e-2, "model__chat_template": str(template)}
    folder = run("sft", tiny_llama, tmp_path / "run", rows, **settings)
    assert read_rows(folder / "metrics.jsonl")[-1]["train/epoch"] == 25
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    for row in rows:
        asked = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(written) == row["completion"] + "<|system|>"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__train": None}, "data.train is required"),
        ({"data__messages_column": "a", "data__prompt_column": "b"}, "one or the other"),
        ({"data__chat": True}, "model.chat_template"),
    ],
)
def test_mistakes_exit_with_2(changes, message, tiny_llama, tmp_path, caplog):
    assert main(command("sft", tiny_llama, tmp_path / "run", **changes)) == 2
    assert message in caplog.text
