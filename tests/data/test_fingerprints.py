"""Runs of version 0.1.0 must resume, with the same held-out rows, even where their data is now read better."""

import json

import pytest

from tests.chat.families import tokenizer_for
from tests.data.loading import assistant, demonstrations, pairs, preferences, prompts, user

CALL = [{"from": "function_call", "value": '{"name": "f", "arguments": {}}'}, {"from": "observation", "value": "7"}]


def jsonl(row):
    return "".join(json.dumps(row(number)) + "\n" for number in range(12))


def table(header, line):
    return header + "\n" + "".join(line(number) + "\n" for number in range(12))


def alpaca(n):
    return {"instruction": f"Q{n}", "input": "x" * 20 * n, "system": "S", "history": [["a", "b"]], "output": "A"}


def sharegpt(n):
    return {"conversations": [{"from": "human", "value": f"Q{n}"}, *CALL, {"from": "gpt", "value": "A"}]}


def weighted(n):
    return {"messages": [user(f"Q{n}<|end|>"), assistant("A<|end|>", weight=n % 3)]}


def talk(n, answer):
    return [{"role": "system", "content": "S"}, user([{"type": "text", "text": f"Q{n}"}]), assistant(answer)]


def written_pair(n):
    return ",".join(f'"{[user(f"Q{n}"), assistant(text)]}"' for text in "AB")


FILES = {
    "decimal commas": (prompts, "a.csv", table("question;answer", lambda n: f"Q{n};{n},5")),
    "windows-1250": (prompts, "a.csv", table("question", lambda n: f"jabłka {n}").encode("cp1250")),
    "alpaca prompts": (prompts, "a.jsonl", jsonl(alpaca)),
    "alpaca demonstrations": (demonstrations, "a.jsonl", jsonl(alpaca)),
    "sharegpt prompts": (prompts, "a.jsonl", jsonl(sharegpt)),
    "sharegpt demonstrations": (demonstrations, "a.jsonl", jsonl(sharegpt)),
    "weights": (demonstrations, "a.jsonl", jsonl(weighted)),
    "labels": (demonstrations, "a.jsonl", jsonl(lambda n: {"prompt": f"Q{n}", "output": "A", "label": n % 3 > 0})),
    "messages in cells": (prompts, "a.csv", table("prompt", lambda n: f'"{[user(f"Q{n}")]}"')),
    "pairs in cells": (pairs, "a.csv", table("chosen,rejected", written_pair)),
    "pairs": (pairs, "a.jsonl", jsonl(lambda n: alpaca(n % 5) | {"chosen": f"A{n}", "rejected": "B"})),
    "table as text": (prompts, "a.txt", table("question\tanswer", lambda n: f"Q{n}\t{n}")),
    "no header": (prompts, "a.txt", table("Q\t0", lambda n: f"Q{n}\t{n}")),
    "unread passage": (prompts, "a.csv", table("question,context,answer", lambda n: f'Q{n},Ann is {n},"1,2"')),
    "label 0": (demonstrations, "a.csv", table("prompt,output,label,weight", lambda n: f"Q{n},A,{n % 2},{n % 3 / 2}")),
    "unread question": (pairs, "a.csv", table("User Message,Chosen,Rejected", lambda n: f"Q{n}?,A{n},B")),
    "blank prompts": (pairs, "a.csv", table("prompt,chosen,rejected", lambda n: f"{n % 5 or ''},A{n},B")),
    "transcripts": (preferences, "a.csv", table("chosen,rejected", lambda n: f"Is {n} so,Is {n} not")),
    "conversations": (preferences, "a.jsonl", jsonl(lambda n: {"chosen": talk(n, "A"), "rejected": talk(n, "B")})),
    "answer twice": (pairs, "a.jsonl", jsonl(lambda n: {"messages": talk(n, "A"), "chosen": "A", "rejected": "B"})),
    "labelled": (preferences, "a.jsonl", jsonl(lambda n: {"messages": talk(n, "A"), "label": n % 2})),
}
# As version 0.1.0 computes them.
FINGERPRINTS = {
    "decimal commas": "1322d764009fd3163a4371633d2e817b",
    "windows-1250": "04f80447cb1f4b96b642725a61e2ca00",
    "alpaca prompts": "1690a6434f0f3168880c9ea463517f57",
    "alpaca demonstrations": "1690a6434f0f3168880c9ea463517f57",
    "sharegpt prompts": "a154352ff50cdeb4aef718033c0501e6",
    "sharegpt demonstrations": "a154352ff50cdeb4aef718033c0501e6",
    "weights": "c036055a729ffc1fb0d87a2521e87aec",
    "labels": "cb520b44021135e2db92117526819034",
    "messages in cells": "f923d33416c8a392f706eda17e87eedf",
    "pairs in cells": "2fbebba8db0009ec8b9f4c10342f2439",
    "pairs": "8eb5bfa5a4c5d19c41ef60d18e95212d",
    "table as text": "47af006b14cbab62c1d69499fb604857",
    "no header": "c661aace8d7350687c6d5f8213d2a5e6",
    "unread passage": "4d8b18c4f21944757452d705405ae569",
    "label 0": "85cd5a4cc9ef7efa357cc30479df7086",
    "unread question": "2cbfe118c0e486977ccc707980b8540c",
    "blank prompts": "c0522db7ada9e74afa5d1fdc3153bc87",
    "transcripts": "6dbbaf7ca2a5da2b6c3cb0a470969cb8",
    "conversations": "95a237f3a052edcbb0d9ae614ce7e7bd",
    "answer twice": "c320244bf0b09bf387df844b53985162",
    "labelled": "607ce44f230116c5b7de9651f4ae0421",
}


def fingerprint(name, folder, **keys):
    load, file_name, content = FILES[name]
    (folder / file_name).write_bytes(content if isinstance(content, bytes) else content.encode())
    holdout = None if file_name.endswith(".txt") else 4
    return load(folder / file_name, tokenizer_for("tools"), max_tokens=150, holdout=holdout, **keys).train.fingerprint


@pytest.mark.parametrize("name", FILES)
def test_a_corrected_reading_keeps_the_fingerprint(name, tmp_path):
    assert fingerprint(name, tmp_path, migration="rlhf.runs.migrations.data:Format1Loader") == FINGERPRINTS[name]
