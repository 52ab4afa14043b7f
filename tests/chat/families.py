"""Small chat templates that behave as those of the main model families do, and a tokenizer for them."""

from dataclasses import dataclass

from tests.support.tiny import tiny_tokenizer

OPEN = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
TOOLS = "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"


@dataclass(frozen=True)
class Family:
    """`reply` says, without any Jinja, what the model has to write for a turn."""

    template: str
    takes: frozenset[str]
    """Which of `system`, `late system`, `tools`, `calls`, `parallel calls` and `other roles` it has a place for."""
    reply: object


def takes(*features):
    return frozenset(features)


def written(calls, in_our_format):
    if in_our_format:
        return "\n".join(
            f'<tool_call>\n{{"name": "{name}", "arguments": {args}}}\n</tool_call>' for name, args in calls
        )
    return "".join(f"<call>{name}{arguments}</call>" for name, arguments in calls)


def in_think_tags(reasoning, text, calls):
    """For a template that has no place for reasoning."""
    return f"<think>\n{reasoning}\n</think>\n\n" * bool(reasoning) + f"{text}{calls}<|end|>"


EVERYTHING = takes("system", "late system", "tools", "calls", "parallel calls")

FAMILIES = {
    # As SmolLM2's: it writes any role's name, and knows nothing of tools or reasoning.
    "any role": Family(
        "{% for m in messages %}<|bos|>{{ m.role + '\\n' + m.content }}<|end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|bos|>{{ 'assistant\\n' }}{% endif %}",
        takes("system", "late system", "other roles"),
        in_think_tags,
    ),
    # As Qwen 2.5's: it skips the roles that it does not know.
    "tools": Family(
        TOOLS + "{% for m in messages %}{% if m.role == 'tool' %}<|user|><result>{{ m.content }}</result><|end|>"
        "{% elif m.role in ['system', 'user', 'assistant'] %}<|{{ m.role }}|>{{ m.content }}" + CALLS + "<|end|>"
        "{% endif %}{% endfor %}" + OPEN,
        EVERYTHING,
        in_think_tags,
    ),
    # As Qwen 3's: reasoning has a field, and only the last turn keeps it.
    "reasoning field": Family(
        TOOLS + "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<|{{ m.role }}|>"
        "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}" + CALLS + "<|end|>{% endfor %}" + OPEN,
        EVERYTHING,
        lambda reasoning, text, calls: f"<think>{reasoning}</think>{text}{calls}<|end|>",
    ),
    # As DeepSeek's: it opens a thought, has no field for one, and pastes a call's arguments in as text.
    "opens a thought": Family(
        "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<|{{ m.role }}|>"
        "{{ m.content.split('</think>')[-1] }}{% for c in m.tool_calls %}"
        "{{ '<call>' + c.function.name + c.function.arguments + '</call>' }}{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{{ '<think>\\n' }}{% endif %}",
        EVERYTHING - {"tools"},
        lambda reasoning, text, calls: f"{reasoning}\n</think>\n\n{text}{calls}<|end|>",
    ),
    # As GPT-OSS's: channels, `thinking`, a developer only at the start, and only a turn's first call.
    "channels": Family(
        TOOLS + "{% if messages[0].role in ['system', 'developer'] %}<|system|>{{ messages[0].content }}<|end|>"
        "{% endif %}{% for m in messages %}{% if m.role == 'assistant' %}<|assistant|>"
        "{% if loop.last and m.thinking %}analysis:{{ m.thinking }};{% endif %}final:{{ m.content }}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<call>{{ f.name }}{{ f.arguments | tojson }}</call>"
        "{% endif %}<|end|>{% elif m.role in ['user', 'tool'] %}<|user|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        + OPEN,
        takes("system", "tools", "calls"),
        lambda reasoning, text, calls: f"analysis:{reasoning};" * bool(reasoning) + f"final:{text}{calls}<|end|>",
    ),
    # As Gemma's and Mistral's: the system message joins the first question, and roles must alternate.
    "alternating": Family(
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% for m in messages[(1 if system else 0):] %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}"
        "<|{{ m.role }}|>{{ system if loop.first }}{{ m.content | trim }}<|end|>{% endfor %}" + OPEN,
        takes("system"),
        in_think_tags,
    ),
    # As Phi-3.5's older ones: no system role, and an end-of-text token after the whole conversation.
    "no system": Family(
        "{% for m in messages if m.role in ['user', 'assistant'] %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt else '<|bos|>' }}",
        takes(),
        in_think_tags,
    ),
}


def tokenizer_for(family):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = FAMILIES[family].template if family in FAMILIES else family
    return tokenizer
