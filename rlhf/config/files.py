"""Reads and writes YAML configs, with limits on their size, and errors that give the line and the way out."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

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
TEXT_TAG = "tag:yaml.org,2002:str"
VERBATIM = "verbatim"
"""The tag of a value that was marked `!!str`, and so is text whatever it looks like."""

NO_BREAK_SPACE = "\xa0"
PLAIN_SPACES = "Replace the no-break spaces, which come with text copied from a web page, with plain ones."

# By a pattern in the lines around a syntax error.
ADVICE_BY_TEXT = {
    r"^```": "Remove the ``` lines around the YAML.",
    r"^\s*//": "A comment starts with #, not with //.",
    rf"(^ *|:){NO_BREAK_SPACE}": PLAIN_SPACES,
}

# By a part of PyYAML's own message.
ADVICE_BY_PROBLEM = {
    "'\\t'": "Use spaces instead of tabs.",
    "escape": "In double quotes a backslash starts an escape. Use single quotes for a Windows path or for LaTeX.",
    "mapping values are not allowed": "Check the indentation, and put text that holds ': ' in quotes.",
    "could not find expected ':'": "Write each key as `key: value`, with a space after the colon.",
    "another document": "A config is one document. Remove this `---`, or give each part its own --config.",
}
GENERAL_ADVICE = "Check the indentation, and put text that starts with a bracket or a symbol in quotes."


def read_file(cls: type, path: Path) -> Layer:
    tree = read_tree(path)
    with naming(path):
        values = NodeReader(cls).read_map(tree) if tree else {}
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
    """Errors say which file they are about."""
    try:
        yield
    except yaml.constructor.ConstructorError as error:
        raise UserError(f"{path}: `<<` must name a map or a list of maps: {error.problem}.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


@dataclass(frozen=True)
class NodeReader:
    """Reads each value by its key's type. YAML alone would turn 007 into 7, and 1e-5 into text."""

    cls: type
    is_preset: bool = False

    def read_map(self, node: yaml.Node, key: Key = ()) -> Record:
        if not isinstance(node, yaml.MappingNode) and not node.tag.endswith(":null"):
            raise UserError("a config file must be a map: write each key as `key: value`, not as key=value.")
        return cast(Record, self._read(node, find_type(self.cls, key) or Any, key, depth=0) or {})

    def _read(self, node: yaml.Node, hint: object, key: Key, depth: int) -> object:
        if depth > MAX_NESTING:
            raise UserError(f"line {line_of(node)} is nested more than {MAX_NESTING} levels deep, which is the limit.")
        if isinstance(node, yaml.ScalarNode):
            return self._read_scalar(node, hint, key)
        if isinstance(node, yaml.SequenceNode):
            return [self._read(item, item_type(hint) or str, key, depth + 1) for item in node.value]
        yaml.constructor.SafeConstructor().flatten_mapping(cast(yaml.MappingNode, node))  # Applies `<<: *other`.
        return {
            name.value: self._read(item, entry_type(hint, name.value), (*key, *name.value.split(".")), depth + 1)
            for name, item in node.value
        }

    def _read_scalar(self, node: yaml.ScalarNode, hint: object, key: Key) -> object:
        text: str = node.value
        if node.tag.endswith(":null"):
            return {} if is_group(hint) else None
        if node.tag.endswith(":bool") and accepts(hint, True):
            return text.lower() in ("true", "yes", "on")
        if node.style == '"':  # JSON escapes an emoji as two halves, which PyYAML leaves apart.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if node.tag == VERBATIM:
            return text
        value = defer(text, self.cls, key, is_quoted=bool(node.style), is_preset=self.is_preset)
        return read_scalar(value, hint) if isinstance(value, str) and not node.style else value


