"""A column that nothing reads stops the run if it could change what is learned, and never otherwise."""

import functools
import re

import pytest

from rlhf.config.schema.stages import TrainConfig
from rlhf.config.validation import build
from rlhf.data.columns.names import plain_name
from rlhf.errors import UserError
from rlhf.rollout.column_use import names_in_code
from rlhf.types import UserObjects
from tests.data.loading import assistant, demonstrations, pairs, preferences, prompts, trained_text, user
from tests.support.small_runs import dump, train
from tests.support.supervised import write_rows
from tests.support.tiny import tiny_tokenizer

CHAT = tiny_tokenizer(chat=True)
ASKED, PASSAGE = "How old is the baker?", "Ann has baked bread since she was ten."
TALK = [user(ASKED), assistant("Forty.")]
ANSWERS = {"output": "Forty.", "chosen": "Forty.", "rejected": "No idea."}
COMMANDS = [prompts, demonstrations, pairs, preferences]


@pytest.fixture
def write(tmp_path):
    def write(*rows, name="rows.jsonl"):
        if name == "rows.jsonl":
            return write_rows(tmp_path / name, rows)
        (tmp_path / name).write_text("\n".join(rows))
        return tmp_path / name

    return write


@pytest.mark.parametrize("load", COMMANDS)
@pytest.mark.parametrize(
    "more",
    [
        {"context": "Ann is 40"},
        {"Body": PASSAGE},
        {"source_document": PASSAGE},
        {"Lesetext": PASSAGE},
        {"材料": "安从十岁起就开始烤面包了"},
        {"background_info": PASSAGE},
        {"input": 7},
        {"choices": ["30", "40"]},
        {"options": {"text": ["young", "old"]}},
        {"A": "30", "B": "40", "C": "50"},
        {"instruction": "Be brief"},
        {"loss_weight": 0.1},
        {"sample_weight": "-1"},
        {"example_weight": 0},
        {"file_content": PASSAGE},
        {"original_text": PASSAGE},
        {"code": "def age(year): return 2020 - year"},
        {"constraints": PASSAGE},
        {"opa": "30", "opb": "40"},
        {"toolConfig": {"tools": [{"toolSpec": {"name": "look", "description": "Looks", "inputSchema": {}}}]}},
    ],
    ids=str,
)
def test_a_column_that_could_matter_is_named_with_the_way_out(write, load, more):
    path = write({"question": ASKED, **ANSWERS, **more})
    way_out = re.escape(f"data.ignore_columns=[{','.join(more)}]")
    with pytest.raises(UserError, match=rf"(?s)nothing reads .*{next(iter(more))}' is .* in line 1.*{way_out}"):
        load(path, CHAT)
    assert len(load(path, CHAT, ignore_columns=list(more)).train) == 1


@pytest.mark.parametrize("load", COMMANDS)
def test_columns_about_the_row_pass(write, load):
    about = {"id": 7, "context_id": "a 1", "Source": PASSAGE, "category": "daily life", "score": 0.5, "label": "quiz"}
    about |= {"Reviewer notes": PASSAGE, "meta": {"text": PASSAGE}, "title": PASSAGE, "weight": 1, "problem": 12}
    about |= {"url": "https://example.com/a", "context": "", "input": "N/A", "full_prompt": f"Say: {ASKED}"}
    about |= {"label_text": "daily life", "num_choices": 4, "correct_option": "B", "has_input": "no"}
    about |= {"tool_choice": "auto", "embedding": [0.5] * 9, "flavours": ["rye", "oat", "nut", "fig", "malt"]}
    about |= {"mask": "User", "skip": False, "reward": 1, "Erklärung": PASSAGE}
    rows = [{"prompt": ASKED, **ANSWERS, **about, "shelf": "Bread and the people who make it"}] * 2
    assert len(load(write(*rows), CHAT).train) == 2


