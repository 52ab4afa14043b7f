"""An episode as the sequences that a model is run on."""

from array import array

import numpy as np

from rlhf.models.packed.batching import Example
from rlhf.types import Episode, ModelInput


def episode_examples(episode: Episode) -> list[Example]:
    """Together they read each of the policy's tokens once, in order, and in the context that it was sampled in.

    That takes one sequence, and a further one wherever the chat template has rewritten the history.
    """
    examples = []
    prompt = episode.prompt.input
    rest = array("i")
    written: list[range] = []  # The stretches of `rest` that the policy wrote.
    for turn in episode.turns:
        observation = turn.observation
        if turn.context is not None:
            so_far = [*prompt.ids, *rest]
            if turn.context[: len(so_far)] == so_far:
                observation = turn.context[len(so_far) :]
            else:
                examples.append(_example(prompt, rest, written))
                prompt, rest, written = prompt.with_ids(turn.context), array("i"), []
        rest.extend(observation)
        written.append(range(len(rest), len(rest) + len(turn.completion.ids)))
        rest.extend(turn.completion.ids)
    if rest:
        examples.append(_example(prompt, rest, written))
    return examples


def _example(prompt: ModelInput, rest: "array[int]", written: list[range]) -> Example:
    """Every process makes one for each of the batch's episodes, so nothing here is done token by token."""
    if written == [range(len(rest))]:
        return Example.predicting(prompt, rest)
    places = np.concatenate([np.arange(span.start, span.stop, dtype=np.intc) for span in written])
    read, targets = places + (len(prompt) - 1), np.asarray(rest)[places]
    return Example(prompt, rest[:-1], array("i", read.tobytes()), array("i", targets.tobytes()))
