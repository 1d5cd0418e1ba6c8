"""The conformance suite, which splits each call into chunks and computes it."""

import pytest

from phloem import conformance
from phloem._tools.cli import main


def test_the_command(capsys):
    assert main(["check", "dask", "--small", "--op", "neg", "--dtype", "float32"]) == 0
    assert "0 failed, 0 declined" in capsys.readouterr().out


@pytest.mark.full
def test_every_case():
    assert conformance.main("dask") == 0
