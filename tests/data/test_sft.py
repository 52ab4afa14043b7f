import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rlhf.config.schema.data import DemonstrationsConfig, SourceConfig
from rlhf.data.sft import SFTData
from rlhf.errors import UserError
from tests.support.supervised import write_rows
from tests.support.tiny import CHAT_TEMPLATE, END, tiny_tokenizer

GENERATE = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Bye"), ("assistant", "See you")]


def messages(turns=TURNS):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.fixture
def load(tmp_path):
    def load(rows, template=None, max_tokens=200, tokenizer=None, kwargs=None, **data):
        tokenizer = tokenizer or tiny_tokenizer()
        tokenizer.chat_template = template
        config = DemonstrationsConfig(train=write_rows(tmp_path / "rows.jsonl", rows), shuffle=False, **data)
        return SFTData(config, tokenizer, max_tokens=max_tokens, seed=0, template_kwargs=kwargs or {})

    return load


def shown(demonstration):
    """Each sequence's text, with what is trained on in brackets."""
    decode, texts = tiny_tokenizer().decode, []
    for sequence in demonstration:
        targets = dict(zip(sequence.read, sequence.targets, strict=True))
        text = decode(sequence.ids[:1])
        for position, following in enumerate([*sequence.ids[1:], None]):
            text += f"[{decode([targets[position]])}]" if position in targets else ""
            text += decode([following]) if following not in (None, targets.get(position)) else ""
        texts.append(text.replace("][", ""))
    return texts


@pytest.mark.parametrize(
    ("row", "template", "data", "expected"),
    [
        ({"prompt": "2+2=", "completion": 4}, None, {}, "2+2=[4<|end|>]"),
        ({"prompt": "Q", "completion": "It is", "finish_reason": "length"}, None, {}, "Q[It is]"),
        ({"question": "Q", "answer": "A<|end|>"}, None, {"prompt_template": "{question}: "}, "Q: [A<|end|>]"),
        ({"prompt": "Q", "completion": "A"}, CHAT_TEMPLATE, {"chat": False}, "Q[A<|end|>]"),
        (
            {"prompt": "Q", "response": "A"},
            CHAT_TEMPLATE,
            {"system_prompt": "S"},
            "<|bos|><|system|>S<|end|><|user|>Q<|end|><|assistant|>[A<|end|>]",
        ),
        (
            {"prompt": messages(TURNS[1:4]), "completion": messages(TURNS[4:])},
            CHAT_TEMPLATE,
            {},
            "<|bos|><|user|>Hi<|end|><|assistant|>Hello<|end|><|user|>Bye<|end|><|assistant|>[See you<|end|>]",
        ),
        (
            {"prompt": messages(TURNS[1:3]), "completion": " you"},
            CHAT_TEMPLATE,
            {},
            "<|bos|><|user|>Hi<|end|><|assistant|>Hello[ you<|end|>]",
        ),
    ],
)
def test_only_the_completion_and_its_stop_token_are_labels(row, template, data, expected, load):
    assert shown(load([row], template, **data).train[0]) == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": messages()},
        {"prompt": "Hi", "answer": "not read", "messages": messages()},
        {"conversations": [{"from": {"user": "human", "assistant": "gpt"}.get(r, r), "value": c} for r, c in TURNS]},
        {"prompt": "Hi", "chosen": messages()},
        {"prompt": messages([*TURNS, ("user", "unanswered")])},
    ],
)
def test_every_assistant_turn_of_a_conversation_is_learned_in_one_sequence(row, load):
    assert shown(load([row], CHAT_TEMPLATE).train[0]) == [
        "<|bos|><|system|>Be brief.<|end|><|user|>Hi<|end|><|assistant|>[Hello<|end|>]"
        "<|user|>Bye<|end|><|assistant|>[See you<|end|>]"
    ]


def test_what_a_template_writes_after_its_stop_token_is_no_label(load):
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }} <|bos|>;{% endfor %}" + GENERATE
    data = load([{"messages": messages(TURNS[1:])}], template)
    assert shown(data.train[0]) == [
        "<|user|>Hi <|bos|>;<|assistant|>[Hello <|bos|>];<|user|>Bye <|bos|>;<|assistant|>[See you <|bos|>]"
    ]
    assert data.stop_ids == [tiny_tokenizer().bos_token_id]


def test_a_template_with_no_stop_token_teaches_the_end_of_text_token(load):
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"
    data = load([{"messages": messages(TURNS[1:])}], template)
    assert shown(data.train[0]) == ["u:Hi;a:[Hello<|end|>];u:Bye;a:[See you<|end|>]"]
    assert data.stop_ids == [END]