# The columns of public data sets, with values of our own.
PUBLIC = {
    "gsm8k": {"question": ASKED, "answer": f"{PASSAGE}\n#### 1,040"},
    "math": {"problem": ASKED, "level": "Level 5", "type": "Counting & Probability", "solution": PASSAGE},
    "math-500": {"problem": ASKED, "solution": PASSAGE, "answer": "4", "unique_id": "test/algebra/1.json"},
    "metamath": {"type": "GSM_Rephrased", "query": ASKED, "original_question": PASSAGE, "response": PASSAGE},
    "numina": {"source": "olympiads", "problem": ASKED, "solution": PASSAGE, "messages": TALK},
    "openr1": {"problem": ASKED, "answer": "4", "generations": [PASSAGE], "finish_reasons": ["stop"], "messages": TALK},
    "dapo": {"prompt": ASKED, "solution": "4", "source_prompt": [user(f"Solve. {ASKED} End so.")], "ability": "MATH"},
    "verl": {"prompt": TALK[:1], "reward_model": {"ground_truth": "4"}, "extra_info": {"answer": PASSAGE}},
    "alpaca": {"instruction": ASKED, "input": "", "output": "A", "text": f"Below is a task. {ASKED} Response: A"},
    "dolly": {"instruction": ASKED, "context": PASSAGE, "response": "Forty.", "category": "closed_qa"},
    "mbpp": {"text": ASKED, "code": "def age(year): return 2020 - year", "test_list": ["assert age(1980) == 40"]},
    "tulu personas": {"prompt": ASKED, "messages": TALK, "constraints": ["format:use a number of bullet lists"]},
    "magpie": {"instruction": ASKED, "messages": TALK, "intent": PASSAGE, "knowledge": PASSAGE},
    "wildchat": {"conversation": TALK, "header": {"user-agent": PASSAGE}, "openai_moderation": [{"hate": 0.1}] * 9},
    "whole pairs": {"chosen": TALK, "rejected": [TALK[0], assistant("No")], "score_chosen": 8},
    "ultrachat": {"prompt": ASKED, "prompt_id": "f0e37e9f", "messages": TALK},
    "tulu": {"id": "oasst1_5", "messages": TALK, "source": "ai2-adapt-dev/oasst1_converted"},
    "humaneval": {"prompt": ASKED, "canonical_solution": PASSAGE, "test": PASSAGE, "entry_point": "age"},
    "reasoning-gym": {"prompt": f"{ASKED} So.", "answer": "1,2", "reasoning_gym": {"entry": {"question": PASSAGE}}},
    "hh": {side: f"\n\nHuman: {ASKED}\n\nAssistant: {ANSWERS[side]}" for side in ("chosen", "rejected")},
    "ultrafeedback": {"prompt": ASKED, "chosen": TALK, "rejected": [TALK[0], assistant("No")], "messages": TALK},
    "orca pairs": {"system": "", "input": ASKED, **ANSWERS, "generations": [PASSAGE], "rationale": PASSAGE},
}


@pytest.mark.parametrize(
    ("load", "names"),
    [
        (prompts, PUBLIC.keys() - {"hh", "whole pairs"}),
        (demonstrations, PUBLIC.keys() - {"verl", "humaneval", "mbpp", "hh", "orca pairs"}),
        (pairs, ["hh", "ultrafeedback", "orca pairs"]),
        (preferences, ["hh", "ultrafeedback", "orca pairs"]),
    ],
)
def test_the_layouts_of_public_data_sets_pass(write, load, names):
    for name in names:
        assert len(load(write(PUBLIC[name]), CHAT).train) == 1


def test_a_passage_that_the_template_or_the_prompt_has_is_read(write):
    row = {"question": ASKED, "context": PASSAGE}
    assert PASSAGE in prompts(write(row), CHAT, prompt_template="{context} {prompt}").train[0].text
    assert prompts(write(row | {"prompt": f"{PASSAGE}\n{ASKED}"}), CHAT).train[0].text.count(PASSAGE) == 1


def test_a_passage_in_a_few_late_rows_is_found(write):
    rows = [{"question": ASKED, "context": ""}] * 500 + [{"question": ASKED, "context": PASSAGE}]
    with pytest.raises(UserError, match=r"'context' is 'Ann has .* in line 501"):
        prompts(write(*rows), CHAT)


@pytest.mark.parametrize("load", [pairs, preferences])
@pytest.mark.parametrize(
    ("column", "text"),
    [
        ("User Message", "Hi"),
        ("Wort", "Hund"),
        ("问题", "你好"),
        ("title", "Bakers"),
        ("Topic", ASKED),
        ("source", PASSAGE),
    ],
)
def test_pairs_whose_question_has_another_name(write, load, column, text):
    path = write(f"{column},Chosen,Rejected", f"{text},I think so,I think not", name="a.csv")
    with pytest.raises(UserError, match=f"data.prompt_column={column}"):
        load(path, CHAT)
    assert load(path, CHAT, prompt_column=column).train[0].prompt == text


@pytest.mark.parametrize(("first", "other"), [("prompt", "question"), ("prompt", "Prompt"), ("output", "answer")])
def test_rows_that_name_a_column_differently_are_not_dropped(write, first, other):
    row = {"prompt": "Q", "output": "A"}
    renamed = {other if column == first else column: value for column, value in row.items()}
    with pytest.raises(UserError, match=f"in line 2, where '{first}' is missing"):
        demonstrations(write(row, renamed), CHAT)


@pytest.mark.parametrize(
    ("column", "bad", "good"),
    [("label", 0, 1), ("Label", "no", "yes"), ("is_valid", False, True), ("reward", -1, 1), ("thumbs", "down", "up")],
)
def test_a_label_that_may_mark_bad_examples_is_settled_by_a_key(write, column, bad, good):
    path = write(*({"prompt": "Q", "output": text, column: mark} for text, mark in [("y", good), ("x", bad)]))
    with pytest.raises(UserError, match=f"in line 2.*data.label_column={column}"):
        demonstrations(path, CHAT)
    assert [trained_text(one, CHAT) for one in demonstrations(path, CHAT, label_column=column).train] == ["y<|end|>"]
    assert len(demonstrations(path, CHAT, ignore_columns=[column]).train) == 2


