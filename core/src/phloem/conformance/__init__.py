"""The conformance suite: tests all that a backend claims against the ops' definitions.

Run it as `phloem check BACKEND`, or from pytest:

    @pytest.mark.parametrize("case", phloem.conformance.cases("mine"), ids=str)
    def test_conforms(case):
        outcome = case.verify()
        if not outcome.calls:
            pytest.skip(outcome.declines[0])

The cases come from the ops' declarations, so a new op, also a plugin's, needs no change here.

A backend that wraps a library whose accuracy it cannot change sets `approximate = True` on itself.
Its results outside an op's accuracy are then measured and listed. It still fails for a result that
is far off on ordinary input, and for anything that is not a matter of accuracy.
"""

from phloem.conformance._cases import Case, cases
from phloem.conformance._claims import can_run
from phloem.conformance._report import main, report
from phloem.conformance._trial import Difference, Outcome

__all__ = ["Case", "Difference", "Outcome", "can_run", "cases", "main", "report"]
