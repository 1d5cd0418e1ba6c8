"""The cases of `phloem check`, as tests."""

import pytest

from phloem.conformance import cases

CASES = [*cases("example"), *cases("toy"), *cases("native", ops=["softsign", "softsign_grad"])]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_conforms(case):
    outcome = case.verify()
    if not outcome.calls:
        pytest.skip(outcome.declines[0])
