import random

import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from rlhf.chat.renderer import Renderer
from rlhf.data import lengths
from tests.support.tiny import CHAT_TEMPLATE

WORDS = ["apples", "bananas,", "café", "1,000", "😀", "\n\n", "", "it's", "(oranges)", "\t"]


def texts(count):
    rng = random.Random(0)
    return ["Count " + " ".join(rng.choices(WORDS, k=rng.randrange(120))) for _ in range(count)]


def trained_tokenizer(splitter, normalizer=None):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    backend.train_from_iterator([*texts(20), CHAT_TEMPLATE], trainers.BpeTrainer(vocab_size=150, show_progress=False))
    backend.normalizer = normalizer
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(
    ("splitter", "normalizer", "words_help"),
    [
        (pre_tokenizers.ByteLevel(add_prefix_space=False), None, True),
        (pre_tokenizers.Metaspace(), None, True),
        (pre_tokenizers.Metaspace(split=False), None, None),
        (pre_tokenizers.Metaspace(), normalizers.Replace("apples bananas", "C" * 14), False),
    ],
    ids=["bytes", "sentencepiece", "merges across spaces", "words do not add up"],
)
def test_the_bounds_drop_what_counting_every_row_drops(monkeypatch, chat, splitter, normalizer, words_help):
    monkeypatch.setattr(lengths, "_BATCH_CHARS", 5000)
    renderer = Renderer(trained_tokenizer(splitter, normalizer))
    contents = [[{"role": "user", "content": text}] if chat else text for text in texts(300)]
    counts = [len(renderer.prompt(content)[1]) for content in contents]
    limit = sorted(counts)[200]
    too_long = [index for index, count in enumerate(counts) if count > limit]
    rendered, render = [], renderer.prompt_text
    monkeypatch.setattr(renderer, "prompt_text", lambda content: rendered.append(content) or render(content))

    length_filter = lengths.LengthFilter(renderer, limit)
    for index, content in enumerate(contents):
        length_filter.add(index, content)

    assert 0 < len(too_long) < len(contents)
    assert length_filter.too_long() == too_long
    if words_help is not None:
        assert (len(rendered) < 230) == words_help

    rendered.clear()
    assert lengths.longest_length(renderer, contents) == max(counts)
    if words_help:
        assert len(rendered) < 100
