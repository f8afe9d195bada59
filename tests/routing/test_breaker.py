from corral.routing.breaker import Breaker, BreakerSettings


def test_it_opens_on_consecutive_faults_and_closes_on_trials():
    now = [0]
    breaker = Breaker(BreakerSettings(failure_threshold=2, success_threshold=2, open_secs=10), lambda: now[0])

    def after(*happenings):
        for happening in happenings:
            if happening == "ok":
                breaker.record_success()
            elif happening == "fault":
                breaker.record_fault("boom")
            else:
                now[0] += happening
        return breaker.state

    assert after("fault", "ok", "fault") == "closed"
    assert (after("fault"), breaker.cause) == ("open", "boom")
    assert after(9, "ok", "ok", "fault") == "open", "stragglers neither close it nor prolong the pause"
    assert after(1) == "half_open"
    assert after("ok", "fault") == "open"
    assert after(10, "ok") == "half_open"
    assert (after("ok"), breaker.cause) == ("closed", None)


def test_it_can_be_switched_off():
    breaker = Breaker(BreakerSettings(1, 1, 10, enabled=False))
    breaker.record_fault("boom")
    assert breaker.state == "closed"
