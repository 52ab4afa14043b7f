"""Generated conversations, written as data sets write them, through each family's chat template."""

import json
import random
from dataclasses import dataclass, field
from functools import partial

import pytest

from rlhf.errors import UserError
from tests.chat.families import FAMILIES, tokenizer_for, written
from tests.data.loading import assistant, demonstrations, pairs, prompts, trained_text
from tests.support.supervised import write_rows
from tests.support.tiny import END

CONVERSATIONS = 40
QUICK = ("any role", "channels")
WORDS = ["café", "{x}", "7", "😀", "a\nb", "<b>", "<|end|>", "<|user|>", "it's", '"so"', "\\n"]


@dataclass
class Generated:
    row: dict = field(default_factory=dict)
    messages: list = field(default_factory=list)
    texts: list = field(default_factory=list)
    """All that the model must see, but for the last turn."""
    replies: list = field(default_factory=list)
    """The reasoning, the text and the calls of each turn to learn."""
    needs: set = field(default_factory=set)


def generate(seed):
    rng, made = random.Random(seed), Generated()
    sharegpt = rng.random() < 0.3

    def text():
        made.texts.append(f"{rng.randrange(10**6)} {' '.join(rng.choices(WORDS, k=rng.randrange(4)))}.")
        return made.texts[-1]

    def add(role, content, **fields):
        if sharegpt:
            speaker = {"user": "human", "assistant": "gpt", "tool": "observation"}.get(role, role)
            made.messages.append({"from": speaker, "value": content, **fields})
        else:
            made.messages.append({"role": role, "content": content, **fields})

    def add_calls():
        calls = [(f"tool{rng.randrange(10**6)}", {"n": rng.randrange(10**6)}) for _ in range(rng.choice([1, 1, 2]))]
        made.needs |= {"calls", "parallel calls"} if len(calls) > 1 else {"calls"}
        made.texts += [part for name, arguments in calls for part in (name, json.dumps(arguments))]
        made.replies.append(("", "", [(name, json.dumps(arguments)) for name, arguments in calls]))
        functions = [{"name": name, "arguments": rng.choice([args, json.dumps(args)])} for name, args in calls]
        if sharegpt:
            add("function_call", json.dumps(functions))
        else:
            add("assistant", None, tool_calls=[{"id": None, "type": "function", "function": f} for f in functions])
        for _ in calls:
            add("tool", text(), tool_call_id=None)

    if rng.random() < 0.5:
        made.needs.add("system")
        if rng.random() < 0.3:
            made.row["system"] = text()
        else:
            add(rng.choice(["system", "developer"]), text())
    if rng.random() < 0.2:
        made.needs.add("tools")
        made.texts.append("offered_tool")
        tools = [{"name": "offered_tool", "parameters": {}}]
        made.row["tools"] = rng.choice([tools, json.dumps(tools)])
    rounds = rng.randint(1, 3)
    for number in range(1, rounds + 1):
        add("user", text())
        if rng.random() < 0.1:
            role, need = rng.choice([("narrator", "other roles"), ("system", "late system")])
            made.needs.add(need)
            add(role, text())
        if rng.random() < 0.25:
            add_calls()
        answer, reasoning = text(), rng.choice(["", f"because {rng.randrange(10**6)}"])
        fields = {rng.choice(["reasoning_content", "thinking"]): reasoning or None}
        if number < rounds and rng.random() < 0.3:
            fields["weight"] = 0
        else:
            made.replies.append((reasoning, answer, []))
        add("assistant", answer + rng.choice(["", "", "<|end|>"]), **fields)
    made.texts.pop()
    return made


@pytest.fixture(params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES])
def cases(request, tmp_path):
    """Runs `load` on each conversation. Exactly those are refused that neither the family nor our format holds."""
    family, tokenizer = FAMILIES[request.param], tokenizer_for(request.param)

    def cases(load, columns):
        loaded = []
        for made in map(generate, range(CONVERSATIONS)):
            path = write_rows(tmp_path / "rows.jsonl", [made.row | columns(made.messages)])
            ours = {"tools", "calls", "parallel calls"} if "tools" not in family.takes else set()
            if made.needs <= family.takes | ours:
                loaded.append((made, load(path, tokenizer).train[0]))
            else:
                with pytest.raises(UserError, match=r"rows\.jsonl, line 1: the chat template"):
                    load(path, tokenizer)
        assert len(loaded) >= 5
        return family, tokenizer, loaded

    return cases


def test_a_prompt_holds_every_text_call_and_result(cases):
    _, tokenizer, loaded = cases(prompts, lambda messages: {"messages": messages})
    for made, prompt in loaded:
        assert tokenizer.decode(prompt.ids) == prompt.text
        assert all(prompt.text.count(text) == 1 for text in made.texts)
        in_texts = sum(text.count("<|end|>") for text in made.texts)
        assert prompt.ids.count(END) == prompt.text.count("<|end|>") - in_texts


def test_the_trained_tokens_are_exactly_the_assistants_turns(cases):
    family, tokenizer, loaded = cases(demonstrations, lambda messages: {"messages": messages})
    for made, sequences in loaded:
        in_our_format = bool(made.needs & {"tools", "calls"} - family.takes)
        replies = [family.reply(thought, text, written(calls, in_our_format)) for thought, text, calls in made.replies]
        assert trained_text(sequences, tokenizer) == "".join(replies)
        assert sum(sequence.targets.count(END) for sequence in sequences) == len(made.replies)
        assert all(text in tokenizer.decode(sequences[-1].ids) for text in made.texts)
        for sequence in sequences:
            following = [*sequence.ids[1:], END]
            assert [following[position] for position in sequence.read] == sequence.targets


def test_both_sides_of_a_pair_hold_the_whole_conversation(cases):
    def columns(messages):
        return {"chosen": messages, "rejected": [*messages[:-1], assistant("No.")]}

    without_reasoning = partial(pairs, ignore_columns=["reasoning_content"])  # One family strips it.
    _, tokenizer, loaded = cases(without_reasoning, columns)
    for made, pair in loaded:
        for ids, answer in zip(pair.ids, [made.replies[-1][1], "No."], strict=True):
            assert all(text in tokenizer.decode(ids) for text in [*made.texts, answer + "<|end|>"])
            assert "<|end|><|end|>" not in tokenizer.decode(ids)
