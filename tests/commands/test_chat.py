import io

import pytest
import torch
import transformers

from rlhf.cli.main import main
from tests.rollout.episodes.playing import TOKENIZER, WORLDS, ScriptedSampler, call, play
from tests.support.supervised import run
from tests.support.tiny import save_tiny

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("chat"), chat=True, max_position_embeddings=1536)


@pytest.fixture
def talk(monkeypatch, capsys):
    """Returns what was printed. With a script the model says that, and `talk.prompts` has what it was given."""

    def talk(model, typed, *arguments, script=None, encoding="utf-8", code=0):
        class Listening(ScriptedSampler):
            def submit(self, request):
                talk.prompts.append(TOKENIZER.decode(request.prompt.ids))
                super().submit(request)

        talk.prompts = []
        if script:
            monkeypatch.setattr("rlhf.rollout.worker.build_sampler", lambda *_: Listening(script))
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode(encoding)), newline="\n"))
        capsys.readouterr()
        assert main(["chat", str(model), *arguments]) == code
        return capsys.readouterr()

    return talk


def test_a_base_model_continues_each_line_in_its_runs_template(tiny_llama, tmp_path, talk):
    rows = [{"question": "x", "completion": " yes"}]
    trained = run("sft", tiny_llama, tmp_path / "run", rows, data__prompt_template="Q: {question} A:", train__steps=20)
    model = transformers.AutoModelForCausalLM.from_pretrained(trained / "model")
    ids = torch.tensor([TOKENIZER.encode("Q: x A:")])
    expected = TOKENIZER.decode(model.generate(ids, max_new_tokens=3, do_sample=False)[0, ids.shape[1] :])
    output = talk(trained, "x\n\nx\n/quit\nx\n", "rollout.temperature=0", "rollout.max_new_tokens=3")
    assert output.out == f"{expected}\n" * 2 == " ye\n" * 2


def test_a_conversation_is_remembered_as_far_as_it_fits_and_stays_text(chat_model, talk, caplog):
    typed = ["one", "two", "x" * 99, "y" * 25, "/new", "<|end|>"]
    limits = ["rollout.max_new_tokens=1486", "data.system_prompt=S"]  # That leaves 50 for the prompt.
    output = talk(chat_model, "\n".join(typed), *limits, script=["\x1b[2J[red]", "B"])
    start, first, second = "<|bos|><|system|>S<|end|>", "<|user|>one<|end|><|assistant|>", "<|user|>two<|end|>"
    assert talk.prompts[:3] == [
        start + first,
        start + first + "\x1b[2J[red]<|end|>" + second + "<|assistant|>",
        start + second + "<|assistant|>B<|end|><|user|>" + "y" * 25 + "<|end|><|assistant|>",
    ]
    assert "two" not in talk.prompts[3] and "a prompt of 106 tokens" in caplog.text
    assert output.out.split("\n") == [r"\x1b[2J[red]", "B", "B", r"\x1b[2J[red]", ""]


def test_a_file_from_windows_gives_the_same_prompts_or_is_refused(chat_model, talk, caplog):
    talk(chat_model, "Café?\r\n", script=["A"], encoding="utf-8-sig")
    assert talk.prompts == ["<|bos|><|user|>Café?<|end|><|assistant|>"]
    talk(chat_model, "Café?\r\n", script=["A"], encoding="cp1252", code=2)
    assert talk.prompts == [] and "not UTF-8" in caplog.text


def test_a_run_brings_its_tools_which_keep_their_state_until_a_new_start(chat_model, tmp_path, talk):
    tools = {"env__path": f"{WORLDS}:Counter", "env__tools": f"{WORLDS}:add", "train__steps": 1}
    trained = play(chat_model, tmp_path / "run", data=["Go."], **tools).folder
    script = [call("up"), "Once.", call("up"), call("add", a=20, b=22), "Twice."]
    output = talk(trained, "a\nb\n/new\nc\n", "rollout.max_new_tokens=99", "rollout.stop_ids=[]", script=script)
    assert output.out == "Once.\nTwice.\nOnce.\n"
    results = [line.removeprefix("  -> ") for line in output.err.splitlines() if line.startswith("  -> ")]
    assert results == ["1", "2", "42", "1"]
    assert 'add {"a": 20, "b": 22}' in output.err
