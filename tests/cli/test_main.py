import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import rlhf
from rlhf.cli.commands import COMMANDS, Command
from rlhf.cli.main import main
from rlhf.config.validation import to_dict
from tests.tracking.runs import make_run, step_metrics

OWN = ["model.name=m", "data.train=d.csv", "reward=math"]


@pytest.fixture
def calls(monkeypatch, tmp_path, no_preflight):
    """What each command is called with."""
    monkeypatch.chdir(tmp_path)
    calls = []

    for name in ("train", "check", "sft", "rm", "dpo", "eval", "export"):

        def record(*arguments, name=name, **keywords):
            calls.append((name, *arguments, *keywords.items()))

        module = "train" if name in ("sft", "rm", "dpo") else name
        monkeypatch.setattr(f"rlhf.commands.{module}.{name}", record)
    return calls


def save_run(folder, config, **record):
    folder.mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump(to_dict(config)))
    (folder / "run.json").write_text(json.dumps({"format": 2, "kind": "train"} | record))


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["--help"], 0),
        (["train", "--help"], 0),
        (["train", "train.stpes=1"], 2),
        (["compare", "rollout.group_size=1", *OWN], 2),
    ],
)
def test_help_and_mistakes_load_nothing_heavy(arguments, code):
    command = [sys.executable, "-X", "importtime", "-m", "rlhf", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == code
    assert "yaml" in imported and not imported & {"torch", "transformers", "numpy", "datasets", "wandb"}
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    assert main([]) == 0
    assert f"\n  {name} " in capsys.readouterr().out
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"usage: rlhf {name}" in capsys.readouterr().out


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"rlhf {rlhf.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean rlhf train?"),
        (["algo=ppo"], "rlhf train algo=ppo"),
        (["train", "--steps", "3"], "key=value"),
        (["train", "--config", "none.yaml"], "none.yaml"),
        (["train", "--config-dir", "none"], "no folder none"),
        (["train", "data.train=d.csv"], "model.name is required"),
        (["train", "\x1b[2J=1"], r"\x1b[2J"),
        (["train", "reward=r.py:f"], "reward.mine.path=r.py:f"),
        (["train", "reward.path=r.py:f"], "reward.mine.path=r.py:f"),
        (["train", "reward.units=r.py:f"], "reward.units.path=r.py:f"),
        (["resume", "nowhere"], "no run.json"),
        (["resume"], "RUN"),
        (["export", "nowhere", "out"], "no folder nowhere"),
        (["report", "nowhere"], "does not exist"),
    ],
)
def test_a_mistake_exits_with_2_before_any_stage(arguments, message, calls, capsys):
    assert main(arguments) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert (output.out, calls, list(Path().iterdir())) == ("", [], [])


@pytest.mark.parametrize(
    ("error", "code"),
    [(rlhf.UserError, 2), (rlhf.TrainingError, 1), (rlhf.Interrupted, 75), (KeyboardInterrupt, 130)],
)
def test_exit_codes(error, code, no_preflight, monkeypatch, capsys):
    def fail(config):
        raise error("Interrupted, or worse")

    monkeypatch.setattr(Command, "function", staticmethod(fail))
    assert main(["train", *OWN]) == code
    assert "Interrupted" in capsys.readouterr().err


def test_the_demo_says_so(calls, capsys):
    assert main(["train"]) == main(["check", *OWN]) == 0
    assert [(name, config.task) for name, config in calls] == [
        ("train", "sentiment"),
        ("check", None),
    ]
    assert capsys.readouterr().err.count("task=sentiment") == 1


def test_the_printed_config_is_valid_input(calls, capsys):
    arguments = [*OWN, "algo=ppo", "data.system_prompt=é: ${x} #1", "model.revision=123e456"]
    assert main(["train", *arguments[:2], "--cfg", "job", *arguments[2:]]) == 0
    Path("exp.yaml").write_text(capsys.readouterr().out, encoding="utf-8")
    assert main(["train", "--config", "exp.yaml"]) == main(["train", *arguments]) == 0
    assert len(calls) == 2 and calls[0] == calls[1]


