"""The scheduler, driven with a pretend device whose pages record what was written to them."""

import collections
import os
import pickle
import subprocess
import sys
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atom_jax import scheduler
from atom_jax.requests import Request
from atom_jax.scheduler import SchedulerConfig


def next_token(context):
    """A pretend model: any wrong token in the context changes its answer."""
    return zlib.crc32(bytes(context)) % 7


def alone(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


class Device:
    def __init__(self, page_size):
        self.size, self.cells, self.tables, self.last = page_size, {}, {}, {}
        self.writes = collections.Counter()  # tokens, by page

    def cell(self, slot, position):
        return self.tables[slot][position // self.size], position % self.size

    def run(self, plan):
        self.tables |= {admission.slot: list(admission.pages) for admission in plan.admitted}
        slots, starts = plan.slots.tolist(), plan.starts.tolist()
        inputs = [(self.last[slot],) for slot in slots[: plan.num_decodes]]
        inputs += [chunk.tokens for chunk in plan.chunks]
        assert plan.counts.tolist() == [len(tokens) for tokens in inputs]
        written = set()
        for slot, start, page, tokens in zip(slots, starts, plan.new_pages, inputs, strict=True):
            if page >= 0:
                self.tables[slot].append(int(page))
            for position, token in enumerate(tokens, start):
                assert self.cell(slot, position) not in written
                written.add(self.cell(slot, position))
                self.cells[self.cell(slot, position)] = token
        self.writes.update(page for page, _ in written)
        for slot, end in zip(slots, plan.starts + plan.counts, strict=True):
            self.last[slot] = next_token([self.cells[self.cell(slot, at)] for at in range(end)])
        return [self.last[slot] for slot in slots]


def check_pages(state):
    """Each page is free, private to one sequence, shared by a counted number, or evictable."""
    pool = state.pool
    lists = [(tuple(seat.pages)[::-1], seat.borrowed) for seat in state.seats if seat]
    loans = collections.Counter(pages[:borrowed] for pages, borrowed in lists if borrowed)
    assert loans == dict(pool.loans.items())
    holders = [*loans, *(pages[borrowed:] for pages, borrowed in lists)]
    held = collections.Counter(page for pages in holders for page in pages)
    evictable, page = [], pool.lru[-1][1]
    while page != -1:
        assert pool.lru[pool.lru[page][1]][0] == page
        evictable.append(page)
        page = pool.lru[page][1]
    free = [*pool.free, *range(pool.untouched, pool.size)]
    assert sorted([*free, *evictable, *held]) == list(range(pool.size))
    assert pool.available == len(free) + len(evictable)
    assert all(count == 1 + pool.sharers.get(page, 0) for page, count in held.items())
    assert not any(pool.sharers.get(page) for page in [*free, *evictable])
    assert {*evictable, *(page for page in held if held[page] > 1)} <= set(pool.hash_of.keys())
    assert not any(page in pool.hash_of for page in free)
    assert {page: digest for digest, page in pool.page_of.items()} == dict(pool.hash_of.items())


class Driver:
    """Commits each plan `ahead` steps after it was made, divided as for a pipeline of `stages`."""

    def __init__(self, ahead=1, stages=1, **config):
        self.stages = stages
        self.state = scheduler.new_state(SchedulerConfig(**config))
        self.device, self.ahead = Device(self.state.config.page_size), ahead
        self.in_flight, self.plans = collections.deque(), []
        self.tokens, self.reasons = collections.defaultdict(list), {}
        self.kinds, self.owners = {}, {}  # by slot, and by page

    def add(self, prompt, max_tokens, **fields):
        request = Request(self.state.last_id + 1, tuple(prompt), max_tokens, **fields)
        self.state = scheduler.add(self.state, request)
        return request

    def take(self, state, events):
        self.state = state
        for request_id, token in zip(events.request_ids, events.tokens, strict=True):
            assert request_id not in self.reasons
            self.tokens[request_id].append(token)
        assert not self.reasons.keys() & dict(events.finished).keys()
        self.reasons |= events.finished
        check_pages(state)

    def step(self, max_tokens=None):
        self.state, plan = scheduler.schedule(self.state, max_tokens)
        assert max_tokens is None or plan.num_tokens <= max(max_tokens, plan.num_decodes)
        check_pages(self.state)
        assert plan.num_tokens <= self.state.config.max_num_batched_tokens
        batches = scheduler.divide(plan, self.stages) if plan.num_rows else [plan]
        assert all((batch.counts > 0).all() for batch in batches)
        assert sum(batch.num_tokens for batch in batches) == plan.num_tokens
        self.plans += batches
        self.check_owners(plan)
        self.in_flight.append([(batch, self.device.run(batch)) for batch in batches])
        for results in self.in_flight.popleft() if len(self.in_flight) > self.ahead else ():
            self.take(*scheduler.commit(self.state, *results))

    def check_owners(self, plan):
        """A cached page was written under the same salt, by a sequence admitted in this epoch."""
        for slot, request, _, pages, cached in plan.admitted:
            self.kinds[slot] = kind = self.state.epoch, request.cache_salt
            borrowed = cached // self.device.size
            assert all(self.owners[page] == kind for page in pages[:borrowed])
            self.owners |= dict.fromkeys(pages[borrowed:], kind)
        self.owners |= {
            page: self.kinds[slot] for slot, page in zip(plan.slots, plan.new_pages, strict=True)
        }

    def new_epoch(self, recompute):
        while self.in_flight:
            for results in self.in_flight.popleft():
                self.take(*scheduler.commit(self.state, *results))
        self.state = scheduler.new_epoch(self.state, recompute)
        check_pages(self.state)

    def drain(self):
        for _ in range(5000):
            if self.state.idle:
                assert self.state.pool.available == self.state.pool.size
                return self
            self.step()
        pytest.fail("Some request never ends.")

    @property
    def cached(self):
        return [admission.num_cached_tokens for plan in self.plans for admission in plan.admitted]


def shortest_first(request):
    return request.max_tokens


@st.composite
def scenarios(draw):
    size, chunked = draw(st.integers(1, 5)), draw(st.booleans())
    config = {
        "ahead": draw(st.integers(0, 2)),
        "stages": draw(st.sampled_from([1, 1, 2, 3])),
        "page_size": size,
        "num_pages": -(-31 // size) + draw(st.sampled_from([0, 1, 3, 8, 60])),
        "max_num_seqs": draw(st.integers(1, 6)),
        "max_num_batched_tokens": draw(st.integers(1 if chunked else 31, 50)),
        "enable_chunked_prefill": chunked,
        "enable_prefix_caching": draw(st.sampled_from([True, True, False])),
        "policy": draw(st.sampled_from([*scheduler.POLICIES.values(), shortest_first])),
    }
    rng = draw(st.randoms(use_true_random=True))
    actions = rng.choices(["add", "step", "abort", "epoch"], [8, 12, 2, 1], k=rng.randint(5, 40))
    return config, actions, rng


@settings(max_examples=300)
@given(scenarios())
def test_any_traffic_gives_each_request_its_own_tokens_and_leaks_no_page(scenario):
    config, actions, rng = scenario
    driver, requests, history = Driver(**config), [], []
    texts = [[rng.randrange(7) for _ in range(16)] for _ in range(2)]
    for action in actions:
        history.append((driver.state, pickle.dumps(driver.state)))
        if action == "add":
            prompt = rng.choice(texts)[: rng.randint(1, 16)]
            stops = frozenset(rng.sample(range(7), rng.choice([0, 0, 1])))
            fields = {"stop_token_ids": stops, "scores_prompt": rng.random() < 0.2}
            fields |= {"priority": rng.randrange(3), "cache_salt": rng.choice([b"", b"", b"x"])}
            requests.append(driver.add(prompt, rng.randint(0, 16), **fields))
            texts.append(prompt + alone(requests[-1]))  # later prompts reuse generated pages
        elif action == "abort" and requests:
            driver.take(*scheduler.finish(driver.state, rng.choice(requests).id, "abort"))
        elif action == "epoch":
            driver.new_epoch(recompute=rng.random() < 0.5)
        else:
            driver.step(rng.choice([None, None, 1, 5]))
    driver.drain()

    chunks = [chunk for plan in driver.plans for chunk in plan.chunks]
    for request in requests:
        tokens, expected = driver.tokens[request.id], alone(request)
        if driver.reasons[request.id] == "abort":
            assert tokens == expected[: len(tokens)]
            continue
        stopped = bool(expected) and expected[-1] in request.stop_token_ids
        assert (tokens, driver.reasons[request.id]) == (expected, "stop" if stopped else "length")
        own = [chunk for chunk in chunks if chunk.request.id == request.id]
        scored = {at: token for c in own for at, token in enumerate(c.targets, c.start + 1)}
        assert scored == (dict(enumerate(request.prompt[1:], 1)) if request.scores_prompt else {})
    for state, snapshot in history:
        assert state == pickle.loads(snapshot)


def test_an_old_state_can_be_replayed():
    driver = Driver(num_pages=20, page_size=4)
    driver.add(range(9), 8)
    driver.step()
    kept = driver.state
    first = scheduler.schedule(kept)[0]
    driver.drain()
    assert scheduler.schedule(kept)[0] == first != kept
    with pytest.raises(ValueError, match="read-only"):
        kept.lengths.scheduled[0] = 0


def test_processes_agree_on_every_plan():
    script = """
from test_scheduler import Driver
driver = Driver(num_pages=14, page_size=2, max_num_seqs=4, max_num_batched_tokens=9)
for i in range(30):
    driver.add([1, 2, i % 3, i % 5, 4, 4, 1][: 3 + i % 5], 12)
print([(p.slots, p.new_pages, [a.pages for a in p.admitted]) for p in driver.drain().plans])
"""
    where = {"cwd": os.path.dirname(__file__), "text": True}
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, **where
        )
        for seed in "12"
    )
    assert first == second
    assert len(first) > 1000


def test_prefill_is_chunked_and_mixed_with_decodes():
    driver = Driver(num_pages=20, max_num_batched_tokens=10)
    driver.add([1, 2], 9)
    driver.add(range(30), 1)
    steps = [plan.counts.tolist() for plan in driver.drain().plans]
    assert steps[:5] == [[2, 8], [1, 9], [1, 9], [1, 4], [1]]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(("length", "cached"), [(100, 96), (32, 16)])
def test_the_same_prompt_twice(together, length, cached):
    driver = Driver(num_pages=20)
    driver.add(range(length), 3)
    if not together:
        driver.drain()
    driver.add(range(length), 3)
    assert driver.drain().cached == [0, cached]
    assert driver.tokens[0] == driver.tokens[1]
    first, second = (admission.pages for plan in driver.plans for admission in plan.admitted)
    whole = first[: length // 16]
    assert [page for page in second if page in whole] == list(whole[: cached // 16])
    assert {driver.device.writes[page] for page in whole} == {16}


@pytest.mark.parametrize("max_tokens", [32, 64, 99])
def test_long_outputs_survive_preemption(max_tokens):
    driver = Driver(num_pages=max_tokens // 4 + 6, page_size=4)
    requests = [driver.add([i, i], max_tokens) for i in range(3)]
    assert any(plan.preempted for plan in driver.drain().plans)
    driver.add([*requests[2].prompt, *alone(requests[2])], 1)
    assert driver.drain().cached[-1] == (max_tokens + 1) // 4 * 4
    assert [driver.tokens[request.id] for request in requests] == [alone(r) for r in requests]


def test_generated_pages_are_cached():
    driver = Driver(num_pages=20, page_size=4)
    request = driver.add([1, 2, 3], 10)
    driver.drain().add([*request.prompt, *alone(request), 5], 1)
    assert driver.drain().cached == [0, 12]


def test_eviction_takes_the_least_recently_used_tail_first():
    driver = Driver(num_pages=6, page_size=2)
    old, recent = [1, 1, 1, 1, 0], [2, 2, 2, 2, 0]
    for prompt in (recent, old, recent, [3, 3, 3, 3, 0]):
        driver.add(prompt, 1)
        driver.drain()
    for prompt, cached in ((recent, 4), (old, 2)):
        state = scheduler.add(driver.state, Request(9, tuple(prompt), 1))
        assert scheduler.schedule(state)[1].admitted[0].num_cached_tokens == cached


def test_the_latest_arrival_is_preempted_and_resumes_first():
    driver = Driver(num_pages=8, page_size=2, max_num_seqs=2)
    requests = [driver.add([i, i], 12) for i in range(3)]
    plans = driver.drain().plans
    assert next(plan.preempted for plan in plans if plan.preempted) == (1,)
    assert [a.request.id for plan in plans for a in plan.admitted][:3] == [0, 1, 1]
    assert [driver.tokens[request.id] for request in requests] == [alone(r) for r in requests]


def test_the_policy_orders_admission():
    driver = Driver(num_pages=9, max_num_seqs=1, policy=shortest_first)
    for max_tokens in (5, 2, 9, 2, 1):
        driver.add([1], max_tokens)
    assert list(driver.drain().reasons) == [4, 1, 3, 0, 2]


def test_the_longest_cached_prefix_goes_first():
    policy = scheduler.POLICIES["longest-cached-prefix"]
    driver = Driver(num_pages=40, page_size=2, max_num_seqs=1, policy=policy)
    for prompt in ([1] * 9, [2] * 9, [1] * 4 + [3] * 5, [2] * 7, [1] * 7):
        driver.add(prompt, 1)
    assert list(driver.drain().reasons) == [0, 4, 2, 1, 3]


def test_what_could_never_run_is_refused():
    driver = Driver(num_pages=2, max_num_batched_tokens=20, enable_chunked_prefill=False)
    with pytest.raises(ValueError, match="39 tokens, but the pool holds 32"):
        driver.add(range(10), 30)
    with pytest.raises(ValueError, match="a step takes 20"):
        driver.add(range(25), 1)
    request = driver.add([1], 1)
    with pytest.raises(ValueError, match="must increase"):
        scheduler.add(driver.state, request)
