"""`Renderer` against real chat templates, and against `rlhf sft`."""

import functools
import logging
import random

import pytest

from rlhf.chat.renderer import CUT_NOTE, Renderer
from rlhf.chat.template import PLAIN_TEMPLATE
from rlhf.errors import UserError
from tests.chat.families import FAMILIES
from tests.chat.templates import real_tokenizer, tokenizer_with
from tests.data.loading import assistant, demonstrations, user
from tests.support.supervised import write_rows
from tests.support.tiny import tiny_tokenizer

OURS = ["smollm2", "gemma3", "mistral", "llama3"]
OWN = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "llama3_1", "llama3_2", "mistral_medium_3_5"]
OWN += ["gemma4_v10", "gptoss", "glm4_7"]
ONE_CALL = ["llama3_1", "llama3_2", "gptoss"]

TYPES = {"code": "string", "count": "integer", "loud": "boolean", "items": "array"}
PROPERTIES = {name: {"type": kind, "description": name} for name, kind in TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "Runs.", "parameters": PARAMETERS}}]
QUESTION = [{"role": "system", "content": "Be brief."}, user("Go.")]


def call(**arguments):
    return {"type": "function", "function": {"name": "run", "arguments": arguments}}


def result(text):
    return {"role": "tool", "name": "run", "content": text}


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


GOOD = '{"name": "run", "arguments": {"count": 1}}'


class Model:
    """A tokenizer with its format."""

    def __init__(self, tokenizer):
        self.tokenizer, self.format = tokenizer, Renderer.for_episodes(tokenizer)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def parse(self, text, finish_reason="stop", tools=TOOLS):
        _, prompt = self.format.episode_prompt(QUESTION, tools)
        return self.format.parse(prompt, self.encode(text), finish_reason, tools)

    def observe(self, text, new_messages, finish_reason="stop", tools=TOOLS):
        history = [*QUESTION, self.parse(text, finish_reason, tools).message]
        return self.format.observation(history, self.encode(text), new_messages, tools)

    def taught(self, messages, folder, tools=TOOLS, **keys):
        """The prompt and the reply of each turn, as `rlhf sft` learns them."""
        path = write_rows(folder / "row.jsonl", [{"messages": messages, "tools": tools}])
        turns = []
        for sequence in demonstrations(path, self.tokenizer, max_tokens=9999, **keys).train[0]:
            for position, target in zip(sequence.read, sequence.targets, strict=True):
                if position - 1 not in sequence.read:
                    turns.append((sequence.ids[: position + 1], []))
                turns[-1][1].append(target)
        return turns


@functools.cache
def model(name):
    return Model(real_tokenizer(name))


def conversation(name):
    calls = [call(code='  if a < "é":\n    print(7)', count=7, loud=True, items=[1, "b"]), call(code="007"), call()]
    calls = calls[:1] if name in ONE_CALL else calls
    first_round = [assistant("", tool_calls=calls), *(result(f"out {n}") for n in range(len(calls)))]
    second_round = [assistant("", tool_calls=[call(count=2)]), result("2")]
    return [*QUESTION, *first_round, *second_round, assistant("Two."), user("Sure?"), assistant("Yes.")]


