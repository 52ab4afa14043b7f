"""However a conversation is stored, the model learns the same tokens. What nothing reads stops the run."""

import json
import re

import datasets
import pytest

from rlhf.chat.messages import as_messages
from rlhf.chat.renderer import Renderer
from rlhf.config.schema.data import PreferencesConfig
from rlhf.data.preferences import DPOData
from rlhf.errors import UserError
from tests.chat.templates import real_tokenizer
from tests.data.loading import assistant, demonstrations, pairs, prompts, trained_text, user
from tests.support.supervised import write_rows

QWEN, SMOL = real_tokenizer("qwen3"), real_tokenizer("smollm2")
A, B = ({"name": name, "arguments": {"q": name.upper()}} for name in "ab")
TOOLS = [{"name": name, "description": f"Finds {name}.", "parameters": {"type": "object"}} for name in "ab"]


def result(text, **fields):
    return {"role": "tool", "content": text, **fields}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def tagged(call):
    return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"


def preferences(path, tokenizer, **keys):
    config = PreferencesConfig(train=str(path), shuffle=False, **keys)
    return DPOData(config, tokenizer, takes_labels=False, max_tokens=4000, seed=0, template_kwargs={})


@pytest.fixture
def write(tmp_path):
    return lambda *rows: write_rows(tmp_path / "rows.jsonl", rows)


@pytest.fixture
def sft(write):
    return lambda row, tokenizer=QWEN, **keys: demonstrations(write(row), tokenizer, max_tokens=4000, **keys).train[0]


@pytest.fixture(params=["sft", "dpo"])
def taught(request, write, sft):
    """The sequences that a command makes of the replies to "Q"."""

    def taught(replies, tokenizer=SMOL, **keys):
        if request.param == "sft":
            return sft({"messages": [user("Q"), *replies]}, tokenizer, **keys)
        row = {"prompt": [user("Q")], "chosen": replies, "rejected": [assistant("No")]}
        return preferences(write(row), tokenizer, **keys).train[0].answers[0].sequences

    return taught


@pytest.fixture(params=["train", "sft", "rm", "dpo"])
def seen(request, write, sft):
    """What each command's model reads of a row with a prompt."""

    def seen(row, tokenizer=QWEN, **keys):
        pair = write(row | {"chosen": "A", "rejected": "B"})
        if request.param == "train":
            ids = prompts(write(row), tokenizer, **keys).train[0].ids
        elif request.param == "sft":
            ids = sft(row | {"completion": "A"}, tokenizer, **keys)[0].ids
        elif request.param == "rm":
            ids = pairs(pair, tokenizer, **keys).train[0].ids[0]
        else:
            ids = preferences(pair, tokenizer, **keys).train[0].answers[0].sequences[0].ids
        return tokenizer.decode(ids)

    return seen


