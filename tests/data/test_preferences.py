import pytest
import torch

from rlhf.config.schema.data import PreferencesConfig
from rlhf.data.preferences import DPOData
from rlhf.errors import UserError
from rlhf.models.packed.layout import Layout
from rlhf.training.dpo.logprobs import PackedRow
from tests.data.loading import assistant, trained_text, user
from tests.data.test_reward_model import MESSAGE_FORMS, TEXT
from tests.support.supervised import write_rows
from tests.support.tiny import tiny_tokenizer


@pytest.fixture
def load(tmp_path):
    def load(rows, template=False, max_tokens=200, takes_labels=True, **data):
        """Rows as text are a CSV file."""
        if isinstance(rows, str):
            (tmp_path / "rows.csv").write_text(rows)
        path = str(tmp_path / "rows.csv") if isinstance(rows, str) else write_rows(tmp_path / "rows.jsonl", rows)
        config, tokenizer = PreferencesConfig(train=path, **{"shuffle": False} | data), tiny_tokenizer(template)
        options = {"takes_labels": takes_labels, "max_tokens": max_tokens, "seed": 0, "template_kwargs": {}}
        return DPOData(config, tokenizer, **options).train

    return load


def read(row):
    """The prompt as the model gets it, and each answer as it is learned, with its label."""
    tokenizer, first = tiny_tokenizer(), row.answers[0].sequences[0]
    answers = [(trained_text(answer.sequences, tokenizer), answer.is_chosen) for answer in row.answers]
    return tokenizer.decode(first.ids[: first.prompt_length]), answers


def test_an_answer_that_was_cut_as_it_was_generated_gets_no_stop_token(load):
    (pair,) = load(
        [TEXT | {"group": 0, "chosen_finish_reason": "length", "rejected_finish_reason": "stop"}], template=True
    )
    assert read(pair)[1] == [("good", True), ("bad<|end|>", False)]


@pytest.mark.parametrize("row", [TEXT, TEXT | {"label": "quiz", "answer": "7"}, *MESSAGE_FORMS])
def test_every_form_of_a_pair_gives_the_same_chat(row, load):
    (pair,) = load([row], template=True, system_prompt="S", prompt_template="{prompt}?")
    start = "<|bos|><|system|>S<|end|><|user|>Q?<|end|><|assistant|>"
    assert read(pair) == (start, [("good<|end|>", True), ("bad<|end|>", False)])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "bad", "label": False},
        {"prompt": [user("Q")], "completion": [assistant("bad")], "label": 0},
        {"prompt": "Q", "completion": [user("Q"), assistant("bad")], "label": "No"},
        {"messages": [user("Q"), assistant("bad")], "kto_tag": False},
        {"messages": [user("Q"), assistant("bad")], "completion": "bad", "label": False},
        {"Instruction": "Q", "Output": "bad", "Desirable": 0.0},
    ],
)
def test_every_form_of_a_labelled_answer_gives_the_same_chat(row, load):
    (one,) = load([row], template=True)
    assert read(one) == ("<|bos|><|user|>Q<|end|><|assistant|>", [("bad<|end|>", False)])


def test_transcripts_get_no_template_and_a_separator_is_learned(load):
    (pair,) = load([{"chosen": "Human: Q\nAssistant: it is", "rejected": "Human: Q\nAssistant: it was"}], template=True)
    assert read(pair) == ("Human: Q\nAssistant:", [(" it is<|end|>", True), (" it was<|end|>", False)])
    assert read(load([TEXT], separator=" ")[0]) == ("Q", [(" good<|end|>", True), (" bad<|end|>", False)])


def test_labels_as_spreadsheets_save_them(load, caplog):
    labels = ["TRUE", "FALSE", "1", "0", "1E+00", "0", "1,0", "0.00", " Yes ", "no", "WAHR", "FAUX", ""]
    rows = load("prompt;completion;label\n" + "".join(f"Q;A;{label}\n" for label in labels))
    assert [row.answers[0].is_chosen for row in rows] == [True, False] * 6
    assert "1 of 13 rows that lack an answer or a label (first: " in caplog.text


@pytest.mark.parametrize("label", [-1, 2, 0.5, "1.000", "maybe", [True]])
def test_a_label_that_would_be_a_guess_is_refused(label, load):
    rows = [{"prompt": "Q", "completion": "A", "label": value} for value in (True, label)]
    with pytest.raises(UserError, match=r"line 2.*'label' is .*Write true or false"):
        load(rows)


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ({"prompt": "Q", "completion": "A", "thumb": True}, "data.label_column"),
        ({"prompt": "Q", "said": "A", "label": True}, "data.completion_column"),
        ({"asked": "Q", "completion": "A", "label": True}, "data.prompt_column"),
        ({"prompt": "Q", "chosen": "A", "worse": "B"}, "data.rejected_column"),
        (MESSAGE_FORMS[0], "model.chat_template"),
    ],
)
def test_an_error_names_the_key_that_helps(row, key, load):
    with pytest.raises(UserError, match=key):
        load([row])


def test_reward_model_that_say_nothing_are_dropped_and_long_ones_lose_their_end(load, caplog):
    changes = [
        {"chosen": "a long answer"},
        {"chosen": "bad"},
        {"chosen": "the same, then a", "rejected": "the same, then b"},
        {"prompt": "too long a prompt"},
        {"prompt": ""},
        {"rejected": " "},
    ]
    (pair,) = load([TEXT | change for change in changes], max_tokens=8)
    assert read(pair) == ("Q", [("a long ", True), ("bad<|end|>", False)])
    reasons = ("have equal answers", "are equal once cut", "have no answer within 8", "have no prompt", "lack an")
    assert all(f"1 of 6 rows that {reason}" in caplog.text for reason in reasons)


def test_a_pairs_prompt_and_the_opening_of_its_answers_are_computed_once(load):
    (pair,) = load([{"prompt": "Why?", "chosen": " it is so", "rejected": " it is not"}])
    layout = Layout(PackedRow(pair).examples, torch.device("cpu"))
    assert tiny_tokenizer().decode(layout.ids) == "Why? it is sonot"
    assert len(layout.read) == len(" it is ") + len("so") + 1 + len("not") + 1


def test_each_row_lends_its_answer_to_one_other(load):
    rows = load([{"prompt": "Q", "completion": str(number), "label": True} for number in range(20)], shuffle=True)
    lenders = [rows.neighbour(index) for index in range(20)]
    assert sorted(lenders) == list(range(20)) and all(lender != index for index, lender in enumerate(lenders))
    assert sum(lender == index - 1 for index, lender in enumerate(lenders)) < 5  # Those often share a prompt.