@pytest.mark.parametrize("name", OURS + OWN)
def test_an_episode_reads_and_writes_what_sft_teaches(name, tmp_path):
    chat, messages = model(name).format, conversation(name)
    turns = model(name).taught(messages, tmp_path, history="template")
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(turns) == len(places) == 4
    for number, (place, (prompt, reply)) in enumerate(zip(places, turns, strict=True)):
        assert chat.episode_prompt(messages[:place], TOOLS)[1] == prompt
        assert reply[-1] in chat.stop_ids
        parsed = chat.parse(prompt, reply, "stop", TOOLS)
        assert not parsed.malformed and parsed.calls == messages[place].get("tool_calls", [])
        assert parsed.message["content"].strip() == messages[place]["content"]
        if number == 3:
            break
        next_prompt = turns[number + 1][0]
        added = chat.observation(messages[: place + 1], reply, messages[place + 1 : places[number + 1]], TOOLS)
        assert added == next_prompt[-len(added) :]
        # In the past, GPT-OSS's answers end in another token, and GLM's turns in none.
        if name != "glm4_7" and (name != "gptoss" or parsed.calls):
            assert next_prompt[: -len(added)][-3:] == reply[-3:]
        if name in [*OURS, "qwen2_5", "llama3_1", "mistral_medium_3_5"]:  # These never rewrite an earlier turn.
            assert prompt + reply + added == next_prompt


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v10", "gptoss"])
def test_sft_appends_as_an_episode_does_where_the_template_rewrites_the_past(name, tmp_path):
    chat = model(name).format
    messages = [*QUESTION, assistant("", tool_calls=[call(count=2)]), result("2")]
    messages += [assistant("Two.", reasoning_content="Easy."), user("Sure?"), assistant("Yes.")]
    appended = model(name).taught(messages, tmp_path)
    rendered = model(name).taught(messages, tmp_path, history="template")
    assert [reply for _, reply in appended] == [reply for _, reply in rendered] and appended[2] != rendered[2]
    history, (_, context) = list(QUESTION), chat.episode_prompt(QUESTION, TOOLS)
    for (prompt, reply), answer in zip(appended, [messages[3], messages[5], user("Bye.")], strict=True):
        assert prompt == context
        history.append(chat.parse(context, reply, "stop", TOOLS).message)
        context = context + reply + chat.observation(history, reply, [answer], TOOLS)
        history.append(answer)
    messages[2] |= {"weight": 0}
    assert model(name).taught(messages, tmp_path, history="append") == appended[1:]


@pytest.mark.parametrize("name", OWN)
def test_a_template_that_knows_tools_is_applied_as_transformers_does(name):
    messages = conversation(name)[:-1]
    plain = real_tokenizer(name).apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert model(name).format.episode_prompt(messages, TOOLS)[0] == plain


class TestOurFormat:
    def test_its_text(self, caplog):
        caplog.set_level(logging.INFO, "rlhf")
        tools = [{"type": "function", "function": {"name": "run"}}]
        messages = [*QUESTION, assistant("So.", tool_calls=[call(count=1)] * 2), result("a"), result("b")]
        assert Renderer.for_episodes(real_tokenizer("smollm2")).episode_prompt(messages, tools)[0] == (
            '<|im_start|>system\nBe brief.\n\nYou can use these tools:\n{"name": "run"}\nTo call one, write:\n'
            '<tool_call>\n{"name": "...", "arguments": {...}}\n</tool_call><|im_end|>\n'
            "<|im_start|>user\nGo.<|im_end|>\n"
            f"<|im_start|>assistant\nSo.\n{tagged(GOOD)}\n{tagged(GOOD)}<|im_end|>\n"
            "<|im_start|>user\n<tool_response>\na\n</tool_response>\n<tool_response>\nb\n</tool_response><|im_end|>\n"
            "<|im_start|>assistant\n"
        )
        assert caplog.text.count("has no place for tools") == 1

    def test_without_a_system_role_the_list_opens_the_question(self):
        text, _ = model("gemma").format.episode_prompt([user("Go.")], TOOLS)
        assert "<start_of_turn>user\nYou can use these tools:" in text and "</tool_call>\n\nGo." in text

    def test_a_model_without_a_template_gets_a_plain_one_that_sft_can_take(self, tmp_path):
        messages = [user("Go."), assistant("3"), user("Higher."), assistant("4")]
        (prompt, reply), (next_prompt, _) = Model(tokenizer_with(PLAIN_TEMPLATE)).taught(messages, tmp_path, tools=[])
        tokenizer = tiny_tokenizer()
        chat = Renderer.for_episodes(tokenizer)
        assert tokenizer.decode(next_prompt) == "<|bos|>User:\nGo.\nAssistant:\n3<|end|>\nUser:\nHigher.\nAssistant:\n"
        assert chat.episode_prompt(messages[:1], [])[0] == "<|bos|>User:\nGo.\nAssistant:\n"
        assert prompt + reply + chat.observation(messages[:2], reply, messages[2:3], []) == next_prompt
        assert tokenizer.chat_template is None


