"""No held-out figure counts a prompt that is trained on."""

import json
from pathlib import Path

import pytest

import rlhf
from rlhf.cli.main import main
from rlhf.config.schema.data import DataConfig
from rlhf.data.prompts import load_prompts
from rlhf.runs.checkpoint.manifest import read_state
from rlhf.runs.logs import read_run
from rlhf.tracking.report.page import write_report
from tests.support import supervised
from tests.support.launch import overrides
from tests.support.small_runs import checksum, settings, train
from tests.support.supervised import read_rows, write_rows
from tests.support.tiny import tiny_tokenizer

pytestmark = pytest.mark.usefixtures("no_report")
REWARD = {"reward.mine.path": "tests.support.small_runs:checksum"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def file(name, rows):
    return write_rows(Path(f"{name}.jsonl"), rows)


def chat(*turns, system=None):
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def held_out(trained, evaluated, with_environment=False, **keys):
    data = DataConfig(train=trained, eval=evaluated, shuffle=False, **keys)
    options = {"max_tokens": 99, "seed": 0, "template_kwargs": {}, "columns_set_the_task": with_environment}
    return load_prompts(data, tiny_tokenizer(chat=True), **options).eval


@pytest.mark.parametrize(
    ("trained", "row", "is_same"),
    [
        (["why not?"], " why  not?\r\n", True),
        (["caf\xe9"], "cafe\u0301", True),
        (["why?"], chat("why?", "So.", system="Be brief."), True),
        (["why?"], {"prompt": json.dumps(chat("why?")["messages"])}, True),
        (["Add\n\n1 2"], {"instruction": "Add", "input": "1 2"}, True),
        ([{"instruction": "Add", "input": "1 2"}], {"instruction": "Add", "input": "3 4"}, False),
        (["why?"], chat("Hi", "Hello", "why?"), False),
        (["Spell A"], "Spell a", False),
        ([chat("Sum up.", system=text) for text in "AB"], chat("Sum up.", system="B"), True),
        ([chat("Sum up.", system=text) for text in "AB"], chat("Sum up.", system="C"), False),
    ],
)
def test_rows_are_compared_by_what_they_ask(trained, row, is_same):
    found = held_out(file("train", trained), file("test", [row]))
    assert found.is_training_data == is_same and len(found) == 1


@pytest.mark.parametrize(("with_environment", "left"), [(True, [3]), (False, [2, 3])])
def test_an_environment_s_columns_tell_tasks_apart(with_environment, left):
    trained, evaluated = ([{"prompt": "Guess.", "secret": secret} for secret in two] for two in ((1, 2), (2, 3)))
    found = held_out(file("train", trained), file("test", evaluated), with_environment)
    assert [prompt.columns["secret"] for prompt in found] == left and found.is_training_data != with_environment


def test_every_source_and_every_set_is_compared():
    sources = [file("a", ["a1", "a2"]), file("b", ["b1", "b2"])]
    sets = {"seen": sources[1], "mixed": [file("c", ["a1"]), file("d", ["b2", "d1"])], "new": file("e", ["e1"])}
    found = held_out(sources, sets).by_set()
    assert [(name, [one.raw for one in own], own.left_out, own.is_training_data) for name, own in found.items()] == [
        ("mixed", ["d1"], 2, False),
        ("new", ["e1"], 0, False),
        ("seen", ["b1", "b2"], 0, True),
    ]
    assert len(held_out(sources, sets["mixed"], overlap="keep")) == 3


@pytest.mark.parametrize("kind", ["sft", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("rm", "dpo"))])
def test_the_supervised_stages_leave_them_out(kind, tiny_llama, tmp_path):
    def rows(prompts, answer):
        answers = {"completion": answer} if kind == "sft" else {"chosen": answer, "rejected": "no"}
        return [{"prompt": prompt} | answers for prompt in prompts]

    def last_evaluation(name, prompts):
        keys = {"train__steps": 1, "data__eval": file(name, rows(prompts, "yes"))}
        return read_run(supervised.run(kind, tiny_llama, tmp_path / name, rows("abc", "fine"), **keys)).evals[-1]

    assert last_evaluation("leaky", "bxcy") == last_evaluation("clean", "xy") | {"eval/left_out": 2}