def test_resume_takes_the_stored_config_wherever_the_run_has_moved(calls):
    main(["train", *OWN, "algo=ppo", "run.dir=old"])
    config = calls.pop()[1]
    save_run(Path("lr=1 é"), config)
    assert main(["resume", "lr=1 é", "train.steps=99"]) == 0
    config.run.dir, config.train.steps = "lr=1 é", 99
    assert calls == [("train", config)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "run.json").write_text('{"format": 99, "kind": "train"}'), "format 99"),
        (lambda run: (run / "run.json").write_text('{"form'), "run.json is damaged"),
        (lambda run: (run / "config.yaml").unlink(), "config.yaml"),
        (lambda run: (run / "config.yaml").write_text("{model: {name: m}, reward: {math: {}}}"), "rlhf.train again"),
    ],
)
def test_resume_explains_what_it_cannot_continue(damage, message, calls, capsys):
    main(["train", *OWN])
    save_run(Path("run"), calls.pop()[1])
    damage(Path("run"))
    assert main(["resume", "run"]) == 2
    assert message in capsys.readouterr().err


def test_export_passes_its_options_on(calls):
    assert main(["export", ".", "out", "--dtype", "bfloat16"]) == 0
    options = {"dtype": "bfloat16", "adapter": False, "repository": None, "public": False}
    assert calls == [("export", Path(), Path("out"), *options.items())]


@pytest.mark.parametrize("kind", ["sft", "rm"])
def test_supervised_runs_start_and_resume(kind, calls):
    assert main([kind, "model.name=m", "data.train=d.csv", "train.batch_size=4", "run.dir=run"]) == 0
    save_run(Path("run"), calls[0][1], kind=kind)
    assert main(["resume", "run"]) == 0
    assert calls[0] == calls[1] and calls[0][0] == kind


@pytest.mark.parametrize("model", ["a=1", "a=1/model", "a=1/checkpoints/step-000002"])
def test_eval_takes_a_runs_data_rewards_and_sampling_as_defaults(model, calls):
    main(["train", "task=gsm8k", "rollout.max_new_tokens=9", "model.lora.rank=8", "train.precision=bf16"])
    save_run(Path("a=1"), calls.pop()[1])
    Path(model).mkdir(parents=True, exist_ok=True)
    for more in (["rollout.top_k=5"], ["data.eval=mine.csv"], ["task=sentiment"]):
        assert main(["eval", model, *more]) == 0
    same, other_data, other_task = (config for _, config in calls)
    assert (same.model.name, same.model.lora.rank, same.train.precision) == (model, 0, "auto")
    assert (same.data.train, list(same.reward)) == ("openai/gsm8k", ["math"])
    assert (same.rollout.max_new_tokens, same.rollout.top_k) == (9, 5)
    assert (other_data.data.eval_split, other_data.data.prompt_template) == (None, same.data.prompt_template)
    assert (other_task.model.name, list(other_task.reward)) == (model, ["model"])


def test_eval_takes_any_model_as_its_first_argument_or_as_a_key(calls):
    assert main(["eval", "org/model", "task=gsm8k"]) == main(["eval", "model.name=org/model", "task=gsm8k"]) == 0
    assert calls[0] == calls[1] and calls[0][1].model.name == "org/model"


def test_report_writes_what_the_output_s_name_says(calls, capsys):
    make_run(Path("run"), metrics=[step_metrics(1), step_metrics(2)])
    assert main(["report", "run", "-o", "plot.png"]) == 0
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    assert main(["report", "run", "-o", "."]) == 2
    assert "is a folder" in capsys.readouterr().err


def test_a_report_made_inside_a_study_leaves_the_studys_page(calls):
    make_run(Path("grpo-seed0"), metrics=[step_metrics(1), step_metrics(2)])
    Path("study.json").write_text("{}")
    Path("report.html").write_text("the verdict")
    assert main(["report", "."]) == 0
    assert Path("report.html").read_text() == "the verdict" and Path("runs.html").exists()
