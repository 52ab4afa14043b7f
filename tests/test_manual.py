"""The manual against the product: its first commands run, and every link, key and path that it names exists."""

import io
import json
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from rlhf.runs.logs import read_run
from rlhf.tracking.console import plain
from tests.support.pages import TINY_SIZE, code_blocks, follow_page, parse, save_hub

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE_PATH = re.compile(r"(?<![\w./-])(?:rlhf|tests|scripts|configs|examples|docs|\.ci)/[\w./-]*[\w/]")
MODULE = re.compile(r"python -m ((?:scripts|tests)[\w.]+)")
MAKE_TARGET = re.compile(r"(?:^|`)make ([\w-]+)", re.MULTILINE)
KEY = re.compile(
    r"(?<![\w./-])(?:algo|checkpoint|compare|critic|data|dpo|env|eval|generate|log|model|rollout|score|train)\.[\w.]*\w"
)
OVERRIDES = {
    "check": TINY_SIZE,
    "generate": ["generate.min_score=null"],  # A random model earns no reward.
    "sft": ["train.steps=1", "log.wandb.mode=disabled"],
    "train": [*TINY_SIZE, "checkpoint.every=1", "eval.samples=2"],
    "resume": ["train.steps=3"],
    "fork": ["--step", "1", "train.steps=2"],
    "compare": [*TINY_SIZE, "train.steps=1", "compare.seeds=1", "eval.samples=1"],
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    return save_hub(tmp_path_factory.mktemp("hub"))


@pytest.fixture
def follow(hub, tmp_path, monkeypatch, no_report):
    """Runs a page's shell blocks in an empty folder, and returns the names of its `rlhf` commands."""
    monkeypatch.setattr("rlhf.commands.compare.write_report", lambda *_, **__: None)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"My heater rattles.\n")))
    return lambda page: follow_page(page, tmp_path, hub, OVERRIDES, monkeypatch)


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


def test_a_loss_goes_from_its_formula_to_a_comparison_in_under_twenty_lines(follow, tmp_path, monkeypatch):
    (listing,) = [block for block in code_blocks(ROOT / "docs/guides/algorithms.md", "sh") if "gmpo.py" in block]
    assert listing.count("\n") < 20
    page = tmp_path / "page.md"
    page.write_text(f"```sh\n{listing}```")
    monkeypatch.setitem(OVERRIDES, "compare", [*TINY_SIZE, "compare.seeds=1", "eval.max_prompts=2"])
    assert follow(page) == ["check", "compare"]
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_path_module_and_make_target_exists(page):
    text = page.read_text(encoding="utf-8")
    assert [path for path in SOURCE_PATH.findall(text) if not (ROOT / path).exists()] == []

    modules = [ROOT / name.replace(".", "/") for name in MODULE.findall(text)]
    assert [path for path in modules if not (path.with_suffix(".py").exists() or (path / "__main__.py").exists())] == []

    makefile = (ROOT / "Makefile").read_text()
    assert [target for target in MAKE_TARGET.findall(text) if f"\n{target}:" not in makefile] == []


def test_every_key_that_a_page_names_is_in_the_reference():
    reference = (ROOT / "docs/reference/keys.md").read_text(encoding="utf-8")
    known = set(KEY.findall(reference))
    groups = {key.rpartition(".")[0] for key in known}
    named_by_users = ("compare.arms.", "data.eval.", "env.mcp.", "rollout.vllm.kwargs.")
    files = (".json", ".jsonl", ".md", ".py", ".txt")
    python = {"model.generate", "model.resize_token_embeddings"}

    unknown = {
        (page.name, key)
        for page in PAGES
        if page.name != "migrating.md"  # It also names other trainers' keys.
        for key in KEY.findall(page.read_text(encoding="utf-8"))
        if key not in known | groups | python and not key.startswith(named_by_users) and not key.endswith(files)
    }
    assert unknown == set()
