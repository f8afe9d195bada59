from hypothesis import given, settings
from hypothesis import strategies as st

from corral_worker.engine.page_pool import Block, Evicted, PagePool
from corral_worker.engine.request import Chunk, HostKV, Image, Request, SampledToken
from corral_worker.engine.scheduler import Scheduler
from corral_worker.kernels import PAGE_SIZE

POOL_PAGES = 5


def slots_of(pages, count):
    return [(pages[at // PAGE_SIZE], at % PAGE_SIZE) for at in range(count)]


def prefixes_of(request, count):
    """Each token that the model makes here is its own position."""
    tokens = (request.prompt + list(range(len(request.prompt), count)))[:count]
    return [tokens[: at + 1] for at in range(count)]


def chunks_of(plan):
    """Its decodes as chunks too."""
    decodes, chunks = plan.decodes, []
    for request, row, at, page in zip(decodes.requests, decodes.rows, decodes.positions, decodes.pages, strict=True):
        assert (row, page) == (request.row, request.pages[at // PAGE_SIZE])
        chunks.append(Chunk(request, [at], at, request.pages, samples=True))
    return chunks + plan.chunks


def run_on_paper(chunks, cache):
    """Stand in for the model: a slot holds all the tokens up to its own, as keys depend on them all."""
    for chunk in chunks:
        prefixes = prefixes_of(chunk.request, chunk.start + len(chunk.tokens))
        assert chunk.tokens == prefixes[-1][chunk.start :]
        slots = slots_of(chunk.pages, len(prefixes))
        if not chunk.hidden_state:
            cache.update(zip(slots[chunk.start :], prefixes[chunk.start :], strict=True))
        assert [cache[slot] for slot in slots] == prefixes
    return [SampledToken(chunk.start + len(chunk.tokens)) for chunk in chunks if chunk.samples]


def copy_on_paper(copy, cache):
    slots = slots_of(copy.pages, copy.host_kv.tokens)
    if (start := copy.restore_from) is None:
        copy.host_kv.kv = [cache[slot] for slot in slots]
    else:
        cache.update(zip(slots[start:], copy.host_kv.kv[start:], strict=True))


def follow(hashes, events):
    for event in events:
        if isinstance(event, Block):
            assert event.hash not in hashes and event.parent in {None, *hashes}
            hashes.add(event.hash)
        elif isinstance(event, Evicted):
            hashes.remove(event.hash)
        else:
            hashes.clear()
    return hashes


def finish(scheduler, *prompts):
    requests = [Request("r", prompt, 1) for prompt in prompts]
    for request in requests:
        scheduler.add(request)
    while plan := scheduler.schedule():
        scheduler.commit(plan, [SampledToken(0) for _ in plan.sampled])
    return [request.cached_tokens for request in requests]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    # A prompt length, an output length, the step it arrives in, and the step it is aborted in.
    plans=st.lists(
        st.tuples(st.integers(1, 40), st.integers(1, 40), st.integers(0, 20), st.none() | st.integers(0, 60)),
        max_size=8,
    ),
    max_running=st.integers(1, 6),
    step_tokens=st.integers(1, 64),
    # Where each prompt parts from the others, and the steps in which the cache is flushed.
    forks=st.lists(st.integers(0, 60), min_size=8, max_size=8),
    flushes=st.sets(st.integers(0, 60), max_size=2),
    imported=st.booleans(),
    shortages=st.sets(st.integers(0, 60), max_size=3),
    overlaps=st.booleans(),
    copy_steps=st.integers(1, 4),
)
def test_every_request_ends_and_no_page_leaks(
    plans, max_running, step_tokens, forks, flushes, imported, shortages, overlaps, copy_steps
):
    pool = PagePool(POOL_PAGES)
    scheduler = Scheduler(pool, max_running, step_tokens)
    requests = {
        Request(str(i), [99 + i if at == forks[i] else at for at in range(plan[0])], plan[1]): plan[2:]
        for i, plan in enumerate(plans)
    }
    for request in requests if imported else ():
        request.host_kv = HostKV(request.length, prefixes_of(request, request.length), "a hidden state")
        request.remote_prefill = True
    aborted, cache, announced, copies, steps = set(), {}, set(), [], []

    step = 0
    while step <= 20 or not scheduler.idle:
        assert step < 5000, "no progress"
        for request, (arrival, _) in requests.items():
            if arrival == step:
                scheduler.add(request)
        plan = scheduler.schedule()
        chunks = chunks_of(plan) if plan else []
        assert len({request.row for request in scheduler.running}) == len(scheduler.running)
        copies += [(step + copy_steps, copy) for copy in scheduler.take_copies()]
        assert chunks or copies or steps or scheduler.idle
        assert len(chunks) <= max_running
        assert sum(len(chunk.tokens) for chunk in chunks) <= step_tokens
        for request, (arrival, abort) in requests.items():
            if abort == step >= arrival:  # in the middle of the step
                scheduler.remove(request)
                aborted.add(request)
        if step in flushes:
            pool.flush()
        steps += [(step + overlaps, plan, run_on_paper(chunks, cache))] if plan else []
        is_shed = plan and step in shortages and scheduler.budget > 1 and steps.pop()
        while steps and steps[0][0] <= step:
            assert not aborted & {update.request for update in scheduler.commit(*steps.pop(0)[1:])}
        assert not (is_shed and scheduler.shed(plan))
        while copies and copies[0][0] <= step:
            copy_on_paper(copy := copies.pop(0)[1], cache)
            scheduler.finish_copy(copy)

        held = [page for holder in [*requests, *(copy for _, copy in copies)] for page in holder.pages]
        assert len(set(held)) == pool.used
        assert set(held) <= set(range(POOL_PAGES))
        announced = follow(announced, pool.take_events())
        step += 1

    for request in requests.keys() - aborted:
        assert request.output == [len(request.prompt) + at for at in range(request.max_new_tokens)]
        assert not (imported and request.computed_prompt_tokens)
    everything = []
    assert pool.grow(everything, POOL_PAGES * PAGE_SIZE)
    assert sorted(everything) == list(range(POOL_PAGES))
    assert follow(announced, pool.take_events()) == set()


def test_a_long_prompt_does_not_stall_a_decode():
    scheduler = Scheduler(PagePool(20), max_running=4, step_tokens=10)
    short, long = Request("short", [1], 5), Request("long", [1] * 100, 5)
    scheduler.add(short)
    scheduler.add(long)
    for _ in range(5):
        plan = scheduler.schedule()
        assert [(chunk.request, len(chunk.tokens)) for chunk in chunks_of(plan)] == [(short, 1), (long, 9)]
        scheduler.commit(plan, [SampledToken(7)])


def test_released_pages_are_used_before_fresh_ones():
    pool, first, second = PagePool(1000), [], []
    pool.grow(first, 3 * PAGE_SIZE)
    pool.release(first)
    pool.grow(second, 4 * PAGE_SIZE)
    assert sorted(second) == [0, 1, 2, 3]


def test_a_prefix_is_computed_once_even_for_requests_that_come_together():
    scheduler = Scheduler(PagePool(20), max_running=4, step_tokens=500)
    assert finish(scheduler, [1] * 40, [1] * 40, [1] * 20 + [2] * 20, [2] + [1] * 39) == [0, 32, 16, 0]
    assert finish(scheduler, [1] * 32, [1] * 33) == [16, 32], "the last token is always computed"


def test_blocks_differ_from_the_page_in_which_another_image_begins():
    def hashes(*images):
        return [block.hash for block in Request("r", [3] * 65, 1, images=images).blocks()]

    red = hashes(Image(b"red", [30]))
    assert red == hashes(Image(b"red", [30]))
    for other in (hashes(), hashes(Image(b"blue", [30])), hashes(Image(b"red", [31]))):
        assert [a == b for a, b in zip(red, other, strict=True)] == [True, False, False, False]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    scheduler = Scheduler(PagePool(6), max_running=1, step_tokens=500)
    old, new = [1] * 33, [2] * 33
    assert finish(scheduler, new, old, new, [3] * 33) == [0, 0, 32, 0]
    assert [scheduler.uncached_tokens(Request("r", prompt, 1)) for prompt in (old, new)] == [17, 1]


def test_restores_count_against_the_steps_budget():
    scheduler = Scheduler(PagePool(100), max_running=9, step_tokens=100)
    for token in range(5):
        scheduler.add(Request("r", [token] * 60, 5, remote_prefill=True, host_kv=HostKV(60)))
    assert (scheduler.schedule(), len(scheduler.take_copies())) == (None, 2)


def test_a_restore_leaves_the_running_requests_a_page_to_go_on_with():
    scheduler = Scheduler(PagePool(5), max_running=4, step_tokens=100)
    scheduler.add(running := Request("running", [1] * 16, 10))
    scheduler.add(Request("restored", [2] * 64, 1, remote_prefill=True, host_kv=HostKV(64)))
    while not running.has_ended:
        plan = scheduler.schedule()
        assert plan and plan.sampled == [running]
        scheduler.commit(plan, [SampledToken(7)])
