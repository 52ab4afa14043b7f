"""Every key is a promise: something reads it."""

import ast
from pathlib import Path

from rlhf.cli.commands import COMMANDS
from rlhf.config.schema.keys import all_keys, field_types
from rlhf.config.schema.rewards import SOURCE_TYPES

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
        if path.parent.name == "config":
            functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
            yield from (function for function in functions if not function.name.startswith(ONLY_CHECKS))
        else:
            yield tree


def test_every_key_is_read():
    """This goes by a key's last name, so one that shares it with a key that is read can slip through."""
    read = {name for code in reading_code() for name in attributes_read(code)}
    source_keys = {f"reward.{kind}.{name}" for kind, cls in SOURCE_TYPES.items() for name in field_types(cls)}
    assert sorted(key for key in command_keys() | source_keys if key.rpartition(".")[2] not in read) == []
