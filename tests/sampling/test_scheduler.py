"""The host's shortcuts against the obvious way: the scheduler's counts, and a burst's tokens added at once."""

import random

import pytest

from rlhf.kernels.paged_attention import BLOCK_SIZE, blocks_for
from rlhf.sampling.base import SamplingParams, SamplingRequest
from rlhf.sampling.engine.scheduler import SPARE_BLOCKS, HybridScheduler, Scheduler
from rlhf.sampling.stopping import PartialCompletion, StopRule
from rlhf.types import ModelInput
from tests.sampling.helpers import slow


def blocks_wanted_by_scanning(scheduler):
    requests = [sequence.request for sequence in (*scheduler.running, *scheduler.waiting)]
    lengths = [blocks_for(len(one.prompt) - 1 + one.sampling.stop.max_new_tokens) for one in requests]
    own = [length - (len(one.prompt) - 1) // BLOCK_SIZE for one, length in zip(requests, lengths, strict=True)]
    shared = sum((len(prompt) - 1) // BLOCK_SIZE for prompt in {tuple(one.prompt.ids) for one in requests})
    batch = sorted(own, reverse=True)[: scheduler.max_rows]
    return SPARE_BLOCKS + max(lengths, default=0), SPARE_BLOCKS + shared + sum(batch) + len(batch)


def idle_by_scanning(pool):
    return sum(not pool.ref_counts[block] for block in {entry.block for entry in pool._entries.values()})


def next_request(rng, histories):
    """A new prompt, an earlier one again, or a next turn. With two kinds of token, many blocks are alike."""
    fresh = rng.choices([1, 2], k=rng.choice([1, BLOCK_SIZE, BLOCK_SIZE + 1, 50]))
    old = rng.choice(histories)[:100]
    prompt = rng.choice([fresh, old, old, old + fresh])
    histories.append(prompt)
    return SamplingRequest(ModelInput(prompt), 0, SamplingParams(StopRule(rng.choice([1, 20, 70]), ids=[0])))


@pytest.mark.parametrize("kind", [Scheduler, HybridScheduler])
@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 5))])
def test_the_counts_are_what_a_scan_finds(kind, seed):
    rng, scheduler, histories = random.Random(seed), kind(max_rows=5, burst=4), [[1]]
    if kind is HybridScheduler:
        scheduler.use_slots(rows=5, saved=4)
    scheduler.block_manager.grow(16)
    preemptions, idle_counts = 0, set()

    def check():
        assert scheduler.blocks_wanted() == blocks_wanted_by_scanning(scheduler)
        assert scheduler.block_manager.idle == idle_by_scanning(scheduler.block_manager)
        idle_counts.add(scheduler.block_manager.idle)

    for burst in range(1000):
        while burst < 400 and rng.random() < 0.25:
            scheduler.submit(next_request(rng, histories))
            check()
        if burst == 300:
            scheduler.block_manager.grow(60)
        while not scheduler.extend():
            scheduler.preempt()
            preemptions += 1
            check()
        scheduler.admit()
        check()
        batch, steps = scheduler.next_burst()
        for sequence in batch:
            sequence.advance(steps)
            sequence.output.extend(rng.choices([0, 1, 2], [1, 60, 2], k=steps), [0.0] * steps, [0.0] * steps)
            if sequence.output.completion:
                scheduler.retire(sequence)
                check()
                histories.append(sequence.request.prompt.ids + sequence.output.ids)
                if kind is Scheduler:  # It remembered only the blocks that it had not found, and yet all can be found.
                    fed = histories[-1][:-1]
                    assert len(scheduler.block_manager.find(fed, "")) == blocks_for(len(fed))
    assert preemptions and len(idle_counts) > 5
    assert scheduler.blocks_wanted() == (SPARE_BLOCKS, SPARE_BLOCKS)


class Letters:
    def decode(self, ids, **_):
        return "".join(chr(ord("a") + token) for token in ids)


@pytest.mark.parametrize("strings", [[], ["bc", "dde"]])
def test_a_burst_of_tokens_ends_a_completion_where_single_ones_would(strings):
    rng, reasons = random.Random(0), set()
    for _ in range(300):
        rule = StopRule(rng.randint(1, 40), [0], strings, Letters())
        by_burst, by_token = PartialCompletion(rule), PartialCompletion(rule)
        for _ in range(12):
            tokens = rng.choices(range(6), [1, 10, 2, 10, 2, 30], k=4)
            logprobs, entropies = ([rng.random() for _ in tokens] for _ in range(2))
            by_burst.extend(tokens, logprobs, entropies)
            for drawn in zip(tokens, logprobs, entropies, strict=True):
                by_token.add(*drawn)
            assert by_burst == by_token
        reasons.add((by_token.completion.finish_reason, by_token.ids[-1] == 0))
    assert len(reasons) == 2 + bool(strings)
