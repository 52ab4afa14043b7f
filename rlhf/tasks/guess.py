"""The game of `task=guess`."""

import re

Step = tuple[str, float, bool, bool, dict[str, object]]


class Guess:
    """Find a number from the hints "Higher" and "Lower". The data's row has the rules as its prompt, and the secret."""

    def __init__(self, guesses: int = 3) -> None:
        self.guesses = guesses

    def reset(self, secret: int | str, seed: int | None = None) -> tuple[None, dict[str, object]]:
        self.secret = int(secret)
        self.guesses_left = self.guesses
        return None, {}

    def step(self, action: str) -> Step:
        """The reply's first number is its guess, so listing them all does not win."""
        self.guesses_left -= 1
        number = re.search(r"[0-9]{1,9}", action)
        if number is None:
            hint = "Say a number."
        elif int(number[0]) == self.secret:
            return "Right.", 1.0, True, False, {}
        else:
            hint = "Higher." if int(number[0]) < self.secret else "Lower."
        return hint, 0.0, self.guesses_left == 0, False, {}
