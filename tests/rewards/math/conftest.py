import pytest

from rlhf.config.schema.rewards import MathSource
from tests.rewards.helpers import rewards


@pytest.fixture(scope="module")
def maths():
    with rewards({"math": MathSource(timeout=30)}, columns=["answer"]) as built:
        yield built