def test_a_template_that_forgets_earlier_reasoning_gives_each_turn_its_own_context(load):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
        "<|end|>{% endfor %}" + GENERATE
    )
    turns = [("user", "Q"), ("assistant", "<think>x</think>A"), ("user", "R"), ("assistant", "<think>y</think>B")]
    assert shown(load([{"messages": messages(turns)}], template).train[0]) == [
        "<|user|>Q<|end|><|assistant|>[<think>x</think>A<|end|>]",
        "<|user|>Q<|end|><|assistant|>A<|end|><|user|>R<|end|><|assistant|>[<think>y</think>B<|end|>]",
    ]


def test_a_template_that_opens_the_reasoning_and_strips_it_loses_none(load):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{{ opener }}{% endif %}"
    )
    data = load([{"prompt": "Q", "completion": "<think>x</think>A"}], template, kwargs={"opener": "<think>"})
    assert shown(data.train[0]) == ["<|user|>Q<|end|><|assistant|><think>[x</think>A<|end|>]"]


def test_the_prompt_keeps_the_tokens_that_generation_starts_from(load):
    backend = Tokenizer(models.BPE({"</s>": 0, "▁": 1, "a": 2, "b": 3, "\n": 4, "ab": 5}, [("a", "b")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    ((sequence,),) = load([{"prompt": "a", "completion": "b"}], tokenizer=tokenizer).train
    assert (sequence.ids, sequence.targets) == ([1, 2, 3], [3, 0])  # Neither merged into "ab", nor given a space.


def test_a_cut_row_has_no_stop_token_and_one_left_with_no_label_is_dropped_and_counted(load, caplog):
    rows = [("ab", "cdefgh"), ("abcdef", "g"), ("a", " "), ("abc", "de")]
    data = load([{"prompt": prompt, "completion": answer} for prompt, answer in rows], max_tokens=6)
    assert [shown(one) for one in data.train] == [["ab[cdef]"], ["abc[de<|end|>]"]]
    assert (data.train.dropped, data.longest) == (2, 5)
    assert "1 of 4 rows that have no answer within 6 tokens" in caplog.text
    assert "lose their end at 6 tokens: 1" in caplog.text


@pytest.mark.parametrize(
    ("rows", "template", "message"),
    [
        ([{"messages": messages()}], None, r"line 1: .*model\.chat_template"),
        ([{"text": "abc"}], None, r"data\.completion_column"),
        ([{"completion": "abc"}], None, r"data\.prompt_column"),
        ([{"messages": messages()}, {"messages": "Hi"}], CHAT_TEMPLATE, "line 2: 'messages' must be a list"),
        ([{"messages": messages(TURNS[:2])}], CHAT_TEMPLATE, "No row is left"),
    ],
)
def test_bad_data_is_refused_with_its_place(rows, template, message, load):
    with pytest.raises(UserError, match=message):
        load(rows, template)


def test_conversations_that_all_wait_for_an_answer_are_the_prompts_of_a_completion_column(load):
    rows = [{"messages": messages(TURNS[1:4]), "completion": "See you"}]
    asked = "<|bos|><|user|>Hi<|end|><|assistant|>Hello<|end|><|user|>Bye<|end|><|assistant|>"
    assert shown(load(rows, CHAT_TEMPLATE).train[0]) == [asked + "[See you<|end|>]"]
    assert "[Hello" in shown(load([*rows, {"messages": messages()}], CHAT_TEMPLATE).train[0])[0]
    assert "[Hello" in shown(load(rows, CHAT_TEMPLATE, messages_column="messages").train[0])[0]


def test_a_completion_that_opens_with_a_tools_result_keeps_its_prompt(load):
    prompt, rest = messages(TURNS[1:3]), messages([("tool", "7"), ("assistant", "Seven")])
    rows = [{"prompt": prompt, "completion": rest}, {"prompt": prompt, "completion": prompt + rest}]
    text = "<|bos|><|user|>Hi<|end|><|assistant|>{}<|tool|>7<|end|><|assistant|>[Seven<|end|>]"
    assert [shown(one) for one in load(rows, CHAT_TEMPLATE).train] == [
        [text.format("Hello<|end|>")],
        [text.format("[Hello<|end|>]")],
    ]


@pytest.mark.parametrize("speaker", ["gpt", "chatgpt", "Assistant"])
def test_sharegpts_names_for_the_assistant_are_learned(load, speaker):
    row = {"conversations": [{"from": "human", "value": "Q"}, {"from": speaker, "value": "A"}]}
    assert shown(load([row], CHAT_TEMPLATE).train[0])[0].endswith("[A<|end|>]")


def test_a_sources_own_columns_win_over_its_conversations(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": messages(), "q": "Q", "a": "A"}])
    config = DemonstrationsConfig(train=[SourceConfig(path, columns={"prompt": "q", "completion": "a"})])
    data = SFTData(config, tiny_tokenizer(), max_tokens=200, seed=0, template_kwargs={})
    assert shown(data.train[0]) == ["Q[A<|end|>]"]
