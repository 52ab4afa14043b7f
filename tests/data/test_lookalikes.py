"""Ordinary data that only resembles something that we convert stays as it is, or the user is told."""

import json

import pytest

from rlhf.chat.messages import as_messages
from rlhf.config.schema.data import DataConfig
from rlhf.data.prompts import load_prompts
from rlhf.errors import UserError
from tests.support.tiny import tiny_tokenizer


@pytest.fixture
def read(tmp_path):
    def prompts(name, content):
        text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_text(text)
        data = DataConfig(train=str(tmp_path / name), shuffle=False)
        loaded = load_prompts(data, tiny_tokenizer(), max_tokens=200, seed=0, template_kwargs={}).train
        return loaded.draw(0, len(loaded))

    return prompts


@pytest.mark.parametrize("text", ['{"from": "USD", "value": 100}', '[{"role": "cook", "content": "soup"}]'])
def test_json_text_is_not_taken_for_messages(read, text):
    assert read("a.jsonl", [{"prompt": text}])[0].raw == text


@pytest.mark.parametrize("first", ["Question, what is 2+2?", "Answer, briefly: why is the sky blue?"])
def test_prompts_with_commas_are_not_taken_for_a_table(read, first):
    lines = [first, "If x is 2, what is 2x?", "Hi, who are you?"]
    assert [prompt.raw for prompt in read("a.txt", "\n".join(lines))] == lines


def test_an_object_that_is_both_a_row_and_a_wrapper_is_refused(read):
    with pytest.raises(UserError, match="could be one row"):
        read("a.json", [{"instruction": "Be brief", "data": [{"question": "a"}, {"question": "b"}]}])


def test_a_refusal_is_the_message_s_text():
    assert as_messages([{"role": "assistant", "content": None, "refusal": "No."}])[0]["content"] == "No."
