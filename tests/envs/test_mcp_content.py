"""MCP's schemas and results, as the model gets them."""

import json

import pytest
from mcp import types

from rlhf.envs.mcp import plain_schema, result_text

POINT = {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}
TREE = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}}}
DEFINITIONS = {"Point": POINT, "Tree": TREE, "Unit": {"enum": ["m", "ft"]}}
NULL = {"type": "null"}


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ({"$ref": "#/$defs/Point", "description": "Where."}, POINT | {"description": "Where."}),
        ({"allOf": [{"$ref": "#/$defs/Unit"}]}, {"type": "string", "enum": ["m", "ft"]}),
        ({"anyOf": [{"$ref": "#/$defs/Point"}, NULL], "default": None}, POINT | {"nullable": True, "default": None}),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, {"type": ["integer", "string"]}),
        ({"oneOf": [{"const": "a"}, {"const": "b"}]}, {"type": "string", "enum": ["a", "b"]}),
        ({"anyOf": [POINT, {"type": "string"}]}, {"type": ["object", "string"], "anyOf": [POINT, {"type": "string"}]}),
        ({"type": ["string", "null"]}, {"type": "string", "nullable": True}),
        (
            {"$ref": "#/$defs/Tree"},
            {"type": "object", "properties": {"children": {"type": "array", "items": {"type": "object"}}}},
        ),
        ({"type": "object", "properties": {"$ref": POINT, "anyOf": POINT}}, None),
    ],
)
def test_a_parameter_has_its_type_and_no_reference(given, plain):
    schema = plain_schema({"type": "object", "properties": {"a": given}, "$defs": DEFINITIONS})
    assert schema == {"type": "object", "properties": {"a": plain or given}}


def test_references_that_multiply_are_bounded():
    levels = {f"{n}": {"properties": {side: {"$ref": f"#/$defs/{n + 1}"} for side in "ab"}} for n in range(40)}
    assert len(json.dumps(plain_schema({"$ref": "#/$defs/0", "$defs": levels}))) < 50_000


@pytest.mark.parametrize(
    ("blocks", "structured", "text"),
    [
        (
            [types.ResourceLink(name="notes", uri="file:///a.md", description="Mine.")],
            None,
            "notes <file:///a.md> Mine.",
        ),
        (["Found some."], {"ids": [4]}, 'Found some.\n{"ids": [4]}'),
        ([types.ImageContent(data="", mime_type="image/png")], {"n": 1}, '[image left out]\n{"n": 1}'),
        ([], {"result": []}, '{"result": []}'),
        (['{\n "ids": [4]}'], {"ids": [4]}, '{\n "ids": [4]}'),
        (["007"], {"result": "007"}, "007"),
        (["1", "2"], {"result": [1, 2]}, "1\n2"),
    ],
)
def test_all_of_a_result_is_shown_once(blocks, structured, text):
    content = [types.TextContent(text=block) if isinstance(block, str) else block for block in blocks]
    assert result_text(types.CallToolResult(content=content, structured_content=structured)) == text