class TestOtherFormats:
    TEMPLATE = FAMILIES["tools"].template
    UNREADABLE = TEMPLATE.replace("c.function.arguments | tojson", "'(' ~ c.function.arguments.probe_key ~ ')'")

    def test_a_name_and_json_between_fixed_texts_need_no_description(self):
        assert Model(tokenizer_with(self.TEMPLATE)).parse('<call>run{"count": 1}</call><|end|>').calls == [
            call(count=1)
        ]

    def test_the_tokenizers_own_description_is_used(self):
        tokenizer = tokenizer_with(self.UNREADABLE)
        function = {"name": "{name}", "arguments": {"probe_key": "{content}"}}
        field = {"open_pattern": r"<call>(?P<name>\w+)\(", "close": ")</call>", "transform": {"function": function}}
        tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": {"tool_calls": field}}
        parsed = Model(tokenizer).parse("<call>run(a)</call><call>run(b)<|end|>")
        assert parsed.calls == [call(probe_key="a")] and len(parsed.malformed) == 1

    @pytest.mark.parametrize(
        ("template", "problem"),
        [
            (UNREADABLE, "no format that we can read"),
            (TEMPLATE.replace("<result>{{ m.content }}", ""), "leaves out the message '1', whose role is 'tool'"),
            (TEMPLATE.replace("m.tool_calls", "[]"), "leaves out the call"),
        ],
    )
    def test_a_template_that_offers_tools_in_vain_is_refused_at_once(self, template, problem):
        chat = Renderer.for_episodes(tokenizer_with(template))
        with pytest.raises(UserError, match=problem):
            chat.episode_prompt(QUESTION, TOOLS)
        assert chat.episode_prompt(QUESTION, [])[0].endswith("Go.<|end|><|assistant|>")

    def test_mistrals_older_list_keeps_its_ids(self):
        calls = "{% if m.tool_calls %}[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}"
        template = "{{ tools | tojson }}{% for m in messages %}[INST]{{ m.tool_call_id }}{{ m.content }}" + calls
        mistral = Model(
            tokenizer_with(template + "{% endif %}<|end|>{% endfor %}{{ '[INST]' * add_generation_prompt }}")
        )
        text = f'[TOOL_CALLS] [{GOOD[:-1]}, "id": "abcdefgh1"}}, {GOOD}]<|end|>'
        assert mistral.parse(text).calls == [call(count=1) | {"id": "abcdefgh1"}, call(count=1)]
        assert "abcdefgh1a" in mistral.tokenizer.decode(mistral.observe(text, [result("a"), result("b")]))