@pytest.mark.parametrize("weight", [0.1, -1, 2])
def test_a_plain_weight_matters_beside_an_answer_that_is_learned(write, weight):
    path = write({"question": ASKED, **ANSWERS, "weight": weight})
    assert len(prompts(path, CHAT).train) == 1
    for load in (demonstrations, pairs, preferences):
        with pytest.raises(UserError, match=f"'weight' is {weight} in line 1"):
            load(path, CHAT)


@pytest.mark.parametrize("load", COMMANDS[1:])
@pytest.mark.parametrize(
    "mark", [{"skip": True}, {"loss_mask": [0, 1]}, {"train_turns": [1]}, {"weights": 0.5}], ids=str
)
def test_a_mark_under_another_name(write, load, mark):
    with pytest.raises(UserError, match=f"'{next(iter(mark))}' is .* in line 1"):
        load(write({"question": ASKED, **ANSWERS, **mark}), CHAT)


@pytest.mark.parametrize(
    ("load", "more"),
    [
        (demonstrations, {"output": "Wait.", "tool_calls": [{"name": "look", "arguments": {"who": "Ann"}}]}),
        (demonstrations, {"output": "Forty.", "reasoning": ["She began at ten.", "Add thirty."]}),
        (preferences, {"output": "Forty.", "label": True, "reasoning": PASSAGE}),
        (pairs, ANSWERS | {"chosen_thinking": PASSAGE}),
    ],
)
def test_a_part_of_an_answer_in_a_column_of_its_own(write, load, more):
    with pytest.raises(UserError, match=f"'{list(more)[-1]}' is .* in line 1"):
        load(write({"question": ASKED, **more}), CHAT)


def test_classes_are_no_marks(write):
    rows = [{"prompt": "Q", "output": "A", "label": label} for label in range(3)]
    assert len(demonstrations(write(*rows), CHAT).train) == 3


def test_reasoning_under_another_name_matters_only_to_sft(write):
    path = write({"question": ASKED, "Complex_CoT": PASSAGE, "response": "Forty."})
    assert len(prompts(path, CHAT).train) == 1
    with pytest.raises(UserError, match="between <think> and </think>"):
        demonstrations(path, CHAT)


@pytest.mark.parametrize("separator", "\t;|")
def test_a_text_file_that_may_be_a_table_with_no_header(write, separator):
    path = write(f"2+2{separator}4", f"3+3{separator}6", name="a.txt")
    with pytest.raises(UserError, match=r"may be a table.*data\.prompt_column=prompt"):
        prompts(path, CHAT)
    assert prompts(path, CHAT, prompt_column="prompt").train[0].raw == f"2+2{separator}4"
    assert len(prompts(write("\tint a = 1;", "\tGo; now", name="a.txt"), CHAT).train) == 2


def test_a_misspelt_placeholder(write):
    path = write({"prompt": "Q", "unit": "km"})
    with pytest.raises(UserError, match=r"\{promt\} is no column.*\{\{promt\}\}"):
        prompts(path, CHAT, prompt_template="{promt} in {unit}")


def cites(completions, **columns):
    return _overlap(completions, **columns)


def _overlap(completions, context, **_):
    return [float(text in passage) for text, passage in zip(completions, context, strict=True)]


class TestColumnsThatCodeReads:
    def reads(self, column, objects=(), **values):
        names = names_in_code(build(TrainConfig, values), UserObjects(functions=dict(enumerate(objects))))
        return names is None or plain_name(column) in names

    @pytest.mark.parametrize(
        ("helper", "is_read"),
        [
            ("def rate(completions, context, **_): ...", True),
            ("def rate(completions, **row): return row['context']", True),
            ("def rate(**row): return 'Given {context}'.format(**row)", True),
            ("def rate(completions, **_):\n    context = 1  # The context is not read.", False),
        ],
    )
    def test_a_file_and_those_that_it_imports(self, tmp_path, helper, is_read):
        (tmp_path / "helper.py").write_text(helper)
        (tmp_path / "mine.py").write_text("from helper import rate")
        assert self.reads("Context", reward={"mine": {"path": f"{tmp_path}/mine.py:rate"}}) == is_read

    def test_a_function_from_python(self):
        assert self.reads("context", [cites]) and not self.reads("body", [cites])
        assert self.reads("body", [functools.partial(cites, column="body")])

    @pytest.mark.usefixtures("no_report")
    def test_a_run_starts_only_if_its_reward_reads_the_column(self, tmp_path, tiny_llama):
        rows = [{"question": "Who?", "context": "Ann ran."}]
        with pytest.raises(UserError, match="nothing reads"):
            train(tiny_llama, tmp_path / "refused", data=rows)
        train(tiny_llama, tmp_path / "run", reward=cites, data=rows, train__steps=1)
        assert len(dump(tmp_path / "run", 1)) == 12

    def test_other_readers(self):
        assert self.reads("context", reward={"judge": {"template": "{context} {completion}"}})
        assert self.reads("context", reward={"theirs": {"path": "library.rewards:rate"}})
        assert self.reads("context", env={"name": "gem:game"})
        assert not self.reads("context", reward={"math": {}, "judge": {}})
