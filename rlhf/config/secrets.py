"""The one rule for secrets: what counts as one, what is stored in its place, and how a stored config gets it back.

A stored config has `<hidden-secret:NAME>` where the environment variable NAME held the value, and otherwise
`<hidden-secret>`. docs/guides/safety.md gives the rule in words.
"""

import dataclasses
import functools
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar, cast
from urllib.parse import unquote

from rlhf.errors import UserError

logger = logging.getLogger(__name__)

Value = TypeVar("Value")
Place = Literal["arguments", "prompt", "other"]
"""`arguments` are handed to another program or to the user's code, which is where keys usually go."""

HIDDEN = "<hidden-secret>"
PLACEHOLDER = re.compile(r"<hidden-secret(?::(\w+))?>")

ARGUMENT_KEYS = ("kwargs", "chat_template_kwargs", "template_kwargs", "url", "command")
PROMPT_KEYS = ("system_prompt", "prompt_template", "template")

# These match a name in snake case.
SECRET_NAME = re.compile(
    r"(passw(or)?d|passphrase|secret|credential|authorization|bearer|cookie|(^|_)(pwd?|dsn|headers)"
    r"|(api|access|auth|private|secret|session|license|subscription|hf)_?(key|token))s?$"
)
DOUBTFUL_NAME = re.compile(r"(^|_)(keys?|token|auth|pass|pat|sig|signature)$")
"""As in `answer_key` and `stop_token`, so the value decides."""
NEARLY_SECRET_NAME = re.compile(
    r"(^|_)(secret|passw(or)?d|passcode|key|token|creds?|login|jwt|sas|pin|licen[cs]e|access_code)(_|$)"
    r"(?!(.*_)?(env|file|path|dir|name|column|field|pattern|url)$)"
)
"""As in `api_key_2` and `secret_word`. The value must be unlike a word."""
PLAIN_WORDS = re.compile(r"([A-Z]?[a-z]{1,15}([_ .:]+|$))+")
SHORT_OR_A_TAG = re.compile(r".{0,5}|\s*[<\[#].*", re.DOTALL)
PUBLIC_NAMES = ("api_version", "content_type", "accept", "user_agent")
"""Parameters of a URL and headers that are never secret."""

KNOWN_FORM = re.compile(
    r"(?<![\w/-])sk-(?=[\w-]*[\dA-Z])[\w-]{12,}+(?!/|\.\w)"  # Not part of a path, as in data/sk-SK-prompts.csv.
    r"|(?<![\w-])(?:(?:hf|gsk|gh[opsu])_[A-Za-z\d]{20,}"
    r"|(?:github_pat_|glpat-|AIza)[\w-]{20,}|xox[abps]-[\w-]{10,}|AKIA[A-Z\d]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)"
    r"|(?<=Bearer )(?=[\w.~+/=-]*\d)[\w.~+/=-]{8,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?-----END [A-Z ]*PRIVATE KEY-----"
)
URL = re.compile(r"(?<=\w)://[^\s\"']+")
LOGIN = re.compile(r"://(?:[^:/?#]*:(?!\d+(?:[/?#]|$)))?((?<=:).+|[^/?#]+)@")
"""The password, or a name that stands alone, which is then a token."""
PARAMETER = re.compile(r"[?&](?:([^=&#]*)=)?([^&#]+)")
_VALUE = r"""(?:"(?P<double>[^"]+)"|'(?P<single>[^']+)'|(?:(?:Bearer|Basic|Token) )?(?P<bare>[^\s"'{\[-][^\s"']*))"""
FLAG = re.compile(rf"""(?<![\w-])--(?!no-)(?P<name>[\w-]+)(?:=| +|["']?, *)(?={_VALUE})""")
ASSIGNMENT = re.compile(rf"""(?<![\w.?&-])(?P<name>[\w.-]+)(?:=|: +|["']: *|(?<=ion):)(?={_VALUE})""")
SCHEME = re.compile(r"(Bearer|Basic|Token) ")
WORD = re.compile(r"[^\s=\"']+")
RANDOM = re.compile(
    r"(?<![a-z\d])(?![a-z\d]*abcdefg)"  # Not the alphabet.
    r"(?:(?=(?:[a-z]*\d){2})(?=\d*[a-z])[a-z\d]{20,}|(?=[a-z]*\d+[a-z]+\d)[a-z\d]{10,})"  # Digits among letters.
    r"|[a-f\d]{8}(?:-[a-f\d]{4}){3}-[a-f\d]{12}",
    re.IGNORECASE,
)
PASSWORD_LIKE = re.compile(
    r"(?i:(?=.*\d)[\w-]*(s[e3]cr[e3]t|passw([o0]r)?d|token[-_]|api[-_]?key)[\w-]*)"  # token-abc123
    r"|(?i:(?=.{9})[a-z-]*(secret(?!ar|e|i)|password)[a-z-]*)"  # my-secret-value, but not the column secret_word
    r"|(?=.{6})[A-Za-z]+\d+[A-Za-z]{2,}\d[A-Za-z\d]*"  # Tr0ub4dor
    # Summer2024! and P@ssw0rd, but not pass@100, an address, a formula or a pattern.
    r"|(?=.{8})(?=.*[A-Za-z]{3})(?=.*\d)(?=.*[!#$%&@])(?![a-z_]+@\d+$)[A-Za-z\d][\w!#$%&@*-]+"
)
"""A whole value that people would choose as a password, and hardly as a setting."""
LOCATION = re.compile(r"(?!.*kwargs)([^=]*|([\w+.]*\.)?(dir|name|path|output|against|train|eval|group|project)=.*)")
"""An argument of ours that says where something is. `runs/lr1e5bs32` looks random, but messages must show it."""
SHORT_FLAG = re.compile(
    r"(?<!\S)(?:-[pak] ?(?=\S*\d)(?=\S*[A-Za-z])([^\s./@:]{6,})|(?:-u|--user) [\w.@-]+:(\S+))(?!\S)"
)
"""As in `mysql -pPASSWORD` and `curl -u NAME:PASSWORD`. A port, a path or a package after `-p` stays."""


