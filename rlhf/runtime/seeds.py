"""Every random choice is a function of the seed and of what it is for, so no generator state is ever saved."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit number that depends on all of the parts, in order."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
