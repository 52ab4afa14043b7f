import pytest

from rlhf.chat.reasoning import split_channels
from rlhf.config.schema.rewards import ExactSource, FormatSource, MathSource
from rlhf.sampling.stopping import StopRule
from tests.rewards.helpers import group, in_process, rewards, totals
from tests.support.tiny import tiny_tokenizer

# What comes before the reasoning, between it and the reply, and after the reply.
FAMILIES = {
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", ""),
    "gpt-oss, constrained": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>",
        "<|end|>",
    ),
    "gemma 4": ("<|channel>thought\n", "\n<channel|>", ""),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>", ""),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>", "<|end_message|>"),
    "command": ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|END_RESPONSE|>"),
}
each_family = pytest.mark.parametrize(("start", "middle", "end"), FAMILIES.values(), ids=FAMILIES)


@each_family
@pytest.mark.parametrize("source", [MathSource(), ExactSource()])
def test_only_the_reply_is_compared_with_the_answer(source, start, middle, end):
    texts = [
        f"{start}Perhaps \\boxed{{5}}.{middle}72{end}",
        f"{start}It is \\boxed{{72}}.{middle}5{end}",
        f"{start}72{middle}{end}",
        f"{start}72",
    ]
    with rewards({"source": source}, columns=["answer"]) as built:
        assert totals(built, group(0, texts, answer="72")) == [1, 0, 0, 0]


@each_family
def test_a_message_has_its_reasoning_beside_its_content(start, middle, end):
    seen = []
    one = group(0, [f"{start}Hm.{middle}Yes.{end}"])
    in_process(lambda completions: seen.extend(completions) or [0], one, input="messages")
    assert seen == [[{"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}]]


def test_the_default_format_can_be_earned_in_channels():
    texts = [f"{start}Hm.{middle}<answer>1</answer>{end}" for start, middle, end in FAMILIES.values()]
    with rewards({"format": FormatSource()}) as built:
        assert totals(built, group(0, texts)) == [1] * len(texts)
        assert totals(built, group(0, ["<|channel|>final<|message|><answer>1</answer>"])) == [0]


@pytest.mark.parametrize(
    ("text", "reasoning", "reply"),
    [
        (" plain <|end|> text\n", None, " plain <|end|> text\n"),
        ("<|channel|>final<|message|>72", None, "72"),
        ("opened by the prompt<channel|>72", "opened by the prompt", "72"),
        ("<|channel|>commentary to=functions.add <|constrain|>json<|message|>[70, 2]", "[70, 2]", None),
        ("<|channel|>final<|message|>72<|end|><|start|>assistant<|channel|>analysis<|message|>Or 5", "Or 5", None),
    ],
)
def test_channels_in_other_orders(text, reasoning, reply):
    assert split_channels(text) == (reasoning, reply)


def test_markers_that_are_special_tokens_reach_the_reward():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|channel>", "<channel|>"]})
    ids = tokenizer("<|channel>thought\nIt is 5.<channel|>72", add_special_tokens=False)["input_ids"]
    text = StopRule(99, tokenizer=tokenizer).text(group(0, "").prompt, ids)
    assert split_channels(text) == ("It is 5.", "72")