# Controls other than tab and newline, line separators, direction overrides, and surrogates, which UTF-8 cannot hold.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


_known: set[str] = set()
"""The secrets that this process has met, so that text which quotes one can lose it too."""
_interpolated: set[str] = set()
"""The environment variables that a config has read."""


class Span(NamedTuple):
    start: int
    end: int
    is_sure: bool = True
    """False for what is hidden only for where it stands, such as `?model=gpt-4o`. Elsewhere that may be plain text."""


def hide(values: Value) -> Value:
    """A copy of a plain config, or of a record that holds some, with a placeholder for each secret."""
    return cast(Value, _hide(values, (), "other"))


def hide_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line without its secrets."""
    return [redact(word) for word in _hide_words(arguments, is_our_command=True)]


def without_names(value: object) -> object:
    """For comparing hidden values: a key may be renewed, or come from another variable."""
    return json.loads(PLACEHOLDER.sub(HIDDEN, json.dumps(value, default=str)))


def redact(text: str) -> str:
    """`text`, such as a completion or a tool's result, without the secrets that this process has met."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def plain(text: str) -> str:
    r"""`text` without secrets, and with every character that a terminal would act on spelled out, as in `\x1b`."""
    return UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), redact(text))


def redact_message(text: str) -> str:
    """A message may also quote a secret from a config that was refused before it was read to its end."""
    text = redact(text)
    for span in reversed(_joined(text, _spans(text, "other"))):
        text = text[: span.start] + HIDDEN + text[span.end :]
    return text


