import pytest

from tests.megatron.differential import MegatronDifferential

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("release", MegatronDifferential.releases)
def test_check_agrees_with_megatron(release):
    MegatronDifferential().compare(release, range(300)).require_agreement()
