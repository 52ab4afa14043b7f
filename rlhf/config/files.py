"""Reads the user's experiment file, the one that `--config` names."""

import logging
from collections.abc import Mapping
from pathlib import Path

import yaml

from rlhf.config.build import accepts
from rlhf.config.hints import is_group, item_type
from rlhf.config.keys import entry_type
from rlhf.config.layers import Layer, Selection, to_layer
from rlhf.config.limits import MAX_NESTING
from rlhf.config.overrides import read_scalar
from rlhf.config.yaml_tree import line_of, read_tree
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

# A file with all of these is a run's config.yaml. It lists every reward source, where another file only adds some.
WRITTEN_BY_A_RUN = {"task", "seed", "run", "model", "data", "reward", "score", "rollout", "checkpoint", "log"}


def read_file(cls: type, path: Path) -> Layer:
    tree = read_tree(path)
    if tree is None:
        logger.warning("%s is empty, so it sets no keys.", path)
        return {}
    try:
        values = _read_node(tree, cls, depth=0)
        if not isinstance(values, dict):
            raise UserError("a config file must be a map: write each key as `key: value`, not as key=value.")
        return values_layer(cls, values)
    except yaml.constructor.ConstructorError as error:
        raise UserError(f"{path}: `<<` must name a map or a list of maps: {error.problem}.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def values_layer(cls: type, values: Mapping[str, object]) -> Layer:
    """The layer of a file's contents, or of the same values given from Python."""
    layer = to_layer(cls, values)
    sources = values.get("reward")
    if values.keys() >= WRITTEN_BY_A_RUN and isinstance(sources, dict):
        layer["reward",] = Selection(tuple(sources))
    return layer


def _read_node(node: yaml.Node, hint: object, depth: int) -> object:
    if depth > MAX_NESTING:
        raise UserError(f"line {line_of(node)} is nested more than {MAX_NESTING} levels deep, which is the limit.")
    if isinstance(node, yaml.ScalarNode):
        return _read_scalar_node(node, hint)
    if isinstance(node, yaml.MappingNode):
        yaml.constructor.SafeConstructor().flatten_mapping(node)  # Applies `<<: *other`.
        return {name.value: _read_node(item, entry_type(hint, name.value), depth + 1) for name, item in node.value}
    item_hint = item_type(hint) or str
    return [_read_node(item, item_hint, depth + 1) for item in node.value]


def _read_scalar_node(node: yaml.ScalarNode, hint: object) -> object:
    """Unquoted values are read by their key's type. YAML alone would turn 007 into 7, and 1e-5 into text."""
    text: str = node.value
    if node.tag.endswith(":null"):
        return {} if is_group(hint) else None
    if node.tag.endswith(":bool") and accepts(hint, True):
        return text.lower() in ("true", "yes", "on")
    if node.style == '"':  # JSON escapes an emoji as two halves, which PyYAML leaves apart.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return text if node.style else read_scalar(text, hint)
