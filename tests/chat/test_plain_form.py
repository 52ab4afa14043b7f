"""What a row stores twice, out of order or in an unusual place gives the tokens of its plain form."""

import pytest

from rlhf.errors import UserError
from tests.chat.templates import real_tokenizer
from tests.data.loading import assistant, demonstrations, pairs, preferences, prompts, user
from tests.support.supervised import write_rows

ASK, TALK = [user("What is it?")], [user("What is it?"), assistant("A cat.")]
ANSWERS = {"chosen": "A cat.", "rejected": "A dog."}
TOOLS = [{"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture
def tokens(tmp_path):
    def tokens(load, *rows):
        example = load(write_rows(tmp_path / "rows.jsonl", rows), real_tokenizer("qwen3")).train[0]
        if load is preferences:
            return [answer.sequences for answer in example.answers]
        return example if load is demonstrations else example.ids

    return tokens


@pytest.mark.parametrize("load", [prompts, demonstrations, pairs, preferences])
@pytest.mark.parametrize(
    ("stored", "plain"),
    [
        ({"prompt": [*ASK, assistant("<think>Hm.</think>A cat.")]}, {"prompt": ASK}),
        ({"prompt": [*ASK, assistant("A cat.<|im_end|>")]}, {"prompt": ASK}),
        ({"prompt": ASK, "history": [*TALK, *ASK]}, {"prompt": [*TALK, *ASK]}),
        ({"prompt": [*TALK, user("Sure?")], "history": TALK}, {"prompt": [*TALK, user("Sure?")]}),
        ({"instruction": ASK, "input": "It purrs."}, {"prompt": "What is it?\n\nIt purrs."}),
        ({"prompt": ASK, "enable_thinking": "False"}, {"prompt": ASK, **NO_THINKING}),
        ({"prompt": ASK, "extra_body": NO_THINKING}, {"prompt": ASK, **NO_THINKING}),
        ({"prompt": ASK, "reasoning_effort": "high"}, {"prompt": ASK}),
        ({"prompt": ASK, "info": {"functions": TOOLS}}, {"prompt": ASK, "tools": TOOLS}),
    ],
)
def test_a_prompt(tokens, load, stored, plain):
    answers = ANSWERS | {"answer": "A cat."}
    assert tokens(load, stored | answers) == tokens(load, plain | answers)


def test_answers_that_repeat_the_start_of_the_reply(tokens):
    started = {"prompt": [*ASK, assistant("It is")]}
    row = {"chosen": "It is a cat.", "rejected": "It is a dog.", "answer": "It is a cat."}
    for load in (demonstrations, pairs, preferences):
        assert tokens(load, started | row) == tokens(load, {"prompt": ASK} | row)
    assert tokens(prompts, started | row) == tokens(prompts, started)


def call(name, number, **fields):
    return {"name": name, "arguments": {"number": number}, **fields}


def result(number, **fields):
    return {"role": "tool", "content": f"Result {number}", **fields}


CALLS = [call("look", 0), call("look", 1), call("hear", 2)]
WITH_IDS = assistant("", tool_calls=[one | {"id": number} for number, one in enumerate(CALLS)])


@pytest.mark.parametrize(
    "turn",
    [
        [WITH_IDS, *(result(number, tool_call_id=number) for number in (2, 0, 1))],
        [WITH_IDS, *(result(number, id=number) for number in (2, 0, 1))],
        [WITH_IDS, *(result(number, tool_call_ids=[number]) for number in (2, 0, 1))],
        [WITH_IDS, *(result(number, id=f"message {9 - number}") for number in (0, 1, 2))],
        [assistant("", tool_calls=CALLS), *(result(number, tool_name=CALLS[number]["name"]) for number in (2, 0, 1))],
    ],
)
def test_results_follow_their_calls_by_whatever_ties_them(tokens, turn):
    plain = [assistant("", tool_calls=CALLS), *map(result, range(3))]
    stored, plain = ({"messages": [*ASK, *middle, TALK[1]]} for middle in (turn, plain))
    assert tokens(demonstrations, stored) == tokens(demonstrations, plain)


def test_text_between_calls_and_their_results_is_of_the_same_turn(tokens):
    stored = [*ASK, assistant("", tool_calls=CALLS[:1]), assistant("Wait."), result(0), TALK[1]]
    plain = [*ASK, assistant("Wait.", tool_calls=CALLS[:1]), result(0), TALK[1]]
    assert tokens(demonstrations, {"messages": stored}) == tokens(demonstrations, {"messages": plain})


def test_a_mark_in_metadata_that_is_stored_as_text(tokens):
    with pytest.raises(UserError, match="'metadata', which nothing reads"):
        tokens(demonstrations, {"messages": [*ASK, assistant("A cat.", metadata='{"mask": true}')]})


def test_conversations_of_which_only_some_have_their_answer(tokens):
    rows = [{"messages": [*TALK, user("Sure?")], "response": "Yes."}, {"messages": TALK, "response": "A cat."}]
    whole = {"messages": [*TALK, user("Sure?"), assistant("Yes.")]}
    assert tokens(demonstrations, *rows) == tokens(demonstrations, whole)
    assert tokens(demonstrations, *reversed(rows)) == tokens(demonstrations, {"messages": TALK})