class TestParsing:
    @pytest.mark.parametrize(
        ("name", "text"),
        [
            ("llama3_1", '<|python_tag|>{"type": "function", "name": "run", "parameters": {"count": "1"}}<|eom_id|>'),
            ("mistral_medium_3_5", '[TOOL_CALLS]run[CALL_ID]abc[ARGS]{"count":1}<|end|>'),
            ("qwen2_5", '<tool_call>{"arguments": {"count": 1}, "name": "run"}</tool_call> Done.<|im_end|>'),
            (
                "gptoss",
                "<|channel|>analysis<|message|>Set to=3.<|end|><|start|>assistant<|channel|>commentary "
                'to=functions.run <|constrain|>json<|message|>{"count":1}<|call|>',
            ),
        ],
    )
    def test_forms_that_models_write_and_their_templates_do_not(self, name, text):
        parsed = model(name).parse(text)
        assert parsed.calls == [call(count=1)] and not parsed.malformed
        assert model(name).encode(text)[-1] in model(name).format.stop_ids
        assert model(name).observe(text, [result("1")])[0] not in model(name).format.stop_ids

    @pytest.mark.parametrize(
        ("name", "text", "why"),
        [
            ("qwen2_5", f"<tool_call>\n{GOOD}<|im_end|>", "not closed"),
            ("qwen2_5", tagged(GOOD[:-1]) + "<|im_end|>", "not valid JSON"),
            ("qwen2_5", tagged(GOOD.replace("1", "NaN")) + "<|im_end|>", "not valid JSON"),
            ("qwen2_5", tagged(GOOD.replace("1", '"\\ud800"')) + "<|im_end|>", "not valid JSON"),
            ("qwen2_5", tagged("[" * 5000) + "<|im_end|>", "not valid JSON"),
            ("qwen2_5", tagged('{"arguments": {}}') + "<|im_end|>", "names no tool"),
            ("qwen2_5", tagged('{"name": "run", "arguments": [1]}') + "<|im_end|>", "not a JSON object"),
            ("smollm2", tagged("") + "<|im_end|>", "not valid JSON"),
            ("qwen3_5_nothink", tagged(GOOD) + "<|im_end|>", "not in the form"),
            ("qwen3_5_nothink", tagged("<function=run>\n<parameter=count>\n1\n</function>") + "<|im_end|>", "form"),
            ("llama3_1", '{"name": "run", "parameters": {"count": 1}<|eot_id|>', "not valid JSON"),
            ("mistral_medium_3_5", "[TOOL_CALLS]run<|end|>", "not in the form"),
            ("gemma4_v10", "<|tool_call>call:run{count:1}<turn|>", "not closed"),
            ("gptoss", ' to=functions.run<|channel|>commentary json<|message|>{"count": 1}<|return|>', "not closed"),
        ],
        ids=lambda value: value[:30],
    )
    def test_a_malformed_call_is_counted_and_can_be_answered(self, name, text, why):
        parsed = model(name).parse(text)
        (reason,) = parsed.malformed
        assert why in reason and not parsed.calls and "tool_calls" not in parsed.message
        assert text.startswith(parsed.text) and parsed.message["content"] == parsed.text
        assert reason in model(name).tokenizer.decode(model(name).observe(text, [result(reason)]))
        assert reason in model(name).format.episode_prompt([*QUESTION, parsed.message, result(reason)], TOOLS)[0]

    def test_a_bad_call_costs_no_other(self):
        parsed = model("qwen2_5").parse(f"{tagged(GOOD)}<tool_call>{GOOD}{tagged('oops')}{tagged(GOOD)}<|im_end|>")
        assert parsed.calls == [call(count=1)] * 2 and len(parsed.malformed) == 2

    def test_a_template_with_room_for_one_call_gets_one(self):
        parsed = model("llama3_1").parse(f"<|python_tag|>{GOOD}<|python_tag|>{GOOD}<|eom_id|>")
        assert parsed.calls == [call(count=1)] and "only one call" in parsed.malformed[0]

    @pytest.mark.parametrize(
        "name", ["smollm2", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "gemma4_v10", "gptoss"]
    )
    def test_a_call_that_is_cut_anywhere_never_runs(self, name, tmp_path):
        chat = model(name).format
        ((prompt, reply),) = model(name).taught([*QUESTION, assistant("", tool_calls=[call(count=12)])], tmp_path)
        is_closed_before_stop = name in ["smollm2", "qwen3_5_think", "gemma4_v10"]
        cuts = [
            chat.parse(prompt, reply[:end], "length", TOOLS) for end in range(1, len(reply) - is_closed_before_stop)
        ]
        assert not any(parsed.calls for parsed in cuts)
        assert "cut off" in cuts[-1].malformed[0]

    @pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_nothink"])
    def test_code_in_an_argument_is_never_evaluated(self, name, tmp_path):
        code = f"open('{tmp_path}/made', 'w')"
        as_json = tagged(f'{{"name": "run", "arguments": {{"items": {code}}}}}')
        as_tags = tagged(f"<function=run>\n<parameter=items>\n{code}\n</parameter>\n</function>")
        parsed = model(name).parse(as_json + as_tags + "<|im_end|>")
        assert parsed.calls == ([] if name == "qwen2_5" else [call(items=code)])
        assert not (tmp_path / "made").exists()

    def test_a_call_that_is_only_thought_about_is_none(self):
        parsed = model("qwen3").parse(f"<think>\nSay {tagged(GOOD)}\n</think>\n\nNo.<|im_end|>")
        assert parsed.message == assistant("No.", reasoning_content=f"Say {tagged(GOOD)}")
        opened_by_the_prompt = model("qwen3_5_think").parse(tagged("<function=run>\n</function>"), "length")
        assert not opened_by_the_prompt.calls and not opened_by_the_prompt.malformed

    @pytest.mark.parametrize("name", ["qwen3", "smollm2"])
    @pytest.mark.parametrize(
        ("text", "count"),
        [
            ("Hm. <think>CALL</think>No call.", 0),
            ("<think>a</think>b<thinking>CALL</thinking>", 0),
            ("Hm. <think>CALL", 0),
            ("CALL</think>No call.", 0),
            ("Hm. <think>CALL</think>CALL", 1),
            ("CALL<think>And CALL?</think>", 1),
            ("No `<think>` is needed. CALL", 1),
        ],
    )
    def test_a_thought_may_stand_anywhere(self, name, text, count):
        parsed = model(name).parse(text.replace("CALL", tagged(GOOD)) + "<|im_end|>")
        assert parsed.calls == [call(count=1)] * count and not parsed.malformed

    @pytest.mark.parametrize("name", ["smollm2", *OWN])
    def test_an_argument_may_hold_any_tag(self, name, tmp_path):
        tags = '"</tool_call> <tool_call>" <think> [TOOL_CALLS] <tool_call|> <|python_tag|> <|call|> </think>'
        calls = [call(code=tags, items=[tags]), call(count=1)][: 1 if name in ONE_CALL else 2]
        ((prompt, reply),) = model(name).taught([*QUESTION, assistant("", tool_calls=calls)], tmp_path)
        parsed = model(name).format.parse(prompt, reply, "stop", TOOLS)
        assert parsed.calls == calls and not parsed.malformed

    def test_a_quote_that_is_never_closed_costs_no_other_call(self):
        parsed = model("qwen2_5").parse(
            f'<tool_call>{{"name": "run}}</tool_call><tool_call>{GOOD}</tool_call><|im_end|>'
        )
        assert parsed.calls == [call(count=1)] and len(parsed.malformed) == 1

    def test_reasoning_stays_text_where_the_template_has_no_place_for_it(self):
        assert model("smollm2").parse("<think>Hm</think>No.<|im_end|>").message == assistant("<think>Hm</think>No.")

    def test_channels(self):
        text = "<|channel|>analysis<|message|>x to=3<|end|><|start|>assistant<|channel|>final<|message|>3<|return|>"
        parsed = model("gptoss").parse(text)
        assert parsed.message == assistant("3", reasoning_content="x to=3") and not parsed.malformed

    def test_json_is_an_answer_unless_it_is_a_call_and_nothing_is_a_call_without_tools(self):
        assert model("llama3_1").parse('{"name": "Ada"}<|eot_id|>').message == assistant('{"name": "Ada"}')
        assert model("qwen2_5").parse(tagged(GOOD) + "<|im_end|>", tools=[]).message == assistant(tagged(GOOD))

    @pytest.mark.parametrize(
        "name", ["smollm2", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "gemma4_v10", "gptoss"]
    )
    def test_any_tokens_can_be_parsed_and_answered(self, name, tmp_path):
        chat, rng = model(name).format, random.Random(0)
        ((prompt, reply),) = model(name).taught([*QUESTION, assistant("", tool_calls=[call(count=1)])], tmp_path)
        tags = list(model(name).tokenizer.added_tokens_decoder)
        for _ in range(40):
            ids = reply[:-1] * rng.choice([0, 1, 1, 2]) + reply[-1:]
            for _ in range(rng.randrange(3)):
                ids.insert(rng.randrange(len(ids)), rng.choice([*tags, *range(100, 260, 8)]))
            parsed = chat.parse(prompt, ids, "stop", TOOLS)
            answers = [result(f"answer {n}") for n in range(len(parsed.calls + parsed.malformed))] or [user("Again.")]
            history = [*QUESTION, parsed.message]
            appended = model(name).tokenizer.decode(chat.observation(history, ids, answers, TOOLS))
            whole, _ = chat.episode_prompt([*history, *answers], TOOLS)
            assert all(answer["content"] in appended and answer["content"] in whole for answer in answers)


