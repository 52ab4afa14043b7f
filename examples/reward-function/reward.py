"""A reward function gets a list for each argument that it names, and returns a number for each completion."""


def on_topic(completions: list[str], keyword: list[str]) -> list[float]:
    """1 if the answer has the word in the data's `keyword` column."""
    return [float(word in text.lower()) for text, word in zip(completions, keyword, strict=True)]


def brief(completions: list[str], max_words: int) -> list[float]:
    """1 up to `max_words`, which comes from the experiment's `kwargs`, and less beyond it."""
    lengths = [len(text.split()) for text in completions]
    return [max_words / max(length, max_words) for length in lengths]
