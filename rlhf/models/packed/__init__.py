"""The fast path: a micro-batch as one row of tokens, with no padding and each shared prompt once."""
