from contextlib import closing

import pytest

from tests.telemetry.signals import Collector


@pytest.fixture
def collector():
    with closing(Collector()) as receiver:
        yield receiver
