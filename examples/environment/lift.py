"""An environment in Gym's style: `reset` sets a task, and `step` answers each of the model's turns."""

import random
import re

MOVES = {"up": 1, "down": -1}


class Lift:
    def __init__(self, floors: int) -> None:
        self.floors = floors

    def reset(self, seed: int) -> tuple[str, dict]:
        # The episodes of a group share a seed, so they are compared on the same task.
        self.floor, self.goal = random.Random(seed).sample(range(1, self.floors + 1), 2)
        return self.question(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        """Returns the observation, the reward, whether the game is over, whether it was cut short, and extra info."""
        move = re.search(r"\b(up|down)\b", action.lower())
        if move is None:
            return "Say up or down.", -0.1, False, False, {}

        self.floor = min(max(self.floor + MOVES[move[0]], 1), self.floors)
        if self.floor == self.goal:
            return "You have arrived.", 1.0, True, False, {}
        return self.question(), 0.0, False, False, {}

    def question(self) -> str:
        return f"You are on floor {self.floor} and want floor {self.goal}. Up or down? Answer in one word."
