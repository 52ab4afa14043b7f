"""Every public function here is a tool. The model sees its name, its type hints and its docstring."""

STOCK = {
    "bolts": 412,
    "brushes": 37,
    "chains": 58,
    "clamps": 126,
    "drills": 19,
    "gloves": 240,
    "hammers": 73,
    "hinges": 305,
    "hooks": 681,
    "ladders": 14,
    "lamps": 92,
    "locks": 167,
    "nails": 950,
    "ropes": 46,
    "saws": 28,
    "screws": 834,
    "shovels": 61,
    "tiles": 529,
}


def count_stock(item: str) -> int:
    """Gives the number in stock.

    Args:
        item: A plural noun.
    """
    if item not in STOCK:
        raise ValueError(f"The shop does not sell {item}.")
    return STOCK[item]
