import pytest

from tests.support.deployments import ALLOW_COMMANDS


@pytest.fixture
def corral(start_corral):
    return start_corral(*ALLOW_COMMANDS)
