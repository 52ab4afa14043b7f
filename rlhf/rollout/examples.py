"""An episode as the sequences that a model is run on."""

from rlhf.models.packing import Example
from rlhf.types import Episode


def episode_examples(episode: Episode) -> list[Example]:
    """Together they read each of the policy's tokens once, in order, and in the context that it was sampled in.

    That takes one sequence, and a further one wherever the chat template has rewritten the history.
    """
    examples = []
    prompt = episode.prompt.ids
    rest: list[int] = []
    mask: list[bool] = []
    for turn in episode.turns:
        observation = turn.observation
        if turn.context is not None:
            so_far = prompt + rest
            if turn.context[: len(so_far)] == so_far:
                observation = turn.context[len(so_far) :]
            else:
                examples.append(Example.predicting(prompt, rest, mask))
                prompt, rest, mask = turn.context, [], []
        rest += observation + turn.completion.ids
        mask += [False] * len(observation) + [True] * len(turn.completion.ids)
    if rest:
        examples.append(Example.predicting(prompt, rest, mask))
    return examples
