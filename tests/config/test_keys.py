"""Every key is read by something, and one that we lack is answered with ours."""

import ast
import re
from pathlib import Path

import pytest

from rlhf.cli.commands import COMMANDS
from rlhf.config.schema.keys import all_keys, counterparts, field_types, find_type
from rlhf.config.schema.rewards import SOURCE_TYPES
from rlhf.tracking.loggers import LOGGERS

ROOT = Path(__file__).parents[2]
# Reading a key only to check it does not count.
ONLY_CHECKS = ("check", "resolve", "_check", "_resolve")


def command_keys():
    return {key for command in COMMANDS.values() if command.config_class for key in all_keys(command.config_class)}


def attributes_read(node):
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield node.attr
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield f"{node.value}_column"  # A column's key is looked up by its role, such as "answer".
    for child in ast.iter_child_nodes(node):
        yield from attributes_read(child)


def reading_code():
    for path in (ROOT / "rlhf").rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        if ROOT / "rlhf/config" in path.parents:
            functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
            yield from (function for function in functions if not function.name.startswith(ONLY_CHECKS))
        else:
            yield tree


def test_every_key_is_read():
    """This goes by a key's last name, so one that shares it with a key that is read can slip through."""
    read = {name for code in reading_code() for name in attributes_read(code)}
    read |= LOGGERS.keys()  # A tracker's switch is looked up by its name.
    source_keys = {f"reward.{kind}.{name}" for kind, cls in SOURCE_TYPES.items() for name in field_types(cls)}
    assert sorted(key for key in command_keys() | source_keys if key.rpartition(".")[2] not in read) == []


@pytest.mark.parametrize(
    ("command", "theirs", "ours"),
    [
        ("train", "learning_rate", "train.lr"),
        ("train", "num_generations", "rollout.group_size"),
        ("train", "batch_size", "rollout.prompts_per_step"),
        ("train", "train.batch_size", "rollout.prompts_per_step"),
        ("sft", "batch_size", "train.batch_size"),
        ("train", "beta", "algo.kl.coef"),
        ("dpo", "beta", "dpo.beta"),
        ("train", "actor_rollout_ref.actor.optim.lr", "train.lr"),
        ("train", "data.train_files", "data.train"),
    ],
)
def test_a_key_of_trl_or_verl_is_answered_with_ours(rlhf, command, theirs, ours):
    assert f"There is no key {theirs}. In place of {theirs}, use {ours}" in rlhf(command, f"{theirs}=1")


def test_so_is_one_that_is_nested_in_a_file(rlhf):
    message = rlhf("train", file="actor_rollout_ref:\n  rollout: {n: 4}")
    assert "In place of actor_rollout_ref.rollout.n, use rollout.group_size." in message


def test_every_counterpart_is_a_key_and_stands_for_none():
    classes = [command.config_class for command in COMMANDS.values() if command.config_class]
    for ours, theirs in counterparts().items():
        key = tuple(re.split("[ ,=]", ours)[0].split("."))
        having = [cls for cls in classes if find_type(cls, key)]
        assert having, ours
        assert [name for name in theirs if all(find_type(cls, tuple(name.split("."))) for cls in having)] == []
