from contextlib import suppress

import pytest

from corral.domain.errors import ClientLeft, InvalidRequest, Unavailable
from corral.domain.usage import Usage
from corral.telemetry.context import RequestContext
from corral.telemetry.meter import Meter, MeteredRequest


def total(meter):
    summed = Usage()
    for slot in meter.take().values():
        summed.add(slot)
    return summed


def test_a_request_is_counted_by_whose_fault_its_failure_was():
    meter = Meter()
    for failure in (InvalidRequest("bad"), InvalidRequest("full", status=429), Unavailable("down"), ClientLeft()):
        with suppress(type(failure)), MeteredRequest(meter, RequestContext()):
            raise failure
    assert total(meter) == Usage(requests=4, failed=2, refused=1)
    assert total(meter) == Usage()


def test_tokens_are_counted_once_and_the_first_one_is_timed():
    meter, counted = Meter(), Usage()
    for wait in [0.1] * 9 + [2.0]:
        with MeteredRequest(meter, context := RequestContext()):
            context.first_token_secs = wait
            for context.output_tokens in (1, 3, 3, 2):
                counted.add(total(meter))
    assert sum(counted.waits.values()) == 10
    assert counted.tokens == 30
    assert [counted.ttft_quantile(0.5), counted.ttft_quantile(0.95)] == pytest.approx([0.1, 2.0], rel=0.125)
