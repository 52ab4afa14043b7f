"""An exported model's own template writes what the model was trained on."""

import copy

import pytest
import transformers

import rlhf
from rlhf.chat.renderer import Renderer
from rlhf.chat.template import trained_template
from tests.chat.templates import real_tokenizer
from tests.chat.test_renderer import OURS, TOOLS, call, conversation, result
from tests.data.loading import assistant, user
from tests.support.small_runs import dump, train
from tests.support.tiny import save_tiny, tiny_tokenizer

TOOL_FILE = 'def add(a: int) -> int:\n    """Adds.\n\n    Args:\n        a: A number.\n    """\n    return a\n'


def served(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def exported(tokenizer, template_kwargs=None, tools=True):
    copied = copy.deepcopy(tokenizer)
    copied.chat_template = trained_template(tokenizer, template_kwargs or {}, episodes=False, tools=tools)
    return copied


@pytest.mark.parametrize("name", [*OURS, "gemma", "deepseek_r1_distill", "smolvlm"])
def test_our_format_goes_with_the_model_to_a_server_and_to_the_next_run(name):
    own, messages = real_tokenizer(name), conversation(name)[1:-1]
    new = exported(own)
    trained, _ = Renderer.for_episodes(own).episode_prompt(messages, TOOLS)
    assert Renderer.for_episodes(new).episode_prompt(messages, TOOLS)[0] == trained
    assert exported(new).chat_template == new.chat_template
    if name == "smolvlm":  # It takes text only in parts.
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    assert served(new, messages, tools=TOOLS) == trained
    assert served(new, messages[:1]) == served(own, messages[:1])


def test_it_takes_calls_as_openais_clients_send_them():
    sent = {"id": "1", "type": "function", "function": {"name": "run", "arguments": '{"count": 1}'}}
    new = exported(real_tokenizer("smollm2"))
    texts = [
        served(new, [user("Go."), assistant(content, tool_calls=[one]), result("1")], tools=TOOLS)
        for content, one in ((None, sent), ("", call(count=1)))
    ]
    assert texts[0] == texts[1] and '{"name": "run", "arguments": {"count": 1}}' in texts[0]


def test_the_runs_switches_become_the_defaults_and_its_free_text_does_not():
    qwen, oss = real_tokenizer("qwen3"), real_tokenizer("gptoss")
    assert exported(qwen).chat_template == qwen.chat_template
    new = exported(qwen, {"enable_thinking": False})
    assert served(new, [user("Q")]) == served(qwen, [user("Q")], enable_thinking=False)
    assert served(new, [user("Q")], enable_thinking=True) == served(qwen, [user("Q")])
    new = exported(oss, {"reasoning_effort": "high", "model_identity": "private"})
    assert "Reasoning: high" in served(new, [user("Q")]) and "private" not in new.chat_template


def test_sft_exports_it_only_if_its_data_had_tools(tmp_path, no_report):
    tiny_tokenizer(chat=True).save_pretrained(model := save_tiny(tmp_path / "start", max_position_embeddings=1024))
    for name, tools in (("with", TOOLS[:1]), ("without", [])):
        rows = [{"messages": [user("Q"), assistant("A")], "tools": tools}]
        rlhf.sft({"model.name": model, "run.dir": str(tmp_path / name), "train.steps": 1}, data=rows)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / name / "model")
        assert ("You can use these tools" in served(tokenizer, [user("Q")], tools=TOOLS)) == bool(tools)


@pytest.mark.parametrize("chat", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_episodes_export_it(chat, tmp_path, no_report):
    tiny_tokenizer(chat=chat).save_pretrained(model := save_tiny(tmp_path / "start", max_position_embeddings=1024))
    (tmp_path / "tools.py").write_text(TOOL_FILE)
    keys = {"env__tools": [str(tmp_path / "tools.py")], "train__steps": 1, "data__max_prompt_tokens": 900}
    train(model, tmp_path / "run", data=["Q"], **keys)
    tokenizer, namespace = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model"), {}
    exec(TOOL_FILE, namespace)
    shown = tokenizer.decode(dump(tmp_path / "run", 1)[0]["prompt_ids"])
    assert served(tokenizer, [user("Q")], tools=[namespace["add"]]) == shown