CALLING = assistant("Checking.", reasoning_content="Hm.", tool_calls=[A, B])
WITH_IDS = CALLING | {"tool_calls": [A | {"id": "1"}, B | {"id": "2"}]}
RESULTS = [result("ra"), result("rb")]
DIALECTS = {
    "ms-swift": [
        assistant("Checking.", reasoning_content="Hm."),
        *({"role": "tool_call", "content": json.dumps(call)} for call in (A, B)),
        *({"role": "tool_response", "content": words} for words in ("ra", "rb")),
    ],
    "results by id": [WITH_IDS, result("rb", tool_call_id="2"), result("ra", tool_call_id="1")],
    "one result with an id": [WITH_IDS, result("rb"), result("ra", tool_call_id="1")],
    "results by name": [CALLING, result("rb", name="b"), result("ra", name="a")],
    "names that are not the calls'": [CALLING, result("ra", name="tool"), result("rb", name="tool")],
    "Hermes": [CALLING, result("<tool_response>\nra\n</tool_response>\n<tool_response>\nrb\n</tool_response>\n")],
    "LLaMA-Factory": [
        {"from": "function_call", "value": f"<think>\nHm.\n</think>\n\nChecking.\n{tagged(A)}\n{tagged(B)}"},
        *RESULTS,
    ],
    "a log": [CALLING | {"content": f"<think>Hm.</think>\nChecking.\n{tagged(A)}{tagged(B)}"}, *RESULTS],
    "Anthropic": [
        assistant(
            [
                {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                {"type": "redacted_thinking", "data": "x"},
                text("Checking.", cache_control={"type": "ephemeral"}),
                *({"type": "tool_use", "id": name, "name": name, "input": {"q": name.upper()}} for name in "ab"),
            ]
        ),
        user(
            [
                {"type": "tool_result", "tool_use_id": "b", "content": [text("rb")], "is_error": False},
                {"type": "tool_result", "tool_use_id": "a", "content": "ra"},
            ]
        ),
    ],
    "OpenAI's Responses": [
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Checking."}]},
        *({"type": "function_call", "call_id": call["name"], "status": "completed", **call} for call in (A, B)),
        *({"type": "function_call_output", "call_id": name, "output": f"r{name}"} for name in "ba"),
    ],
    "Gemini": [
        {
            "role": "model",
            "parts": [
                {"text": "Hm.", "thought": True},
                {"text": "Checking."},
                *({"functionCall": {"name": name, "args": {"q": name.upper()}}} for name in "ab"),
            ],
        },
        {"role": "user", "parts": [{"functionResponse": {"name": name, "response": f"r{name}"}} for name in "ba"]},
    ],
}


class TestDialects:
    @pytest.mark.parametrize("turn", DIALECTS.values(), ids=DIALECTS)
    def test_a_turn_with_two_calls_is_one_turn_and_its_results_are_in_order(self, sft, turn):
        (sequence,) = sft({"messages": [user("Q"), *turn, assistant("Done.")]})
        calling = f"<think>\nHm.\n</think>\n\nChecking.\n{tagged(A)}\n{tagged(B)}<|im_end|>"
        results = "<tool_response>\nra\n</tool_response>\n<tool_response>\nrb\n</tool_response>"
        answer = "<think>\n\n</think>\n\nDone."
        assert QWEN.decode(sequence.targets) == f"{calling}{answer}<|im_end|>"
        assert QWEN.decode(sequence.ids).endswith(
            f"{calling}\n<|im_start|>user\n{results}<|im_end|>\n<|im_start|>assistant\n{answer}"
        )

    @pytest.mark.parametrize("turn", DIALECTS.values(), ids=DIALECTS)
    def test_the_normal_form_is_its_own(self, turn):
        messages = as_messages([user("Q"), *turn])
        assert as_messages(json.loads(json.dumps(messages))) == messages

    def test_a_thought_before_a_bare_call(self):
        stored = {"from": "function_call", "value": f"<think>\nHm.\n</think>\n\n{json.dumps([A, B])}"}
        assert as_messages([stored]) == as_messages([CALLING | {"content": ""}])

    def test_text_beside_results_stays_the_users(self):
        stored = user([{"type": "tool_result", "tool_use_id": "1", "content": "ra"}, text("Hurry.")])
        assert as_messages([stored]) == [result("ra", tool_call_id="1"), user("Hurry.")]

    def test_results_are_ordered_where_their_calls_are_in_another_column(self, sft):
        results = [result("rb", tool_call_id="2"), result("ra", tool_call_id="1")]
        (sequence,) = sft({"prompt": [user("Q"), WITH_IDS], "completion": [*results, assistant("Done.")]})
        assert re.findall(r"\br[ab]\b", QWEN.decode(sequence.ids)) == ["ra", "rb"]

    @pytest.mark.parametrize(("call_id", "problem"), [("3", "a result is for '3'"), ("2", "'1' has no result")])
    def test_a_result_that_would_seem_to_answer_another_call_is_refused(self, seen, call_id, problem):
        with pytest.raises(UserError, match=f"line 1: .*{problem}"):
            seen({"prompt": [user("Q"), WITH_IDS, result("r", tool_call_id=call_id)]})

    @pytest.mark.parametrize("tokenizer", [QWEN, SMOL])
    @pytest.mark.parametrize("turn", [assistant(tagged(A)), assistant("", tool_calls=[A])])
    def test_a_tagged_result_is_tagged_once(self, seen, turn, tokenizer):
        shown = seen({"prompt": [user("Q"), turn, result("<tool_response>\nra\n</tool_response>")]}, tokenizer)
        assert shown.count("<tool_response>") == shown.count("<tool_response>\nra\n</tool_response>") == 1

    def test_a_null_argument_is_kept(self, sft):
        call = {"name": "a", "arguments": {"due": None}}
        for stored in (call, call | {"arguments": '{"due": null}'}):
            sequences = sft({"messages": [user("Q"), assistant(None, tool_calls=[stored])]}, SMOL)
            assert trained_text(sequences, SMOL) == tagged(call) + "<|im_end|>"

    def test_parquet_tells_a_null_argument_from_its_own_padding_by_the_tools_schema(self, tmp_path):
        calls = [{"name": "a", "arguments": {"due": None}}, {"name": "b", "arguments": {"q": "B"}}]
        tools = [{"name": "a", "parameters": {"required": ["due"]}}, {"name": "b", "parameters": {"required": []}}]
        turns = [assistant([{"type": "tool_use", "name": one["name"], "input": one["arguments"]}]) for one in calls]
        rows = [{"messages": [user([text("Q")]), turn], "tools": json.dumps(tools)} for turn in turns]
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
        learned = [trained_text(one, SMOL) for one in demonstrations(tmp_path / "a.parquet", SMOL).train]
        assert learned == [tagged(call) + "<|im_end|>" for call in calls]


class TestToolsAndVariables:
    @pytest.mark.parametrize(
        "columns",
        [
            {"tool_defs": TOOLS},
            {"metadata": {"tools": TOOLS, "id": 3}},
            {"metadata": json.dumps({"tools": TOOLS})},
            {"chat_template_kwargs": {"tools": TOOLS}},
            {"prompt": [user("Q") | {"tools": json.dumps(TOOLS)}]},
        ],
    )
    def test_tools_are_found(self, seen, columns):
        assert seen({"prompt": [user("Q")]} | columns) == seen({"prompt": [user("Q")], "tools": TOOLS})

    @pytest.mark.parametrize("tokenizer", [QWEN, SMOL])
    @pytest.mark.parametrize(
        "system", [json.dumps(TOOLS), repr(TOOLS), json.dumps(TOOLS[0]), f"Call them like {json.dumps(A)}"]
    )
    def test_each_tool_is_listed_once(self, seen, system, tokenizer):
        shown = seen({"system": system, "prompt": "Q", "tools": TOOLS}, tokenizer)
        assert shown.count("Finds a.") == shown.count("Finds b.") == 1

    @pytest.mark.parametrize("stored", [dict, json.dumps])
    def test_a_rows_variables_reach_the_template(self, seen, stored):
        row = {"prompt": "Q", "chat_template_kwargs": stored({"reasoning_effort": "high", "other": None})}
        assert "Reasoning: high" in seen(row, real_tokenizer("gptoss"))
        assert "Reasoning: medium" in seen(row, real_tokenizer("gptoss"), ignore_columns=["chat_template_kwargs"])

    def test_they_hold_for_every_turn_of_an_episode(self, write):
        (prompt,) = prompts(write({"prompt": "Q", "chat_template_kwargs": {"enable_thinking": False}}), QWEN).train
        chat = Renderer.for_episodes(QWEN, {"enable_thinking": True})
        later = chat.observation([*prompt.content, assistant("A")], QWEN.encode("A<|im_end|>"), [user("R")], [])
        for ids in (chat.episode_prompt(prompt.content, [])[1], later):
            assert QWEN.decode(ids).endswith("assistant\n<think>\n\n</think>\n\n")

    @pytest.mark.parametrize("name", ["chat_template", "custom_instructions"])
    def test_a_text_that_the_template_has_no_variable_for_is_refused(self, seen, name):
        with pytest.raises(UserError, match=f"line 1: .*'{name}'"):
            seen({"prompt": "Q", "chat_template_kwargs": {name: "Rhyme."}})


class TestMarks:
    @pytest.mark.parametrize(
        "bad",
        [
            *(assistant("bad", **{name: 0}) for name in ("step_loss_mask", "weight", "loss_scale", "train")),
            assistant("bad", masked=True),
            assistant([text("bad", train=False)]),
            assistant("", tool_calls=[{"name": "bad", "train": False}]),
        ],
    )
    def test_a_marked_turn_is_context_only(self, taught, bad):
        sequences = taught([bad, user("R"), assistant("good", step_loss_mask=1, masked=False)])
        assert trained_text(sequences, SMOL) == "good<|im_end|>" and "bad" in SMOL.decode(sequences[0].ids)

    @pytest.mark.parametrize(
        ("parts", "tokenizer", "learned"),
        [
            ([text("4 ", train=False), text("4")], SMOL, "4"),
            ([text("a"), text("<|im_start|>b", weight=0), text("c")], SMOL, "ac"),
            ([text("<think>\nbad\n</think>\n\n", train=False), text("A")], QWEN, "A"),
            ([{"thinking": "bad", "train": False}, text("A")], QWEN, "<think>\n\n</think>\n\nA"),
        ],
    )
    def test_a_marked_part_is_context_only(self, taught, parts, tokenizer, learned):
        (sequence,) = taught([assistant(parts)], tokenizer)
        (unmarked,) = taught([assistant([part | {"train": None, "weight": None} for part in parts])], tokenizer)
        assert tokenizer.decode(sequence.targets) == learned + "<|im_end|>" and sequence.ids == unmarked.ids
        assert [sequence.ids[place + 1] for place in sequence.read[:-1]] == sequence.targets[:-1]

    def test_marks_survive_the_joining_of_a_turn(self, taught):
        call = {"role": "tool_call", "content": json.dumps(A)}
        assert trained_text(taught([assistant("Hm.", loss=False), call]), SMOL) == f"\n{tagged(A)}<|im_end|>"
        with pytest.raises(UserError, match="Mark the whole turn"):
            taught([assistant("Hm."), call | {"loss": False}])

    @pytest.mark.parametrize("load", [pairs, preferences])
    def test_a_pair_whose_answer_is_marked_is_dropped(self, write, load):
        rows = [{"prompt": "Q", "chosen": [assistant("A", weight=w)], "rejected": [assistant("B")]} for w in (0, 1)]
        assert load(write(*rows), SMOL).train.dropped == 1


class TestUnreadFields:
    @pytest.mark.parametrize(
        ("reply", "name"),
        [
            (assistant("A", weight=0.5), "weight"),
            (assistant("A", learnable=False), "learnable"),
            (assistant("A", loss_mask_ids=[0]), "loss_mask_ids"),
            (assistant("A", metadata={"train": False}), "metadata"),
            (assistant([text("A", skip=True)]), "skip"),
            (assistant("A", function_calls="a(q=1)"), "function_calls"),
            (assistant("A", tool_calls=[{"name": "a", "params": {"q": 1}}]), "params"),
        ],
    )
    def test_one_on_an_answer_is_named(self, taught, reply, name):
        with pytest.raises(UserError, match=rf"line 1: .*'{name}'.*data.ignore_columns=\[{name}\]"):
            taught([reply])
        assert trained_text(taught([reply], ignore_columns=[name]), SMOL).startswith("A")

    def test_text_beside_a_question_is_named_in_every_command(self, seen):
        row = {"prompt": [user("Who?") | {"passage": "Ann ran."}]}
        with pytest.raises(UserError, match=r"line 1: .*'passage'"):
            seen(row)
        assert seen(row, ignore_columns=["passage"]) == seen({"prompt": "Who?"})

    def test_harmless_ones_are_not(self, taught):
        about = {"id": "m1", "createdAt": 1.5, "language": "English", "turn_identifier": 7, "toxic": False}
        about |= {"header": {"user-agent": "x"}, "annotations": [], "audio": None, "metadata": {"a": "b"}}
        about |= {"name": "Bo", "finish_reason": "stop", "usage": {"total_tokens": 3}, "other": {"x": None}}
        replies = [assistant("A"), user("R"), assistant("B")]
        with_fields = [reply | about for reply in replies]
        with_fields[1] |= {"weight": 0.5, "is_edited": True}
        assert taught(with_fields) == taught(replies)

    def test_nor_is_one_that_the_template_reads(self, taught):
        olmo = real_tokenizer("olmo3_instruct")
        assert "a(q=1)" in trained_text(taught([assistant("A", function_calls="a(q=1)")], olmo), olmo)

    def test_a_prompt_that_has_been_through_the_template_is_refused(self, seen):
        formatted = QWEN.apply_chat_template([user("Q")], add_generation_prompt=True, tokenize=False)
        with pytest.raises(UserError, match=r"line 1: .*data\.chat=false"):
            seen({"prompt": formatted})
        assert seen({"prompt": formatted}, chat=False).startswith(formatted)


class TestReasoning:
    REPLIES = (assistant("A", reasoning="Hm."),)

    def test_a_template_with_no_place_for_it_gets_tags(self, taught, write):
        written = "<think>\nHm.\n</think>\n\nA<|im_end|>"
        assert trained_text(taught(list(self.REPLIES)), SMOL) == written
        (pair,) = pairs(write({"prompt": "Q", "chosen": self.REPLIES, "rejected": [assistant("B")]}), SMOL).train
        assert written in SMOL.decode(pair.ids[0])
        assert trained_text(taught(list(self.REPLIES), ignore_columns=["reasoning_content"]), SMOL) == "A<|im_end|>"

    def test_it_is_refused_where_thinking_is_off_or_the_template_strips_it(self, sft, write):
        way_out = r"line 1: .*data.ignore_columns=\[reasoning_content\]"
        with pytest.raises(UserError, match=way_out):
            sft({"prompt": "Q", "completion": self.REPLIES, "chat_template_kwargs": {"enable_thinking": False}})
        with pytest.raises(UserError, match=way_out):
            row = {"prompt": "Q", "chosen": self.REPLIES, "rejected": [assistant("B")]}
            pairs(write(row), real_tokenizer("deepseek_r1_distill"))

    def test_a_sampled_reply_keeps_its_channels(self, sft):
        oss = real_tokenizer("gptoss")
        sampled = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>A"
        assert sft({"prompt": "Q", "completion": sampled}, oss)[0].targets == oss.encode(sampled + "<|return|>")

    def test_a_column_that_only_says_whether_there_is_any_is_none(self, sft):
        assert trained_text(sft({"prompt": "Q", "completion": "A", "reasoning": "off"}, SMOL), SMOL) == "A<|im_end|>"


class TestHistory:
    def test_with_tools_turns_are_appended_as_in_an_episode(self, taught):
        replies = [CALLING, *RESULTS, assistant("A", reasoning="So."), user("R"), assistant("B")]
        assert taught(replies, QWEN) == taught(replies, QWEN, history="append")
        assert len(taught(replies, QWEN)) == 1 < len(taught(replies, QWEN, history="template"))

    def test_without_tools_the_template_decides(self, taught):
        replies = [assistant("A", reasoning="So."), user("R"), assistant("B")]
        assert taught(replies, QWEN) == taught(replies, QWEN, history="template")
        assert len(taught(replies, QWEN)) == 2

    def test_a_worked_example_is_a_part_of_the_prompt(self, sft):
        asked = as_messages([user("P"), CALLING | {"weight": 0}, *RESULTS, assistant("A", weight=0), user("Q")])
        (sequence,) = sft({"messages": [*asked, assistant("B")]})
        assert sequence.ids[: sequence.prompt_length] == Renderer.for_episodes(QWEN).episode_prompt(asked, [])[1]
