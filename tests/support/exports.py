"""Exported folders, as their users would take them."""

import re

import pytest

from rlhf.cli.main import main
from tests.support import oracle
from tests.support.small_runs import dump


def export(source, output, *flags):
    assert main(["export", str(source), str(output), *flags]) == 0
    return output


def load_as_the_card_says(folder):
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    names = {"folder": str(folder)}
    exec(code, names)
    return names["model"].eval()


def assert_sampled_by(model, run, step, field="logprobs"):
    for row in dump(run, step):
        found = oracle.logprobs(model, row["prompt_ids"], row["completion_ids"])
        assert found.tolist() == pytest.approx(row[field], abs=1e-4)
