"""The advantage estimators, each a file with one function, `estimate(batch, settings)`.

`algo.estimator.name` is a file's name here, so a new one needs only its file and a recipe in configs/algo.
"""