def read_tree(path: Path) -> yaml.Node | None:
    """None for a file that holds nothing but comments."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)  # A pipe has no size to ask for.
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes, which is the limit. {NOT_FOR_DATA}")

    try:
        return yaml.compose(content, _Loader)
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{path} is not valid YAML: it is not UTF-8 text, or holds a control character "
            f"(0x{error.character:02x} at position {error.position}). Save it as plain text in UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        raise UserError(f"{path} is not valid YAML: {_explain(error)}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def write_yaml(values: object) -> str:
    """As text that reads back as the same values."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def line_of(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _explain(error: yaml.MarkedYAMLError) -> str:
    parts = []
    for words, mark in ((error.context, error.context_mark), (error.problem, error.problem_mark)):
        if words:
            parts.append(f"{words} (line {mark.line + 1}, column {mark.column + 1})" if mark else words)
    problem = ", ".join(parts)

    nearby = _last_lines(error.problem_mark)
    by_text = [advice for pattern, advice in ADVICE_BY_TEXT.items() if re.search(pattern, nearby, re.MULTILINE)]
    by_problem = [advice for words, advice in ADVICE_BY_PROBLEM.items() if words in problem]
    best_advice = [*by_text, *by_problem, GENERAL_ADVICE][0]
    return f"{problem}. {best_advice}"


def _last_lines(mark: yaml.error.Mark | None) -> str:
    """The marked line and the two before it. PyYAML often notices a mistake a line late."""
    if mark is None or mark.buffer is None:
        return ""
    lines = mark.buffer.removeprefix("\ufeff").splitlines()
    return "\n".join(lines[: mark.line + 1][-3:])


class _Dumper(yaml.SafeDumper):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """A value whose tag differs from this one's is written with its tag."""
        looks_special = isinstance(value, str) and ("${" in value or value in ("???", "None"))
        return VERBATIM if looks_special else super().resolve(kind, value, implicit)


class _Size(NamedTuple):
    values: int
    characters: int


class _Loader(yaml.SafeLoader):
    """Counts an alias as all that it stands for. Ten lines of aliases to aliases can stand for a billion values."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._total = _Size(0, 0)
        self._sizes: dict[yaml.Node, _Size] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        is_alias = self.check_event(yaml.AliasEvent)
        is_verbatim = getattr(self.peek_event(), "tag", None) == TEXT_TAG
        before = self._total
        node = super().compose_node(parent, index)
        assert node is not None
        if is_alias:
            if node not in self._sizes:
                raise UserError(f"the value that starts on line {line_of(node)} refers to itself.")
            self._count(self._sizes[node])
        else:
            _check_node(node)
            node.tag = VERBATIM if is_verbatim else node.tag
            self._count(_Size(1, len(node.value) if isinstance(node, yaml.ScalarNode) else 0))
            self._sizes[node] = _Size(self._total.values - before.values, self._total.characters - before.characters)
        return node

    def _count(self, size: _Size) -> None:
        self._total = _Size(self._total.values + size.values, self._total.characters + size.characters)
        if self._total.values > MAX_FILE_VALUES or self._total.characters > MAX_FILE_BYTES:
            raise UserError(
                f"with its aliases written out, it holds more than {MAX_FILE_VALUES:,} values or "
                f"{MAX_FILE_BYTES:,} characters, which are the limits. {NOT_FOR_DATA}"
            )


def _check_node(node: yaml.Node) -> None:
    """Refuses what PyYAML would drop or misplace without a word."""
    if node.tag.startswith("!"):
        raise UserError(
            f"line {line_of(node)} has the tag {node.tag}, and a config takes no tags. "
            "Put text that starts with ! in quotes."
        )
    if not isinstance(node, yaml.MappingNode):
        return
    seen = set()
    for name, _ in node.value:
        line = line_of(name)
        if not isinstance(name, yaml.ScalarNode):
            raise UserError(f"line {line} has a list or a map for a key. Put text that holds brackets in quotes.")
        if name.value.startswith(NO_BREAK_SPACE):
            raise UserError(f"line {line} only looks indented. {PLAIN_SPACES}")
        if name.value in seen:
            raise UserError(f"line {line} sets {name.value} a second time. Keep its keys under one {name.value}.")
        seen.add(name.value)
