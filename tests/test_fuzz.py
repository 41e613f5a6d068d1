import pytest

from tests.drills.fuzz import faults, parsers

PARSERS = parsers()


@pytest.mark.parametrize("name", PARSERS)
def test_damaged_input_is_accepted_or_refused(name):
    assert list(faults(PARSERS[name], range(200))) == []
