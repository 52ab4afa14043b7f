import pytest
import transformers

from rlhf.chat.turns import turn_end_id
from tests.support.small_runs import dump, train
from tests.support.tiny import tiny_model, tiny_tokenizer

OPEN = "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def tokenizer_with(turn, special=True):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|im_end|>"], special_tokens=special)
    tokenizer.chat_template = turn and "{% for m in messages %}" + turn + "{% endfor %}" + OPEN
    return tokenizer


@pytest.mark.parametrize(
    ("turn", "special", "expected"),
    [
        ("<|{{ m.role }}|>{{ m.content }}<|im_end|>\n", True, "<|im_end|>"),
        ("<|{{ m.role }}|>{{ m.content }} <|im_end|><|end|>", False, "<|im_end|>"),
        ("<|{{ m.role }}|>{{ m.content }}", True, "<|user|>"),  # As GLM's.
        ("{{ m.content }}{{ '<|im_end|>' if loop.last else '<|bos|>' }}", True, "<|im_end|>"),  # As GPT-OSS's.
        ("{{ m.role }}: {{ m.content }}\n", True, None),
        (None, True, None),
    ],
)
def test_the_end_of_a_turn_is_read_from_the_template(turn, special, expected):
    tokenizer = tokenizer_with(turn, special)
    assert turn_end_id(tokenizer) == (expected and tokenizer.convert_tokens_to_ids(expected))


def test_a_base_model_stops_there_in_training_and_once_it_is_exported(tmp_path, no_report):
    tokenizer, model = tokenizer_with("<|{{ m.role }}|>{{ m.content }}<|im_end|>"), tiny_model(vocab_size=262)
    model.lm_head.weight.data[261] *= 10  # So that it is often the likeliest token.
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "base")
    data = [{"prompt": [{"role": "user", "content": "Hi"}]}]
    train(str(tmp_path / "base"), tmp_path / "run", data=data, rollout__stop_ids=[], train__steps=1)
    ended = [row for row in dump(tmp_path / "run", 1) if 261 in row["completion_ids"]]
    assert ended and all(row["completion_ids"].index(261) == len(row["completion_ids"]) - 1 for row in ended)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "run/model").eos_token_id == [0, 261]
