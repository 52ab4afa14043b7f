"""The manual against the product: the commands of the README and the tutorial run, and every link leads somewhere."""

import functools
import io
import json
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import transformers
from markdown_it import MarkdownIt

from rlhf.cli.main import main
from rlhf.runs.logs import read_run
from rlhf.tracking.console import plain
from tests.support.tiny import save_tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
TINY_SIZE = ["train.steps=2", "rollout.prompts_per_step=2", "rollout.group_size=2", "log.wandb.mode=disabled"]
OVERRIDES = {
    "check": TINY_SIZE,
    "generate": ["generate.min_score=null"],  # A random model earns no reward.
    "sft": ["train.steps=1", "log.wandb.mode=disabled"],
    "train": [*TINY_SIZE, "checkpoint.every=1", "eval.samples=2"],
    "resume": ["train.steps=3"],
    "fork": ["--step", "1", "train.steps=2"],
    "compare": [*TINY_SIZE, "train.steps=1", "compare.seeds=1", "eval.samples=1"],
}

# A real shell reads the page and writes its files. Each call of `rlhf` is only noted, with its working directory.
SHELL_PRELUDE = r"""
set -e
pip() { :; }
rlhf() { printf '%s\t' "$PWD" "$@"; echo; }
"""


@functools.cache
def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def code_blocks(page, language):
    return [token.content for token in parse(page) if token.type == "fence" and token.info == language]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Tiny models, in folders that are named like the hub ids of the manual."""
    folder = tmp_path_factory.mktemp("hub")
    save_tiny(folder / "distilbert/distilgpt2", "gpt2")
    save_tiny(folder / "HuggingFaceTB/SmolLM2-135M-Instruct", chat=True)
    save_tiny(
        folder / "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        auto_class=transformers.AutoModelForSequenceClassification,
        id2label={0: "NEGATIVE", 1: "POSITIVE"},
    )
    return folder


@pytest.fixture
def follow(hub, tmp_path, monkeypatch, no_report):
    """Runs a page's shell blocks in an empty folder, and returns the names of its `rlhf` commands."""

    monkeypatch.setattr("rlhf.commands.compare.write_report", lambda *_, **__: None)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"My heater rattles.\n")))

    def follow_page(page):
        script = SHELL_PRELUDE + "".join(code_blocks(page, "sh"))
        shell = subprocess.run(["bash", "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
        calls = [line.removesuffix("\t").split("\t") for line in shell.stdout.splitlines()]

        last_directory = calls[-1][0]
        monkeypatch.chdir(last_directory)
        for owner in hub.iterdir():
            Path(owner.name).symlink_to(owner)

        for _, command, *arguments in calls:
            exit_code = main([command, *arguments, *OVERRIDES.get(command, [])])
            found_trouble = command == "check" and exit_code == 1  # As it may with a random model.
            assert exit_code == 0 or found_trouble, f"rlhf {command} {' '.join(arguments)}"
        return [call[1] for call in calls]

    return follow_page


def test_the_readme_trains_two_models(follow):
    assert follow(ROOT / "README.md") == ["train", "check", "train"]
    assert len(list(Path("runs").glob("*/model/model.safetensors"))) == 2


def test_the_tutorial_ends_in_a_model_that_generates(follow, capsys, caplog):
    page = ROOT / "docs/start/tutorial.md"
    commands = ["--version", "check", "check", "generate", "sft", "train", "eval", "fork", "compare", "chat"]
    assert follow(page) == commands
    reply = capsys.readouterr().out.splitlines()[-1]
    assert read_run(Path("runs/start")).config["data"]["train"] == "good.jsonl"
    assert read_run(Path("runs/tickets")).config["model"]["name"] == "runs/start/model"
    assert read_run(Path("runs/rloo")).config["algo"]["estimator"]["name"] == "rloo"
    assert list(json.loads(Path("runs/study/results.json").read_text())["arms"]) == ["grpo", "rloo"]

    (quoted_warning,) = re.findall(r"^Warning: (.*) \.\.\.$", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert quoted_warning in caplog.text
    (scorecard,) = Path("runs").glob("*/eval.json")
    figures = json.loads(scorecard.read_text())
    assert figures["prompts"] == 4
    assert figures["difference"]["reward/helpful"]["mean"] is not None

    (usage,) = code_blocks(page, "python")
    exec(usage, {})
    by_transformers = plain(capsys.readouterr().out)
    assert by_transformers.startswith("Customer: My heater rattles.\nSupport:") and reply and reply in by_transformers


def test_a_loss_goes_from_its_formula_to_a_comparison_in_under_twenty_lines(follow, monkeypatch):
    page = ROOT / "docs" / "losses.md"
    monkeypatch.setitem(OVERRIDES, "compare", [*TINY_SIZE, "compare.seeds=1", "eval.max_prompts=2"])
    monkeypatch.setattr("rlhf.commands.compare.write_report", lambda *_, **__: None)
    assert follow(page) == ["train", "check", "compare"]
    assert code_blocks(page, "sh")[1].count("\n") < 20
    (results,) = (json.loads(file.read_text()) for file in Path("runs").glob("*/results.json"))
    assert list(results["arms"]) == ["grpo", "gmpo"] and not results["failures"]
    (metrics,) = Path("runs").glob("*/gmpo-seed0/metrics.jsonl")
    assert "loss/clipped" in metrics.read_text()


def link_targets(page):
    for token in parse(page):
        for child in token.children or ():
            if child.type in ("link_open", "image"):
                yield child.attrs.get("href") or child.attrs["src"]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = parse(page)
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = "".join(child.content for child in tokens[index + 1].children)
            yield re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def is_broken(page, target):
    address = urlsplit(target)
    if address.scheme:
        return False
    file = page.parent / address.path if address.path else page
    if not file.exists():
        return True
    return bool(address.fragment) and address.fragment not in anchors(file)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert [target for target in link_targets(page) if is_broken(page, target)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / urlsplit(target).path for target in link_targets(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}
