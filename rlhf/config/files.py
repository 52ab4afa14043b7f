"""Reads and writes YAML configs, with limits on their size, and errors that give the line and the way out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, cast

import yaml

from rlhf.config.interpolation import defer
from rlhf.config.layers import Layer, RunsLayer, Selection, to_layer
from rlhf.config.overrides import read_scalar
from rlhf.config.schema.keys import Key, entry_type, find_type, is_group, item_type
from rlhf.config.schema.limits import MAX_FILE_BYTES, MAX_FILE_VALUES, MAX_NESTING
from rlhf.config.validation import accepts
from rlhf.errors import UserError
from rlhf.types import Record

# A file with all of these is a run's config.yaml. It lists every reward source, where another file only adds some.
WRITTEN_BY_A_RUN = {"task", "seed", "run", "model", "data", "reward", "score", "rollout", "checkpoint", "log"}
NOT_FOR_DATA = "A config holds settings; rows of data go in a file that data.train names."
SYNTAX_ADVICE = (
    "Write one document of `key: value` lines, with plain spaces instead of tabs or no-break spaces, and # before "
    "comments. Put text in single quotes if it holds `: ` or a backslash, or starts with a bracket or a symbol."
)
TEXT_TAG = "tag:yaml.org,2002:str"
"""A value that is marked `!!str` is text whatever it looks like."""
UNTAGGED = "untagged"


def read_file(cls: type, path: Path) -> Layer:
    with naming(path):
        values = read_map(cls, read_tree(path))
        if not values:
            raise UserError("the file is empty, so it sets no keys. Save your keys in it, or leave it out.")
        layer = values_layer(cls, values)
    is_a_runs_own = path.name == "config.yaml" and path.with_name("run.json").exists()
    return RunsLayer(layer) if is_a_runs_own else layer


def values_layer(cls: type, values: Mapping[str, object]) -> Layer:
    """The layer of a file's contents, or of the same values given from Python."""
    layer = to_layer(cls, values)
    sources = values.get("reward")
    if values.keys() >= WRITTEN_BY_A_RUN and isinstance(sources, dict):
        layer["reward",] = Selection(tuple(sources))
    return layer


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """What goes wrong in reading a file becomes an error that names it."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{path} is not valid YAML: it is not UTF-8 text, or holds a control character "
            f"(0x{error.character:02x} at position {error.position}). Save it as plain text in UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        # PyYAML's own text quotes a part of the line, which may be a part of a secret.
        parts = [(error.context, error.context_mark), (error.problem, error.problem_mark)]
        problem = ", ".join(f"{words} (line {mark.line + 1})" for words, mark in parts if words and mark)
        raise UserError(f"{path} is not valid YAML: {problem}. {SYNTAX_ADVICE}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def read_tree(path: Path) -> yaml.MappingNode:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)  # A pipe has no size to ask for.
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"it is larger than {MAX_FILE_BYTES:,} bytes, which is the limit. {NOT_FOR_DATA}")
    tree = yaml.compose(content, _Loader)
    if tree is None or tree.tag.endswith(":null"):  # It holds nothing but comments.
        tree = yaml.compose("{}")
    if not isinstance(tree, yaml.MappingNode):
        raise UserError("a config file must be a map: write each key as `key: value`, not as key=value.")
    return tree


def read_map(cls: type, tree: yaml.MappingNode, group: Key = (), is_preset: bool = False) -> Record:
    """Reads each value by its key's type. YAML alone would turn 007 into 7, and 1e-5 into text."""

    def read(node: yaml.Node, hint: object, key: Key, depth: int) -> object:
        if depth > MAX_NESTING:
            raise UserError(f"line {_line(node)} is nested more than {MAX_NESTING} levels deep, which is the limit.")
        if isinstance(node, yaml.ScalarNode):
            return scalar(node, hint, key)
        if isinstance(node, yaml.SequenceNode):
            return [read(item, item_type(hint) or str, key, depth + 1) for item in node.value]
        yaml.constructor.SafeConstructor().flatten_mapping(cast(yaml.MappingNode, node))  # Applies `<<: *other`.
        return {
            name.value: read(item, entry_type(hint, name.value), (*key, *name.value.split(".")), depth + 1)
            for name, item in node.value
        }

    def scalar(node: yaml.ScalarNode, hint: object, key: Key) -> object:
        text: str = node.value
        if node.tag.endswith(":null"):
            return {} if is_group(hint) else None
        if node.tag.endswith(":bool") and accepts(hint, True):
            return text.lower() in ("true", "yes", "on")
        if node.style == '"':  # JSON escapes an emoji as two halves, which PyYAML leaves apart.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if node.tag == TEXT_TAG:
            return text
        value = defer(text, cls, key, is_quoted=bool(node.style), is_preset=is_preset)
        return read_scalar(value, hint) if isinstance(value, str) and not node.style else value

    return cast(Record, read(tree, find_type(cls, group) or Any, group, depth=0))


def read_as_yaml(node: yaml.Node) -> object:
    """For a part that is none of our keys."""
    return _Loader("").construct_document(node)


def write_yaml(values: object) -> str:
    """As text that reads back as the same values."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """A value whose tag differs from this one's is written with its tag."""
        looks_special = isinstance(value, str) and ("${" in value or value in ("???", "None"))
        return UNTAGGED if looks_special else super().resolve(kind, value, implicit)


class _Loader(yaml.SafeLoader):
    """Counts an alias as all that it stands for. Ten lines of aliases to aliases can stand for a billion values."""

    DEFAULT_SCALAR_TAG = UNTAGGED  # type: ignore[misc]
    yaml_constructors = yaml.SafeLoader.yaml_constructors | {UNTAGGED: yaml.SafeLoader.construct_yaml_str}
    _values = _characters = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        is_alias = self.check_event(yaml.AliasEvent)
        node = cast(yaml.Node, super().compose_node(parent, index))
        if node.end_mark is None:
            raise UserError(f"the value that starts on line {_line(node)} refers to itself.")
        _check_node(node)
        for part in _written_out(node) if is_alias else [node]:
            self._values += 1
            self._characters += len(part.value) if isinstance(part, yaml.ScalarNode) else 0
        if self._values > MAX_FILE_VALUES or self._characters > MAX_FILE_BYTES:
            raise UserError(
                f"with its aliases written out, it holds more than {MAX_FILE_VALUES:,} values or "
                f"{MAX_FILE_BYTES:,} characters, which are the limits. {NOT_FOR_DATA}"
            )
        return node


def _written_out(node: yaml.Node) -> Iterator[yaml.Node]:
    yield node
    if not isinstance(node, yaml.ScalarNode):
        for child in chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
            yield from _written_out(child)


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _check_node(node: yaml.Node) -> None:
    """Refuses what PyYAML would drop or misplace without a word."""
    if node.tag.startswith("!"):
        raise UserError(
            f"line {_line(node)} has the tag {node.tag}, and a config takes no tags. "
            "Put text that starts with ! in quotes."
        )
    if not isinstance(node, yaml.MappingNode):
        return
    seen = set()
    for name, _ in node.value:
        line = _line(name)
        if not isinstance(name, yaml.ScalarNode):
            raise UserError(f"line {line} has a list or a map for a key. Put text that holds brackets in quotes.")
        if name.value.startswith("\xa0"):
            raise UserError(f"line {line} only looks indented. Replace its no-break spaces with plain ones.")
        if name.value in seen:
            raise UserError(f"line {line} sets {name.value} a second time. Keep its keys under one {name.value}.")
        seen.add(name.value)
