import pytest

from rlhf.config.schema.data import PairsConfig
from rlhf.data.reward_model import RewardModelData
from rlhf.errors import UserError
from tests.support.supervised import write_rows
from tests.support.tiny import tiny_tokenizer

ASKED = [{"role": "user", "content": "Q"}]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("good", "bad"))
TEXT = {"prompt": "Q", "chosen": "good", "rejected": "bad"}
MESSAGE_FORMS = [
    {"prompt": ASKED, "chosen": "good", "rejected": "bad"},
    {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
    {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    {"prompt": "Q", "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    {"conversations": [{"from": "human", "value": "Q"}], "chosen": GOOD[0], "rejected": BAD[0]},
    {"messages": ASKED + GOOD, "chosen": "good", "rejected": "bad"},
    {"messages": ASKED + BAD, "chosen": GOOD, "rejected": BAD},
    {"messages": ASKED + GOOD, "rejected_response": "bad"},
    {"messages": ASKED + GOOD, "rejected_messages": ASKED + BAD},
    {"input": {"messages": ASKED, "parallel_tool_calls": True}, "preferred_output": GOOD, "non_preferred_output": BAD},
]


@pytest.fixture
def load(tmp_path):
    def load(rows, template=False, max_tokens=200, **data):
        config = PairsConfig(train=write_rows(tmp_path / "rows.jsonl", rows), shuffle=False, **data)
        return RewardModelData(config, tiny_tokenizer(template), max_tokens=max_tokens, seed=0, template_kwargs={})

    return load


def texts(pair):
    return [tiny_tokenizer().decode(ids) for ids in pair.ids]


@pytest.mark.parametrize("row", [TEXT, {"query": "Q", "response": "good", "rejected_response": "bad"}, *MESSAGE_FORMS])
def test_every_form_of_a_pair_gives_the_same_chat(row, load):
    start = "<|bos|><|system|>S<|end|><|user|>Q?<|end|><|assistant|>"
    data = load([row], template=True, system_prompt="S", prompt_template="{prompt}?")
    assert texts(data.train[0]) == [f"{start}good<|end|>", f"{start}bad<|end|>"]


@pytest.mark.parametrize(
    ("row", "settings", "start"),
    [
        (TEXT, {}, "Q"),
        (TEXT, {"separator": " | "}, "Q | "),
        (TEXT, {"template": True, "chat": False}, "Q"),
        ({"title": "T", "chosen": "good", "rejected": "bad"}, {"prompt_template": "On {title}: "}, "On T: "),
        *((row, {}, "Q\n\n") for row in MESSAGE_FORMS),
    ],
)
def test_without_a_chat_template_the_answer_follows_the_prompt(row, settings, start, load):
    assert texts(load([row], **settings).train[0]) == [f"{start}good", f"{start}bad"]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("\n\nHuman: Hi\n\nAssistant: Yes\n\nHuman: Why?\n\nAssistant:", " I think so", " I think not"),
        ("The sky is", " blue", " black"),
        ("", "Yes", "No"),
    ],
)
def test_the_shared_start_of_text_transcripts_is_the_prompt_and_they_stay_as_written(prompt, chosen, rejected, load):
    (pair,) = load([{"chosen": prompt + chosen, "rejected": prompt + rejected}], template=True).train
    assert (pair.prompt, pair.answers) == (prompt, (chosen, rejected))
    assert texts(pair) == [prompt + chosen, prompt + rejected]


def test_conversations_may_part_before_their_last_turn(load):
    (pair,) = load([{"chosen": ASKED + GOOD + ASKED + GOOD, "rejected": ASKED + BAD}]).train
    assert (pair.prompt, texts(pair)) == (ASKED, ["Q\n\ngood\n\nQ\n\ngood", "Q\n\nbad"])


def test_pairs_that_say_nothing_are_dropped_and_counted(load, caplog):
    rows = [("good", "bad"), ("good, in the end", "bad, in the end"), ("same", "same"), ("good", None), ("a" * 9, "b")]
    data = load([{"prompt": "Q", "chosen": chosen, "rejected": rejected} for chosen, rejected in rows], max_tokens=6)
    assert [texts(pair) for pair in data.train] == [["Qgood", "Qbad"], ["aaaaaa", "Qb"]]
    assert data.train.dropped == 3
    for note in ("are equal once cut to 6 tokens", "have equal answers", "lack an answer"):
        assert f"1 of 5 rows that {note}" in caplog.text
    assert "lose their start" in caplog.text


def test_a_holdout_keeps_a_prompts_pairs_together(load):
    rows = [{"prompt": f"Q{index % 6}", "chosen": f"good {index}", "rejected": "bad"} for index in range(30)]
    data = load(rows, holdout=10)
    assert (len(data.train), len(data.eval)) == (20, 10)
    assert not {pair.prompt for pair in data.train} & {pair.prompt for pair in data.eval}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "Q", "chosen": "good"}], r"data\.rejected_column"),
        ([TEXT, TEXT | {"chosen": GOOD}], "line 2: one answer is text"),
        ([TEXT, TEXT | {"prompt": [1]}], "line 2: message 1"),
    ],
)
def test_bad_data_is_refused_with_its_place(rows, message, load):
    with pytest.raises(UserError, match=message):
        load(rows)


def test_answers_that_open_with_a_tools_result_keep_their_prompt(load):
    result = [{"role": "tool", "content": "7"}]
    (pair,) = load([{"prompt": ASKED + GOOD, "chosen": result + GOOD, "rejected": result + BAD}]).train
    assert texts(pair) == ["Q\n\ngood\n\n7\n\ngood", "Q\n\ngood\n\n7\n\nbad"]


def test_a_pair_whose_prompt_is_blank_is_dropped(load, caplog):
    assert [pair.prompt for pair in load([TEXT | {"prompt": None}, TEXT]).train] == ["Q"]
    assert "1 of 2 rows that lack a prompt" in caplog.text


def test_pairs_with_no_prompt_are_pointed_out(load, caplog):
    load([{"id": "a", "chosen": "good", "rejected": "bad"}])
    assert "Pairs with no prompt" in caplog.text


def test_a_prompt_is_read_twice_only_if_that_is_meant(load):
    rows = [{"prompt": "Q?", "chosen": "Q? good", "rejected": "Q? bad"}]
    with pytest.raises(UserError, match=r"read twice.*ignore_columns=\[prompt\].*prompt_column=prompt"):
        load(rows)
    assert texts(load(rows, ignore_columns=["prompt"]).train[0]) == ["Q? good", "Q? bad"]
    assert texts(load(rows, prompt_column="prompt").train[0]) == ["Q?Q? good", "Q?Q? bad"]


def test_a_conversation_that_ends_with_a_third_reply_is_refused(load):
    rows = [{"messages": ASKED + GOOD, "chosen": "ish", "rejected": "ness"}]
    with pytest.raises(UserError, match="neither of the answers"):
        load(rows)
    assert load(rows, prompt_column="messages").train[0].answers == ("goodish", "goodness")
