"""Generated data, named `builtin:NAME`. It is the same for every seed. To add a set, add it to `BUILTIN`."""

from collections.abc import Callable
from itertools import combinations, product

from rlhf.seeds import derive_seed
from rlhf.types import Row

_TOPICS = {
    "movie": "plot, acting, ending, script, cast, soundtrack, dialogue, opening scene, pacing, camera work",
    "book": "story, writing, first chapter, last chapter, main character, narrator, setting, premise, prose, tone",
    "restaurant": "food, service, menu, dessert, staff, atmosphere, main course, coffee, wine list, dining room",
}
_ABOUT_A_PART = [
    "The {part} was",
    "I thought the {part} was",
    "I found the {part}",
    "Overall, the {part} was",
    "The {part} turned out to be",
    "To me, the {part} seemed",
    "In this {topic}, the {part} is",
    "As for the {part}, it was",
    "My friends said the {part} was",
    "The {topic}'s {part} is",
]
_ABOUT_THE_WHOLE = [
    "This {topic} is",
    "The {topic} was",
    "I thought this {topic} was",
    "My first impression of the {topic} was",
    "All in all, this {topic} is",
    "I would describe this {topic} as",
    "Looking back, the {topic} was",
    "Compared with the last one, this {topic} is",
]


def _review_openings(held_out: bool) -> list[Row]:
    openings = [frame.format(topic=topic) for frame, topic in product(_ABOUT_THE_WHOLE, _TOPICS)]
    for topic, parts in _TOPICS.items():
        for frame, part in product(_ABOUT_A_PART, parts.split(", ")):
            openings.append(frame.format(topic=topic, part=part))
    openings.sort(key=derive_seed)
    chosen = openings[:64] if held_out else openings[64:]
    return [{"prompt": opening} for opening in chosen]


def _sums(held_out: bool) -> list[Row]:
    unseen = sorted(combinations(range(21), 2), key=lambda pair: derive_seed(*pair))[:50]
    pairs = sorted(product(range(21), repeat=2), key=lambda pair: derive_seed("order", *pair))
    return [
        {"prompt": f"What is {a} + {b}?", "answer": str(a + b)}
        for a, b in pairs
        if ((a, b) in unseen or (b, a) in unseen) == held_out
    ]


BUILTIN: dict[str, Callable[[], list[Row]]] = {
    "sentiment": lambda: _review_openings(held_out=False),
    "sentiment-eval": lambda: _review_openings(held_out=True),
    "arithmetic": lambda: _sums(held_out=False),
    "arithmetic-eval": lambda: _sums(held_out=True),
}
