"""Follows a Markdown page as its reader would, with tiny models in place of the hub's."""

import functools
import runpy
import subprocess
from pathlib import Path

import transformers
from markdown_it import MarkdownIt

from rlhf.cli.main import main
from tests.support.tiny import save_tiny

TINY_SIZE = ["train.steps=2", "rollout.prompts_per_step=2", "rollout.group_size=2", "log.wandb.mode=disabled"]

# A real shell reads the page and writes its files. A call of `rlhf` or `python` is only noted, with its directory.
SHELL_PRELUDE = r"""
set -e
pip() { :; }
rlhf() { printf '%s\t' "$PWD" "$@"; echo; }
python() { rlhf python "$@"; }
"""


@functools.cache
def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def code_blocks(page, language):
    return [token.content for token in parse(page) if token.type == "fence" and token.info == language]


def save_hub(folder):
    """Tiny models, in folders that are named like the hub ids of the manual."""
    save_tiny(folder / "distilbert/distilgpt2", "gpt2")
    save_tiny(folder / "HuggingFaceTB/SmolLM2-135M-Instruct", chat=True, max_position_embeddings=2048)
    save_tiny(
        folder / "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        auto_class=transformers.AutoModelForSequenceClassification,
        id2label={0: "NEGATIVE", 1: "POSITIVE"},
    )
    return folder


def follow_page(page, folder, hub, overrides, monkeypatch):
    """Runs a page's shell blocks in `folder`, and returns the names of its commands. `overrides` is by that name."""
    script = SHELL_PRELUDE + "".join(code_blocks(page, "sh"))
    shell = subprocess.run(["bash", "-c", script], cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
    calls = [line.removesuffix("\t").split("\t") for line in shell.stdout.splitlines()]

    last_directory = calls[-1][0]
    monkeypatch.chdir(last_directory)
    for owner in hub.iterdir():
        Path(owner.name).symlink_to(owner)

    for _, command, *arguments in calls:
        if command == "python":
            runpy.run_path(*arguments, run_name="__main__")
            continue
        exit_code = main([command, *arguments, *overrides.get(command, [])])
        found_trouble = command == "check" and exit_code == 1  # As it may with a random model.
        assert exit_code == 0 or found_trouble, f"rlhf {command} {' '.join(arguments)}"
    return [call[1] for call in calls]
