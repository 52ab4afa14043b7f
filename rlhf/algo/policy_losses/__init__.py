"""The policy's losses, each a file with one function, `loss(batch, settings)`.

`algo.loss.name` is a file's name here. A loss here must have no gradient where the advantage is 0, because such
completions may be skipped. Apart from `importance_ratio`, it must treat each token by itself: under
`algo.loss.ratio=token` it is given any run of tokens as one row, which saves a pass over the output layer.
"""
