"""What an MCP server says, in forms that a chat template and a model can use: its schemas, and its results."""

import json
from typing import TYPE_CHECKING, Any

from rlhf.types import Record

if TYPE_CHECKING:
    import mcp

MOST_INLINED = 256
"""References in one schema. Nested ones can multiply without end."""
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}


def plain_schema(root: Record) -> Record:
    """With references inlined, and a `type` on every parameter: many templates show nothing else."""
    inlined = 0

    def plain(schema: Any, open_references: tuple[str, ...]) -> Any:
        nonlocal inlined
        if not isinstance(schema, dict):
            return schema
        schema = {name: value for name, value in schema.items() if name not in ("$defs", "definitions")}
        if isinstance(reference := schema.pop("$ref", None), str):
            inlined += 1
            target = _find(root, reference)
            if reference in open_references or inlined > MOST_INLINED:
                target = {"type": target.get("type", "object")}
            return plain(target | schema, (*open_references, reference))
        for name, value in schema.items():
            if name == "properties" and isinstance(value, dict):
                schema[name] = {key: plain(one, open_references) for key, one in value.items()}
            elif name in _SCHEMA_LISTS and isinstance(value, list):
                schema[name] = [plain(one, open_references) for one in value]
            elif name in ("items", "additionalProperties"):
                schema[name] = plain(value, open_references)
        return _with_type(schema)

    return plain(root, ())


def result_text(result: "mcp.types.CallToolResult") -> str:
    texts = [_block_text(block) for block in result.content]
    structured = result.structured_content
    if structured is not None and not _is_repeated(structured, texts):
        texts.append(json.dumps(structured, ensure_ascii=False))
    return "\n".join(texts)


def _find(root: Record, reference: str) -> Record:
    """Only within the schema itself. Nothing is fetched."""
    found: Any = root if reference.startswith("#") else {}
    for part in reference.split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): one for index, one in enumerate(found)}
        found = found.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def _with_type(schema: Record) -> Record:
    """A union is written as transformers writes a function's: with `nullable`, and a list of the other types."""
    for part in _popped(schema, "allOf"):
        merged = part | schema
        if "properties" in part:
            merged["properties"] = schema.get("properties", {}) | part["properties"]
            merged["required"] = [*schema.get("required", []), *part.get("required", [])]
        schema = merged
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]

    if isinstance(schema.get("type"), list):
        options = [{"type": name} for name in schema.pop("type")]
    elif "type" in schema:
        return schema
    else:
        options = _popped(schema, "anyOf") + _popped(schema, "oneOf")
        values = schema.get("enum", [])
        options = options or [{"type": _JSON_TYPES[type(one)]} for one in values if type(one) in _JSON_TYPES]

    others = [option for option in options if option.get("type") != "null"]
    if len(others) < len(options):
        schema["nullable"] = True
    if len(others) == 1:
        return others[0] | schema
    listed = [option["type"] for option in others if "type" in option]
    types = list(dict.fromkeys(name for one in listed for name in (one if isinstance(one, list) else [one])))
    if types:
        schema["type"] = types[0] if len(types) == 1 else types
    if others and all("enum" in option for option in others):
        schema["enum"] = [value for option in others for value in option["enum"]]
    elif any(option.keys() - {"type"} for option in others):
        schema["anyOf"] = others
    return schema


def _popped(schema: Record, name: str) -> list[Record]:
    return [part for part in schema.pop(name, []) if isinstance(part, dict)]


def _block_text(block: Any) -> str:
    if block.type == "resource_link":
        return f"{block.title or block.name} <{block.uri}> {block.description or ''}".rstrip()
    if block.type == "resource":
        return getattr(block.resource, "text", f"[{block.resource.uri} left out]")
    return getattr(block, "text", f"[{block.type} left out]")


def _is_repeated(structured: object, texts: list[str]) -> bool:
    """Servers are asked to give it as text too. Python's wraps a plain value, and gives a block for each item."""
    parsed = [_parsed(text) for text in texts]
    is_wrapped = isinstance(structured, dict) and list(structured) == ["result"]
    values = [structured, structured["result"]] if isinstance(structured, dict) and is_wrapped else [structured]
    return bool(texts) and any(value in (texts, parsed, *texts, *parsed) for value in values)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