def redact_error(error: BaseException | None) -> None:
    """In place, with the errors that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.args = tuple(redact_message(part) if isinstance(part, str) else part for part in error.args)
        error = error.__cause__ or error.__context__


def note_interpolations(unresolved: str) -> None:
    """Whatever a config reads with `${oc.env:NAME}` may be a secret, whatever its name."""
    _interpolated.update(re.findall(r"""oc\.env:\s*['"]?(\w+)""", unresolved))


def interpolated_variables() -> set[str]:
    """The environment variables that configs have read. A process that is handed such a config must be told of them."""
    return _interpolated


def restore(config: object) -> None:
    """Puts the secrets back into a typed config, in place, and notes all that it and the environment hold."""
    missing: list[str] = []
    _restore(config, "", missing)
    if missing:
        raise UserError("\n  ".join(["Secrets are not stored, so these must be given again:", *missing]))
    hide(dataclasses.asdict(config))  # type: ignore[call-overload]
    hide(list(os.environ.values()))  # A tool's error may quote the password in a `DATABASE_URL`.
    for value in _variables("other"):
        _remember(value)


def _restore(value: object, key: str, missing: list[str]) -> object:
    if isinstance(value, str):
        return PLACEHOLDER.sub(lambda match: _read_variable(match[1], key, missing), value)
    if isinstance(value, list):
        return [_restore(item, key, missing) for item in value]
    if isinstance(value, dict) or dataclasses.is_dataclass(value):
        entries = value if isinstance(value, dict) else vars(value)
        for name, item in entries.items():
            entries[name] = _restore(item, f"{key}.{name}" if key else name, missing)
    return value


def _read_variable(name: str | None, key: str, missing: list[str]) -> str:
    if name and os.environ.get(name):
        _interpolated.add(name)
        logger.info("%s takes its secret from the environment variable %s.", key, name)
        return os.environ[name]
    export = f"export the environment variable {name}, or " if name else ""
    if (line := f"{key}: {export}add {key}=... to the command, with its whole value.") not in missing:
        missing.append(line)
    return ""


def _hide(value: object, names: tuple[str, ...], place: Place) -> object:
    """`names` are those that lead to the value inside a map of arguments."""
    if isinstance(value, dict):
        return {name: _hide_entry(str(name), item, names, place) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_hide(item, names, place) for item in value]
        are_words = place == "arguments" and all(isinstance(item, str) for item in items)
        return _hide_words(cast(list[str], items)) if are_words else items
    if isinstance(value, str):
        return _replaced(value, [*_whole(names, value), *_spans(value, place)], place)
    is_long_number = type(value) is int and value >= 1000
    return HIDDEN if is_long_number and _names_a_secret(names, str(value)) else value


def _hide_entry(name: str, value: object, names: tuple[str, ...], place: Place) -> object:
    if place == "arguments":
        return _hide(value, (*names, name), place)
    return _hide(value, (), "arguments" if name in ARGUMENT_KEYS else "prompt" if name in PROMPT_KEYS else "other")


def _hide_words(words: Sequence[str], is_our_command: bool = False) -> list[str]:
    """A word is one value, with any spaces that it holds."""
    hidden = []
    for before, word in zip(["", *words], words, strict=False):
        spans = list(_spans(word, "arguments"))
        if re.fullmatch(r"--(?!no-)[\w-]+", before) and _is_secret_flag(before, word):
            spans += _all_but_the_scheme(word)
        if short := SHORT_FLAG.fullmatch(f"{before} {word}"):
            spans.append(Span(len(word) - len(short[short.lastindex or 0]), len(word)))
        if given := re.match(r"([\w.+-]+)=", word):
            value = word[given.end() :]
            inside = [*_whole(given[1].split("."), value), *_as_a_password(value)]
            spans += [Span(given.end() + span.start, len(word)) for span in inside]
        is_location = is_our_command and not before.startswith("-") and LOCATION.fullmatch(word)
        hidden.append(_replaced(word, spans, "arguments", remembers=not is_location))
    return hidden


def _whole(names: Sequence[str], value: str) -> list[Span]:
    return _all_but_the_scheme(value) if value and _names_a_secret(names, value) else []


def _all_but_the_scheme(value: str) -> list[Span]:
    """What follows `Bearer ` may then be found in an environment variable."""
    scheme = SCHEME.match(value)
    return [Span(scheme.end() if scheme else 0, len(value))]


def _snake_case(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")


def _names_a_secret(names: Sequence[str], value: str) -> bool:
    """All that lies under a name such as `credentials` or `headers` is secret."""
    names = [_snake_case(name) for name in names]
    if not names or names[-1] in PUBLIC_NAMES or value.lower() in ("true", "false", "null", "none"):
        return False
    if any(SECRET_NAME.search(name) for name in names):
        return True
    if SHORT_OR_A_TAG.fullmatch(value):
        return False
    if PLAIN_WORDS.fullmatch(value):
        return names[-1] in ("token", "auth", "pass")
    return bool(DOUBTFUL_NAME.search(names[-1]) or (NEARLY_SECRET_NAME.search(names[-1]) and _is_distinctive(value)))


def _is_secret_flag(flag: str, value: str) -> bool:
    name = _snake_case(flag)
    takes_no_value = value.startswith("-") or value.endswith(".py")
    return not takes_no_value and (name == "token" or _names_a_secret([name], value))


def _spans(text: str, place: Place) -> Iterator[Span]:
    """Where `text` holds secrets, by their form and by what stands before them."""
    yield from (Span(*match.span()) for match in KNOWN_FORM.finditer(text))
    for url in URL.finditer(text):
        is_an_address = place == "arguments" or (place == "other" and not re.search(r"\s", text))
        yield from _in_a_url(text, url, is_an_address)
    for flag in FLAG.finditer(text):
        span = _value_of(flag)
        if _is_secret_flag(flag["name"], text[span.start : span.end]):
            yield span
    for value in _variables(place) if len(text) > 5 or place == "arguments" else ():
        if _is_distinctive(value):
            yield from (Span(*match.span()) for match in re.finditer(re.escape(value), text))
        elif place == "arguments" and value == text and _variable_with(value, place) in _interpolated:
            yield Span(0, len(text))
    if place != "other":
        for secret in list(_known):  # Another key may have given it away.
            yield from (Span(*match.span()) for match in re.finditer(re.escape(secret), text))
        for assignment in ASSIGNMENT.finditer(text):
            span = _value_of(assignment)
            value = text[span.start : span.end]
            # A prompt may well say "Secret: a number from 1 to 9".
            is_prose = not _is_distinctive(value) and (place == "prompt" or _follows_a_plain_word(assignment))
            if not is_prose and _names_a_secret(assignment["name"].split("."), value):
                yield span
    if place == "arguments" and "revision=" not in text:
        for word in WORD.finditer(text):
            if not word[0].startswith(("/", "~", ".")):
                yield from (Span(*match.span()) for match in RANDOM.finditer(text, *word.span()))
        yield from (Span(*match.span(match.lastindex or 0)) for match in SHORT_FLAG.finditer(text))
        yield from _as_a_password(text)


def _as_a_password(value: str) -> list[Span]:
    is_one_value = len(value) < 200 and not value.startswith("-")
    return [Span(0, len(value))] if is_one_value and PASSWORD_LIKE.fullmatch(value) else []


def _follows_a_plain_word(assignment: re.Match[str]) -> bool:
    return bool(re.search(r"\w $", assignment.string[: assignment.start()])) and assignment[0].endswith(": ")


def _value_of(match: re.Match[str]) -> Span:
    if not match["bare"]:
        return Span(*match.span("double" if match["double"] else "single"))
    start = match.start("bare")
    return Span(start, start + len(match["bare"].rstrip(",;}]`")))


def _in_a_url(text: str, url: re.Match[str], is_an_address: bool) -> Iterator[Span]:
    """A link inside a sentence keeps the parameters that have ordinary names."""
    if login := LOGIN.match(text, *url.span()):
        yield Span(*login.span(1))
    if (query := text.find("?", *url.span())) < 0:
        return
    for parameter in PARAMETER.finditer(text, query, url.end()):
        name = _snake_case(parameter[1] or "")
        is_sure = name in ("code", "key", "token") or _names_a_secret([name], parameter[2])
        if is_sure or (is_an_address and name not in PUBLIC_NAMES):
            yield Span(*parameter.span(2), is_sure)


def _variables(place: Place) -> dict[str, str]:
    """The names of the environment variables that hold secrets, by value.

    One that was only interpolated does not count where it says what to load, as in `model.name`.
    """
    found = {}
    for name, value in sorted(os.environ.items()):
        counts = (name in _interpolated and place != "other") or _is_secret_variable(name, value)
        if counts and name.isidentifier() and len(value) > 3 and not os.path.exists(value):
            found[value] = name
    return found


@functools.cache
def _is_secret_variable(name: str, value: str) -> bool:
    return name != "PWD" and _names_a_secret([name], value)


def _variable_with(value: str, place: Place) -> str | None:
    holders = (name for name in sorted(os.environ) if os.environ[name] == value and _is_distinctive(value))
    return _variables(place).get(value) or next(filter(str.isidentifier, holders), None)


def _is_distinctive(value: str) -> bool:
    """Whether it cannot be mistaken for ordinary text, as the password `postgres` could."""
    has_letters, has_digits = re.search(r"[A-Za-z]", value), re.search(r"\d", value)
    is_one_word = not re.search(r"\s", value)
    is_long = len(value) >= (6 if has_digits else 16)
    return bool(has_letters) and ((is_one_word and is_long) or value.startswith("-----BEGIN"))


def _joined(text: str, spans: Iterable[Span]) -> list[Span]:
    """In order, with those that overlap made one. A placeholder stays as it is."""
    placeholders = [match.span() for match in PLACEHOLDER.finditer(text)]
    joined: list[Span] = []
    for span in sorted(spans):
        if span.start == span.end or any(span.start < end and start < span.end for start, end in placeholders):
            continue
        if joined and span.start < joined[-1].end:
            last = joined.pop()
            span = Span(last.start, max(last.end, span.end), last.is_sure or span.is_sure)
        joined.append(span)
    return joined


def _replaced(text: str, spans: Iterable[Span], place: Place, remembers: bool = True) -> str:
    for span in reversed(_joined(text, spans)):
        secret = text[span.start : span.end]
        if remembers and (span.is_sure or len(secret) >= 16):
            _remember(secret)
        name = _variable_with(secret, place)
        text = text[: span.start] + (f"<hidden-secret:{name}>" if name else HIDDEN) + text[span.end :]
    return text


def _remember(secret: str) -> None:
    """Also as JSON spells it, and as a server reads it from a URL."""
    _known.update(filter(_is_distinctive, (secret, json.dumps(secret)[1:-1], unquote(secret))))
