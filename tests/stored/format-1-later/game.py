class Echo:
    def reset(self, seed=None):
        return f"Say {seed % 10}.", {}

    def step(self, action):
        return "Again.", sum(action.encode()) % 5 / 5, False, False, {}
