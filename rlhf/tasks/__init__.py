"""The tool and the game of the built-in tasks. They are written as a user would write them."""
