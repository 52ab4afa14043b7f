"""What a chat template can write of tools, and our own format for whatever it cannot.

Our format needs only the roles that every template has. It is Jinja that goes before the model's template and rewrites
the messages, so an exported model takes it along. docs/reference/chat-formats.md shows its text. Models are
trained on that very text, so a change to it would harm them.
"""

import json
from collections.abc import Callable
from string import Template

from rlhf.chat.messages import as_question, as_reply
from rlhf.types import Message, Messages, Record

END = "{#- The model's own template follows. #}\n"

_SOURCE = Template(r"""{#- Writes tools, calls and results into ordinary messages. #}
{%- set rlhf = namespace(messages=[], after_calls=false, after_result=false) %}
{%- set rlhf.offers = tools or tools_in_text is defined %}
{%- set rlhf.has_calls = messages | selectattr('tool_calls') | list %}
{%- set rlhf.writes_calls = (rlhf.offers and $list_tools) or ((rlhf.offers or rlhf.has_calls) and $write_calls) %}
{%- macro rlhf_text(content) %}
    {{- content if content is string else (content or []) | map(attribute='text') | join }}
{%- endmacro %}
{%- if rlhf.writes_calls or (rlhf.offers and $write_results) %}
    {%- if tools and $list_tools %}
        {%- set rlhf.text = 'You can use these tools:\n' %}
        {%- for tool in tools %}
            {%- set rlhf.text = rlhf.text ~ (tool.function | default(tool) | tojson) ~ '\n' %}
        {%- endfor %}
        {%- set rlhf.text = rlhf.text ~ 'To call one, write:\n<tool_call>\n' %}
        {%- set rlhf.text = rlhf.text ~ '{"name": "...", "arguments": {...}}\n</tool_call>' %}
        {%- if messages[0].role in ['system', 'developer'] %}
            {%- set rlhf.text = rlhf_text(messages[0].content) ~ '\n\n' ~ rlhf.text %}
            {%- set messages = [dict(messages[0], content=$content)] + messages[1:] %}
        {%- elif $has_system_role %}
            {%- set messages = [{'role': 'system', 'content': $content}] + messages %}
        {%- else %}
            {%- set rlhf.text = rlhf.text ~ '\n\n' ~ rlhf_text(messages[0].content) %}
            {%- set messages = [dict(messages[0], content=$content)] + messages[1:] %}
        {%- endif %}
        {%- set tools = none %}
    {%- endif %}
    {%- for message in messages %}
        {%- set rlhf.text = rlhf_text(message.content) %}
        {%- set is_result = message.role == 'tool' and not rlhf.after_calls %}
        {%- if is_result or (rlhf.after_result and message.role == 'user') %}
            {%- if is_result %}
                {%- set rlhf.text = '<tool_response>\n' ~ rlhf.text ~ '\n</tool_response>' %}
            {%- endif %}
            {%- if rlhf.after_result %}
                {%- set rlhf.text = rlhf_text(rlhf.messages[-1].content) ~ '\n' ~ rlhf.text %}
                {%- set rlhf.messages = rlhf.messages[:-1] %}
            {%- endif %}
            {%- set message = {'role': 'user', 'content': $content} %}
        {%- elif message.tool_calls and rlhf.writes_calls %}
            {%- for call in message.tool_calls %}
                {%- set function = call.function | default(call) %}
                {%- set arguments = function.arguments %}
                {%- set arguments = arguments if arguments is string else arguments | tojson %}
                {%- set json = '{"name": ' ~ (function.name | tojson) ~ ', "arguments": ' ~ arguments ~ '}' %}
                {%- set rlhf.text = rlhf.text ~ ('\n' if rlhf.text else '') %}
                {%- set rlhf.text = rlhf.text ~ '<tool_call>\n' ~ json ~ '\n</tool_call>' %}
            {%- endfor %}
            {%- set message = dict(message.items() | rejectattr('0', 'eq', 'tool_calls'), content=$content) %}
        {%- endif %}
        {%- set rlhf.messages = rlhf.messages + [message] %}
        {%- set rlhf.after_result = is_result %}
        {%- if message.role != 'tool' %}
            {%- set rlhf.after_calls = message.tool_calls %}
        {%- endif %}
    {%- endfor %}
    {%- set messages = rlhf.messages %}
{%- endif %}
""")

QUESTION: Message = {"role": "user", "content": "Hi"}


def probe_call(name: str = "probe_name", value: str = "probe_value") -> Record:
    return {"type": "function", "function": {"name": name, "arguments": {"probe_key": value}}}


def probe_tool(name: str = "probe_name") -> Record:
    parameters = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A text"}}}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


def calling(*calls: Record) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


class ToolSupport:
    """Which parts of a conversation with tools a chat template writes, found by rendering markers."""

    def __init__(self, render: Callable[[Messages, bool], str]) -> None:
        """`render` gives "" if the template fails. Its second argument turns the arguments of calls into text."""
        listing = render([QUESTION | {"available_tools": [probe_tool()]}], False)
        self.lists_tools = "probe_name" in listing
        self.asks_for_our_calls = "<tool_call>" in listing
        """Some templates tell the model how to call, but expect its calls back as text."""

        arguments = probe_call()["function"]["arguments"]
        as_object, as_text = (render([QUESTION, calling(probe_call())], is_text) for is_text in (False, True))
        takes_objects = "probe_key" in as_object and str(arguments) not in as_object
        self.wants_arguments_as_text = not takes_objects and json.dumps(arguments) in as_text
        """Most templates take a call's arguments as an object, but some paste them in as they are."""

        offer = QUESTION | {"available_tools": [probe_tool("probe_offer")]}
        one = render([offer, calling(probe_call())], self.wants_arguments_as_text)
        two = render([offer, calling(probe_call(), probe_call(value="probe_second"))], self.wants_arguments_as_text)
        self.writes_calls = "probe_name" in one and "probe_value" in one
        self.writes_parallel_calls = "probe_value" in two and "probe_second" in two

        # The answer to a malformed call follows no `tool_calls`.
        lone_result = render([QUESTION, *as_reply("Hello"), {"role": "tool", "content": "probe_result"}], False)
        self.writes_lone_results = "probe_result" in lone_result
        self.tags_lone_results = "</tool_response>" in lone_result.partition("probe_result")[2]

        system: Message = {"role": "system", "content": "probe_system"}
        self.has_system_role = "probe_system" in render([system, QUESTION], False)
        self.takes_two_questions = "probe_second" in render([QUESTION, *as_question("probe_second")], False)

    def needs_our_format(self, has_tools: bool = True) -> bool:
        """Given tools, or else calls. A template that lists tools has said how to call them, and that stands."""
        if has_tools and not self.lists_tools:
            return True
        return not self.writes_calls and (not self.lists_tools or self.asks_for_our_calls)

    def prelude(self, in_parts: bool) -> str:
        """Jinja that goes before the template, and does what that cannot.

        The list of tools ends the system message or, where there can be none, starts the first message. A turn's
        results become one message of the user's, since some templates make the roles alternate.
        """
        flags = {
            "list_tools": not self.lists_tools,
            "write_calls": self.needs_our_format(has_tools=False),
            "write_results": not self.writes_lone_results,
            "has_system_role": self.has_system_role,
        }
        content = "[{'type': 'text', 'text': rlhf.text}]" if in_parts else "rlhf.text"
        return _SOURCE.substitute({name: str(flag).lower() for name, flag in flags.items()}, content=content) + END
