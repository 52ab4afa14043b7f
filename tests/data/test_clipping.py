"""A huge row gives the same tokens as a long one, and only a small part of it is tokenised."""

import pytest

from tests.data.loading import assistant, demonstrations, pairs, preferences, prompts, user
from tests.support.supervised import write_rows
from tests.support.tiny import tiny_tokenizer

ROWS = {
    "answer": lambda n: {"prompt": "Q", "chosen": "Start " + "so on " * n + "end", "rejected": "B"},
    "prompt": lambda n: {"prompt": "so on " * n, "chosen": "A", "rejected": "B"},
    "turns": lambda n: {
        side: [user("Q"), assistant(side), *[user("R"), assistant("A")] * (20 + n // 200)] for side in SIDES
    },
}
SIDES = ("chosen", "rejected")
TOKENS = {
    prompts: lambda prompt: prompt.ids,
    demonstrations: lambda sequences: sequences,
    pairs: lambda pair: pair.ids,
    preferences: lambda pair: [answer.sequences for answer in pair.answers],
}


@pytest.mark.parametrize("shape", ROWS)
@pytest.mark.parametrize("load", TOKENS)
def test_a_huge_row(tmp_path, monkeypatch, load, shape):
    tokenizer, sizes = tiny_tokenizer(chat=True), []
    tokenize = type(tokenizer).__call__

    def counting(self, texts, **options):
        sizes.append(sum(map(len, texts)))
        return tokenize(self, texts, **options)

    def tokens(size):
        rows = [{"prompt": "Hi", "chosen": "A", "rejected": "B"}, ROWS[shape](size)]
        return list(map(TOKENS[load], load(write_rows(tmp_path / "a.jsonl", rows), tokenizer, max_tokens=64).train))

    expected = tokens(600)
    monkeypatch.setattr(type(tokenizer), "__call__", counting)
    assert tokens(100_000) == expected
    assert sum(sizes) < 200_000
