from hypothesis import given, settings
from hypothesis import strategies as st

from corral_worker.cache.pages import PAGE_SIZE, PagePool
from corral_worker.scheduler.request import Request
from corral_worker.scheduler.scheduler import Scheduler

POOL_PAGES = 5


def run_on_paper(chunks, cache):
    """Stand in for the model: store each token in its slot, and check the context that it would read."""
    for chunk in chunks:
        end = chunk.start + len(chunk.tokens)
        slots = [(chunk.pages[at // PAGE_SIZE], at % PAGE_SIZE) for at in range(end)]
        owned = [(chunk.request.id, token) for token in chunk.tokens]
        cache.update(zip(slots[chunk.start :], owned, strict=True))
        tokens = (chunk.request.prompt + chunk.request.output)[:end]
        assert [cache[slot] for slot in slots] == [(chunk.request.id, token) for token in tokens]
    return {chunk.request: chunk.request.length for chunk in chunks if chunk.samples}


@settings(max_examples=200, deadline=None)
@given(
    # A prompt length, an output length, the step it arrives in, and the step it is aborted in.
    plans=st.lists(
        st.tuples(st.integers(1, 40), st.integers(1, 40), st.integers(0, 20), st.none() | st.integers(0, 60)),
        max_size=8,
    ),
    max_running=st.integers(1, 6),
    step_tokens=st.integers(1, 64),
)
def test_every_request_ends_and_no_page_leaks(plans, max_running, step_tokens):
    pool = PagePool(POOL_PAGES)
    scheduler = Scheduler(pool, max_running, step_tokens)
    requests = {Request(str(i), list(range(plan[0])), plan[1]): plan[2:] for i, plan in enumerate(plans)}
    aborted, cache = set(), {}

    step = 0
    while step <= 20 or not scheduler.idle:
        assert step < 5000, "no progress"
        for request, (arrival, _) in requests.items():
            if arrival == step:
                scheduler.add(request)
        chunks = scheduler.schedule()
        assert chunks or scheduler.idle
        assert len(chunks) <= max_running
        assert sum(len(chunk.tokens) for chunk in chunks) <= step_tokens
        for request, (arrival, abort) in requests.items():
            if abort == step >= arrival:  # in the middle of the step
                scheduler.remove(request)
                aborted.add(request)
        updates = scheduler.commit(chunks, run_on_paper(chunks, cache))
        assert not aborted & {update.request for update in updates}

        held = [page for request in requests for page in request.pages]
        assert len(held) == len(set(held)) == pool.used
        assert set(held) <= set(range(POOL_PAGES))
        step += 1

    for request in requests.keys() - aborted:
        assert request.prompt + request.output == list(range(len(request.prompt) + request.max_new_tokens))
    everything = []
    assert pool.grow(everything, POOL_PAGES * PAGE_SIZE)
    assert sorted(everything) == list(range(POOL_PAGES))


def test_a_long_prompt_does_not_stall_a_decode():
    scheduler = Scheduler(PagePool(20), max_running=4, step_tokens=10)
    short, long = Request("short", [1], 5), Request("long", [1] * 100, 5)
    scheduler.add(short)
    scheduler.add(long)
    for _ in range(5):
        chunks = scheduler.schedule()
        assert [(chunk.request, len(chunk.tokens)) for chunk in chunks] == [(short, 1), (long, 9)]
        scheduler.commit(chunks, {short: 7})


def test_released_pages_are_used_before_fresh_ones():
    pool, first, second = PagePool(1000), [], []
    pool.grow(first, 3 * PAGE_SIZE)
    pool.release(first)
    pool.grow(second, 4 * PAGE_SIZE)
    assert sorted(second) == [0, 1, 2, 3]
