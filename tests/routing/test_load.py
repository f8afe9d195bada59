from corral.domain.engine_reports import RankLoad
from corral.routing.load import Load


def queued(load, now):
    return round(load.queued_tokens(now, usual_tokens=1000))


def test_a_first_token_ends_a_prefill_and_tells_the_rate():
    load = Load()
    first, second, third = (load.begin_prefill(tokens, is_visible=True, now=0) for tokens in (1000, 2000, 3000))
    assert queued(load, 0) == 6000
    load.end_prefill(first, is_answered=True, now=10)
    assert [queued(load, now) for now in (10, 15, 999)] == [5000, 4500, 3000]
    load.end_prefill(third, is_answered=False, now=15)
    assert queued(load, 15) == 1500
    load.end_prefill(second, is_answered=True, now=30)
    assert (queued(load, 30), load.is_prefilling) == (0, False)


def test_unseen_prefills_expire_at_the_observed_rate_or_with_a_later_first_token():
    load = Load()
    load.end_prefill(load.begin_prefill(1000, is_visible=True, now=0), is_answered=True, now=10)
    unseen = [load.begin_prefill(1000, is_visible=False, now=10) for _ in range(3)]
    assert [queued(load, now) for now in (15, 25)] == [2500, 1500]
    load.end_prefill(unseen[0], is_answered=True, now=25)
    load.end_prefill(load.begin_prefill(10, is_visible=True, now=25), is_answered=True, now=26)
    assert queued(load, 26) == 0


def test_a_report_counts_only_what_is_not_this_routers_own():
    load = Load()
    load.in_flight = 3
    load.take_report(RankLoad(num_running_reqs=1, num_waiting_reqs=2), 3, now=0)
    assert (load.requests, queued(load, 0)) == (3, 0)
    load.take_report(RankLoad(num_running_reqs=3, num_waiting_reqs=2, num_waiting_uncached_tokens=8000), 3, now=0)
    assert load.requests == 5
    assert queued(load, 0) - queued(load, 100) == 8000
    load.take_report(None, 0, now=0)
    assert (load.requests, queued(load, 0)) == (3, 0)


def test_one_quick_unstreamed_answer_moves_the_rate_a_little_and_not_for_long():
    load = Load()

    def done_in_a_second():
        prefill = load.begin_prefill(1_000_000, is_visible=False, now=0)
        done = 1_000_000 - queued(load, 1)
        load.end_prefill(prefill, is_answered=False, now=1)
        return done

    def answer(secs):
        load.end_prefill(load.begin_prefill(50_000, is_visible=False, now=0), is_answered=True, now=secs)

    usual = done_in_a_second()
    answer(0.1)
    assert done_in_a_second() == 2 * usual
    for _ in range(10):
        answer(60)
    assert done_in_a_second() == usual


def test_another_routers_use_is_forgotten():
    load = Load()
    load.take_report(RankLoad(num_running_reqs=1), 0, now=0)
    assert queued(load, 0) > 0
    for _ in range(40):
        load.take_report(RankLoad(), 0, now=0)
    assert load.queued_tokens(0, 1000) == 0


def test_another_routers_hints_replace_each_other():
    load = Load()
    for _ in range(2):
        load.take_hint("other", 3, [(1, 1000, True), (2, 500, True)], now=0)
        assert (load.requests, load.queued_tokens(0, 0)) == (3, 1500)
    load.take_hint("other", 2, [(2, 500, True)], now=0)
    assert (load.requests, load.queued_tokens(0, 0), load.own_prefills()) == (2, 500, [])
    load.take_hint("other", 0, [], now=0)
    assert (load.requests, load.queued_tokens(0, 0)) == (0, 0)