def evaluate(*arguments):
    assert main(["eval", *map(str, arguments), "run.dir=results"]) == 0
    card = json.loads(Path("results/eval.json").read_text())
    prompts = {row["prompt"] for row in read_rows(Path("results/completions.jsonl"))}
    Path("results").rename(f"results-{len(list(Path().glob('results-*')))}")
    return card, prompts


def test_eval_knows_what_a_run_trained_on_without_its_data(tiny_llama, tmp_path, capsys):
    run = train(tiny_llama, tmp_path / "run", data=["a", "b"], data__eval=file("test", ["a", "x", "y"]))
    assert run.metrics[-1]["eval/left_out"] == 1
    card, prompts = evaluate("run", *overrides(REWARD))
    assert (prompts, card["left_out"], card["is_training_data"]) == ({"x", "y"}, 1, False)
    assert card["model"]["reward/mean"]["mean"] == pytest.approx(run.metrics[-1]["eval/reward/mean"])
    assert "1 left out" in capsys.readouterr().out

    keys = overrides(REWARD | {"reward.mine.in_process": True, "rollout.max_new_tokens": 2})
    assert evaluate(tiny_llama, "against=run/model", "data.eval=test.jsonl", *keys)[1] == {"x", "y"}
    assert evaluate(tiny_llama, f"data.train={file('x', ['x'])}", "data.eval=test.jsonl", *keys)[1] == {"a", "y"}
    assert evaluate(tiny_llama, "data.train=./gone.jsonl", "data.eval=test.jsonl", *keys)[1] == {"a", "x", "y"}
    assert not evaluate("run", "data.train=x.jsonl", *keys)[0]["is_training_data"]


@pytest.mark.slow
def test_eval_marks_the_training_data(tiny_llama, tmp_path, capsys):
    keys = settings(tiny_llama, "run", data__train=file("train", ["a", "b", "c"]), train__steps=1)
    assert main(["train", *overrides(keys | REWARD)]) == 0
    capsys.readouterr()
    assert evaluate("run")[0]["is_training_data"]
    assert "on training data" in capsys.readouterr().out
    assert evaluate("run/checkpoints/step-000001", "data.holdout=1")[0]["is_training_data"]  # Set aside too late.

    assert main(["fork", "run", "fork", f"data.train={file('more', ['d'])}", "train.steps=2"]) == 0
    assert evaluate("fork", f"data.eval={file('test', ['a', 'd', 'x'])}")[1] == {"x"}

    keys = {"model.name": tiny_llama, "rollout.max_new_tokens": 2, "reward.mine.in_process": True}
    assert rlhf.evaluate(keys | {"run.dir": "python"}, data=["a"], rewards={"mine": checksum})["is_training_data"]


def test_training_data_is_marked_in_a_run_and_picks_no_best_checkpoint(tiny_llama, tmp_path, caplog, capsys):
    rows = file("train", ["a", "b"])
    assert main(["train", *overrides(settings(tiny_llama, "run", data__train=rows, data__eval=rows) | REWARD)]) == 0
    assert read_state(tmp_path / "run/checkpoints/step-000002")["best"] is None
    page = write_report([tmp_path / "run"], tmp_path / "page.html").read_text(encoding="utf-8")
    for shown in (capsys.readouterr().err, page):
        assert "reward on training data" in shown and "held-out reward" not in shown.lower()

    sets = {"seen": rows, "new": file("new", ["x", "y"])}
    last = train(tiny_llama, tmp_path / "sets", data=["a", "b"], data__eval=sets).metrics[-1]
    assert last["eval/reward/mean"] == last["eval/new/reward/mean"] != last["eval/seen/reward/mean"]
    assert [key for key in last if "is_training_data" in key] == ["eval/seen/is_training_data"]
    assert read_state(tmp_path / "sets/checkpoints/step-000002")["best"]["merit"] == last["eval/new/reward/mean"]
