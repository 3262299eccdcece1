"""The scheduler, driven with a pretend device whose pages record what was written to them."""

import collections
import itertools
import os
import pickle
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from atom_jax import scheduler
from atom_jax.requests import Request
from atom_jax.scheduler import DraftingConfig, DraftShape, SchedulerConfig, StepSizes


def next_token(seen, position, long_rope=False):
    """A pretend model: any wrong token among those that a group sees changes its answer."""
    return zlib.crc32(repr((seen, position, long_rope)).encode()) % 7


def is_long(length, config):
    return config.rope_switch is not None and length > config.rope_switch


def alone(request, config=None):
    config, tokens = config or SchedulerConfig(num_pages=1), list(request.prompt)
    for _ in range(request.max_tokens):
        seen = [tokens[-(window or len(tokens)) :] for window in config.windows]
        seen += [tokens[:]] * bool(config.state_pages)
        tokens.append(next_token(seen, len(tokens), is_long(len(tokens), config)))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


class Device:
    """It keeps lengths and last tokens, as the real one does. With `rng`, a launch of several steps
    returns fewer tokens than were reserved, and some drafts are rejected."""

    def __init__(self, config, rng=None):
        self.config, self.size, self.rng = config, config.page_size, rng
        self.cells, self.tables, self.last, self.lengths = {}, {}, {}, {}
        self.writes = collections.Counter()  # tokens, by page

    def cell(self, group, slot, position):
        return self.tables[group, slot, position // self.size], position % self.size

    def recur(self, slot, start, tokens, long_rope, written):
        """A pretend state is all the tokens so far. Each of its pages holds it, in every cell."""
        group, offsets = len(self.config.windows), range(self.size)
        for index in range(self.config.state_pages):
            cells = [(self.tables[group, slot, index], offset) for offset in offsets]
            before = self.cells[cells[0]][0] if start else []
            if start:
                assert [self.cells[cell] for cell in cells] == [(before, (index, long_rope))] * len(
                    cells
                )
            assert len(before) == start
            assert written.isdisjoint(cells)
            written.update(cells)
            self.cells |= dict.fromkeys(cells, ([*before, *tokens], (index, long_rope)))
        return [*before, *tokens]

    def forward(self, rows):
        """Each row is a slot, its first position, its tokens, and how many its sequence has."""
        written, groups = set(), range(len(self.config.windows))
        for (slot, start, tokens, known), group in itertools.product(rows, groups):
            self.lengths[slot] = start + len(tokens)
            for position, token in enumerate(tokens, start):
                cell = self.cell(group, slot, position)
                assert cell not in written
                written.add(cell)
                self.cells[cell] = token, (group, position, is_long(known, self.config))
        self.writes.update(page for page, _ in written)
        states = {
            slot: [self.recur(slot, start, tokens, is_long(known, self.config), written)]
            for slot, start, tokens, known in (rows if self.config.state_pages else ())
        }
        for slot, start, _, known in rows:
            end, long_rope, seen = self.lengths[slot], is_long(known, self.config), []
            for group, window in enumerate(self.config.windows):
                read = range(max(start + 1 - (window or end), 0), end)  # by any of its queries
                cells = [self.cells[self.cell(group, slot, position)] for position in read]
                assert [label for _, label in cells] == [(group, at, long_rope) for at in read]
                seen.append([token for token, _ in cells][-(window or end) :])
            self.last[slot] = next_token(seen + states.get(slot, []), end, long_rope)

    def decode(self, slot):
        return slot, self.lengths[slot], [self.last[slot]], self.lengths[slot] + 1

    def run(self, plan):
        for group, slot, first, pages in plan.new_pages:
            self.tables |= {(group, slot, at): page for at, page in enumerate(pages, first)}
        for copy, offset in itertools.product(plan.copies, range(self.size)):
            values = [self.cells[page, offset] for page in copy.sources]
            self.cells |= {(page, offset): v for page, v in zip(copy.targets, values, strict=True)}
        slots, counts = plan.slots.tolist(), plan.reserved.copy()
        if self.rng and plan.width > 1:
            counts[:] = [self.rng.randint(1, most) for most in counts]
        tokens = np.zeros((plan.num_rows, plan.width), int)
        for step in range(plan.width):
            rows = [
                self.decode(slots[row]) for row in range(plan.num_decodes) if step < counts[row]
            ]
            self.forward(rows + [(c.slot, c.start, c.tokens, c.known) for c in plan.chunks])
            tokens[:, step] = [self.last[slot] for slot in slots]
        for slot, rejected in zip(slots, plan.counts - counts, strict=True) if plan.drafts else ():
            positions = range(self.lengths[slot], self.lengths[slot] + rejected)
            for group, position in itertools.product(range(len(self.config.windows)), positions):
                self.cells[self.cell(group, slot, position)] = None, "a rejected draft"
        return tokens, counts


def check_pages(state):
    """Each page is free, private to one sequence, shared by a counted number, or evictable."""
    pool = state.pool
    lists = [(held.pages, held.borrowed) for each in state.running if each for held in each.held]
    lists += [(each.state_pages, 0) for each in state.running if each]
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

    def __init__(self, ahead=1, stages=1, rng=None, **config):
        self.stages, self.config = stages, SchedulerConfig(**config)
        self.state = scheduler.new_state(self.config)
        self.device, self.ahead = Device(self.config, rng), ahead
        self.in_flight, self.plans = collections.deque(), []
        self.tokens, self.reasons = collections.defaultdict(list), {}
        self.kinds, self.owners = {}, {}  # by slot, and by page

    def add(self, prompt, max_tokens, **fields):
        request = Request(self.state.last_id + 1, tuple(prompt), max_tokens, **fields)
        self.state = scheduler.add(self.state, request)
        return request

    def take(self, state, events):
        self.state = state
        for request_id, tokens in zip(events.request_ids, events.tokens, strict=True):
            assert request_id not in self.reasons
            self.tokens[request_id] += tokens
        assert not self.reasons.keys() & events.finished.keys()
        self.reasons |= events.finished
        check_pages(state)

    def step(self, max_tokens=None):
        self.state, plan = scheduler.schedule(self.state, max_tokens)
        assert not (max_tokens and plan.chunks) or plan.num_tokens <= max_tokens
        check_pages(self.state)
        assert plan.num_tokens <= self.config.max_num_batched_tokens
        batches = scheduler.divide(plan, self.stages) if plan.num_rows else [plan]
        assert all((batch.counts > 0).all() for batch in batches)
        assert sum(batch.num_tokens for batch in batches) == plan.num_tokens
        self.plans += batches
        self.check_owners(plan)
        self.in_flight.append([(batch, *self.device.run(batch)) for batch in batches])
        for results in self.in_flight.popleft() if len(self.in_flight) > self.ahead else ():
            self.take(*scheduler.commit(self.state, *results))

    def check_owners(self, plan):
        """A cached page was written under the same salt, by a sequence admitted in this epoch."""
        cached = {each.slot: each.num_cached_tokens // self.device.size for each in plan.admitted}
        for admission in plan.admitted:
            self.kinds[admission.slot] = self.state.epoch, admission.request.cache_salt
        for group, slot, first, pages in plan.new_pages:
            borrowed = max(cached.get(slot, 0) - first, 0) * (group < len(self.config.windows))
            assert all(self.owners[page] == self.kinds[slot] for page in pages[:borrowed])
            self.owners |= dict.fromkeys(pages[borrowed:], self.kinds[slot])

    def new_epoch(self, recompute):
        while self.in_flight:
            for results in self.in_flight.popleft():
                self.take(*scheduler.commit(self.state, *results))
        self.state = scheduler.new_epoch(self.state, recompute)
        check_pages(self.state)

    def drain(self):
        for _ in range(1500):
            if self.state.idle:
                assert self.state.pool.available == self.state.pool.size
                assert self.state.demand == 0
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
    rng = draw(st.randoms(use_true_random=True))
    chunked = draw(st.sampled_from([True, True, False]))
    config = {
        "page_size": rng.randint(1, 5),
        "windows": rng.choice([(None,), (None,), (1,), (4,), (None, 3, 3), (None, None, 2, 7)]),
        "state_pages": rng.choice([0, 0, 1, 3]),
        "num_scheduler_steps": (steps := rng.choice([1, 1, 2, 4])),
        "multi_step_rows": 2 if steps == 2 else None,
        "rope_switch": rng.choice([None, None, 6, 13]),
        "max_num_seqs": rng.randint(1, 6),
        "max_num_batched_tokens": rng.randint(1 if chunked else 31, 50),
        "enable_chunked_prefill": chunked,
        "enable_prefix_caching": rng.choice([True, True, False]),
        "policy": rng.choice([*scheduler.POLICIES.values(), shortest_first]),
        "step_sizes": rng.choice([None, StepSizes((1, 6, 12, 50), 3, 12)]) if chunked else None,
    }
    least = SchedulerConfig(num_pages=1, **config).num_pages_for(31)
    config |= {"num_pages": least + rng.choice([0, 1, 3, 8, 60]), "rng": rng.choice([None, rng])}
    config |= {"ahead": rng.randint(0, 2), "stages": rng.choice([1, 1, 2, 3])}
    if config["stages"] == 1 and rng.random() < 0.5:
        most = config["max_num_batched_tokens"]
        shapes = tuple(DraftShape(min(n, most), 6, k, 1 + n / 20) for n, k in [(5, 1), (24, 3)])
        config["drafting"] = DraftingConfig(
            3, shapes, (6,), (1,), 0, 0, may_drop=rng.random() < 0.5
        )
        sizes = {
            name: value for name, value in config.items() if name not in ("rng", "ahead", "stages")
        }
        config["num_pages"] += SchedulerConfig(**sizes).num_pages_for(31) - least
    actions = rng.choices(["add", "step", "abort", "epoch"], [8, 12, 2, 1], k=rng.randint(5, 40))
    return config, actions, rng


@settings(max_examples=250, phases=[Phase.generate])  # shrinking a livelock takes minutes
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
            fields |= {"scores_from": rng.choice([0, rng.randrange(len(prompt))])}
            fields |= {"priority": rng.randrange(3), "cache_salt": rng.choice([b"", b"", b"x"])}
            fields |= {"single_step": rng.random() < 0.1, "reorderable": rng.random() < 0.9}
            requests.append(driver.add(prompt, rng.randint(0, 16), **fields))
            # Later prompts reuse generated pages.
            texts.append(prompt + alone(requests[-1], driver.config))
        elif action == "abort" and requests:
            driver.take(*scheduler.finish(driver.state, rng.choice(requests).id, "abort"))
        elif action == "epoch":
            driver.new_epoch(recompute=rng.random() < 0.5)
        else:
            driver.step(rng.choice([None, None, 1, 5]))
    driver.drain()

    chunks = [chunk for plan in driver.plans for chunk in plan.chunks]
    for request in requests:
        tokens, expected = driver.tokens[request.id], alone(request, driver.config)
        if driver.reasons[request.id] == "abort":
            assert tokens == expected[: len(tokens)]
            continue
        stopped = bool(expected) and expected[-1] in request.stop_token_ids
        assert (tokens, driver.reasons[request.id]) == (expected, "stop" if stopped else "length")
        own = [chunk for chunk in chunks if chunk.request.id == request.id]
        scored = {at: token for c in own for at, token in enumerate(c.targets, c.start + 1)}
        whole = dict(enumerate(request.prompt[1:], 1)) if request.scores_prompt else {}
        wanted = {at: token for at, token in whole.items() if at > request.scores_from}
        assert wanted.items() <= scored.items() <= whole.items()
    for state, snapshot in history:
        assert state == pickle.loads(snapshot)


def computed_tokens(driver):
    return sum(len(chunk.tokens) for plan in driver.plans for chunk in plan.chunks)


def test_samples_of_one_prompt_wait_for_its_recurrent_state():
    driver = Driver(num_pages=99, page_size=4, state_pages=3)
    for _ in range(4):
        driver.add(range(22), 2)
    assert driver.drain().cached == [0, 20, 20, 20]
    assert computed_tokens(driver) == 22 + 3 * 2


def test_a_state_is_kept_where_a_second_prompt_parts_from_the_first():
    driver = Driver(num_pages=99, page_size=4, state_pages=3)
    for ending in range(4):
        driver.add([*range(17), *[ending] * 9], 2)
    assert driver.drain().cached == [0, 0, 16, 16]


def test_prompts_that_stop_for_their_states_still_share_a_step():
    driver = Driver(num_pages=99, page_size=4, state_pages=3)
    for first in range(4):
        driver.add([first] * 10, 1)
    steps = [plan.counts.tolist() for plan in driver.drain().plans if plan.num_rows]
    assert steps == [[8] * 4, [2] * 4]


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


@pytest.mark.slow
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


def test_a_windowed_sequence_runs_far_past_what_the_pool_holds():
    driver = Driver(num_pages=5, page_size=4, windows=(9,), max_num_batched_tokens=64)
    request = driver.add([i % 7 for i in range(200)], 300)
    assert driver.drain().tokens[0] == alone(request, driver.config)
    assert not any(plan.preempted for plan in driver.plans)


def test_a_prefix_hit_needs_only_the_last_window_of_a_windowed_group():
    prompt = [i % 7 for i in range(41)]
    driver = Driver(num_pages=8, page_size=4, windows=(None, 5), max_num_batched_tokens=4)
    request = driver.add(prompt, 8)
    driver.drain()  # the windowed group's first pages have been evicted by now
    for tokens in (prompt + alone(request, driver.config), prompt[:9]):
        later = driver.add(tokens, 1)
        assert driver.drain().tokens[later.id] == alone(later, driver.config)
    assert driver.cached == [0, 48, 0]


@pytest.mark.parametrize("rows", [1, 100])
def test_several_steps_a_launch_at_any_batch_size(rows):
    driver = Driver(num_pages=400, num_scheduler_steps=4, max_num_seqs=rows)
    requests = [driver.add([i % 7, i // 7], 14 - i % 2) for i in range(2 * rows)]
    plans = [plan for plan in driver.drain().plans if plan.num_rows]
    assert [(plan.num_rows, plan.steps) for plan in plans[:4]] == [(rows, 1)] + [(rows, 4)] * 3
    assert [driver.tokens[request.id] for request in requests] == [alone(r) for r in requests]


def test_several_steps_a_launch_only_for_few_rows():
    driver = Driver(num_pages=40, num_scheduler_steps=4, multi_step_rows=2)
    requests = [driver.add([first], length) for first, length in enumerate((3, 11, 11))]
    plans = [(plan.num_rows, plan.steps) for plan in driver.drain().plans if plan.num_rows]
    assert plans == [(3, 1)] * 3 + [(2, 4)] * 2
    assert [driver.tokens[request.id] for request in requests] == [alone(r) for r in requests]


def test_commit_gives_back_what_a_launch_did_not_use():
    state = scheduler.new_state(SchedulerConfig(num_pages=9, num_scheduler_steps=4))
    state, plan = scheduler.schedule(scheduler.add(state, Request(0, (1, 2, 3), 20)))
    state, plan = scheduler.schedule(scheduler.commit(state, plan, [4])[0])
    state, events = scheduler.commit(state, plan, [[5, 6, 0, 0]], counts=np.array([2]))
    assert (plan.reserved.tolist(), events.tokens) == ([4], [[5, 6]])
    assert scheduler.schedule(state)[1].starts.tolist() == [5]