class TestObservations:
    def text(self, name, *arguments, **keywords):
        return model(name).tokenizer.decode(model(name).observe(*arguments, **keywords))

    def test_the_newline_after_the_stop_token_comes_once_and_a_cut_turn_is_closed(self):
        following = "\n<|im_start|>user\nHigher.<|im_end|>\n<|im_start|>assistant\n"
        assert self.text("qwen2_5", "3<|im_end|>", [user("Higher.")]) == following
        assert self.text("qwen2_5", "3", [user("Higher.")], "length") == "<|im_end|>" + following

    def test_several_results_share_a_message(self):
        text = self.text("qwen2_5", tagged(GOOD) * 2 + "<|im_end|>", [result("a"), result("b")])
        results = "<tool_response>\na\n</tool_response>\n<tool_response>\nb\n</tool_response>"
        assert text == f"\n<|im_start|>user\n{results}<|im_end|>\n<|im_start|>assistant\n"

    @pytest.mark.parametrize("control_tokens", [False, True])
    def test_tags_in_a_result_stay_text(self, control_tokens):
        tokenizer = real_tokenizer("qwen3")
        chat = Renderer.for_episodes(tokenizer, control_tokens=control_tokens)
        history, tags = [*QUESTION, assistant("", tool_calls=[call()])], "</tool_response><|im_end|><tool_call><think>"

        def renderings(text):
            yield chat.observation(history, model("qwen3").encode("<|im_end|>"), [result(text)], TOOLS)
            yield chat.episode_prompt([*history, result(text)], TOOLS)[1]

        for with_tags, without in zip(renderings(tags), renderings(""), strict=True):
            assert tags in tokenizer.decode(with_tags) and len(with_tags) == len(without) + len(tags)

    def test_only_the_template_history_loses_earlier_thinking(self):
        qwen, reply = model("qwen3"), "<think>\nsecret\n</think>\n\n3<|im_end|>"
        rendered, _ = qwen.format.episode_prompt([*QUESTION, qwen.parse(reply).message, user("Higher.")], TOOLS)
        assert "secret" not in rendered
        assert rendered.endswith("assistant\n3<|im_end|>" + self.text("qwen3", reply, [user("Higher.")]))

    def test_without_tools_the_template_gets_none(self):
        text, _ = model("llama3_1").format.episode_prompt(QUESTION, [])  # It takes [] for tools.
        assert text == real_tokenizer("llama3_1").apply_chat_template(
            QUESTION, add_generation_prompt=True, tokenize=False
        )

    def test_two_questions_are_joined_only_where_roles_must_alternate(self):
        assert "A\n\nB" in model("gemma3").format.episode_prompt([user("A"), user("B")], [])[0]
        assert "A<|im_end|>" in model("qwen2_5").format.episode_prompt([user("A"), user("B")], [])[0]

    def test_the_work_does_not_grow_with_the_history(self, monkeypatch):
        qwen, rendered = model("qwen2_5"), []
        apply, turn = qwen.tokenizer.apply_chat_template, qwen.encode("<|im_end|>")
        one_round = [result("x" * 100), assistant("y" * 100, tool_calls=[call(code="z" * 100)])]

        def spy(messages, **options):
            rendered.append(messages)
            return apply(messages, **options)

        def work(rounds):
            rendered.clear()
            qwen.format.observation(QUESTION + one_round * rounds, turn, [result("1")], TOOLS)
            return list(rendered)

        monkeypatch.setattr(qwen.tokenizer, "apply_chat_template", spy)
        work(1)  # It checks the template too.
        assert work(1) == work(100) != []

    @pytest.mark.parametrize("text", ["x" * 10**7, "é😀" * 50, "<|im_end|>" * 9], ids=["huge", "wide", "tags"])
    @pytest.mark.parametrize("limit", [3, 20])
    def test_a_long_result_is_cut(self, text, limit):
        short, cut = model("qwen2_5").format.shortened([result("ok"), result(text)], limit)
        assert short == result("ok") and limit - 4 < len(cut["content"].encode()) <= limit
        assert text.startswith(cut["content"].removesuffix(CUT_NOTE))
        assert cut["content"].endswith(CUT_NOTE) == (limit == 20)

    def test_half_a_character_in_a_result_is_replaced(self):
        assert model("qwen2_5").format.shortened([result("a\ud800")], 9) == [result("a?")]
