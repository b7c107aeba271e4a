import pytest

from tests.accelerate.oracle.differential import AccelerateDifferential


@pytest.mark.frameworks
@pytest.mark.parametrize("stack", ["accelerate-old", "current"])
def test_check_agrees_with_the_framework(stack):
    AccelerateDifferential().compare(stack, range(400)).require_agreement()
