"""The draw against a NumPy sort: XLA, Triton in the interpreter, and Triton on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from scipy import stats
from scipy.special import softmax

from atom_jax import SamplingParams
from atom_jax.kernels.draw import FAILED, DrawParams, triton, xla
from atom_jax.requests import Request
from atom_jax.sampling import metadata
from atom_jax.sampling.draw import logprobs

VOCAB = 61
# So few columns that a small vocabulary has whole sweeps, a remainder, and an overflowing top-k.
NARROW = functools.partial(triton.draw, tiles=triton.Tiles(columns=8, lines=2, warps=1))
RUNS = {
    name: jax.jit(run, static_argnames="num_tokens")
    for name, run in {"xla": xla.draw, "triton": NARROW, "wide": triton.draw}.items()
}
backends = pytest.mark.parametrize(
    "backend", ["xla", "triton", pytest.param("triton", marks=pytest.mark.gpu, id="on-a-gpu")]
)


def numpy_distribution(logits, options):
    """The textbook way, with a sort, and then the ties."""
    probs = softmax(logits.astype(np.float64) / options.temperature)
    kept = np.where(probs < options.min_p * probs.max(), 0, probs)
    order = np.argsort(-logits)
    if 0 < options.top_k < len(logits):
        kept[logits < logits[order[options.top_k - 1]]] = 0
    if options.top_p < 1:
        inside = np.cumsum(kept[order]) - kept[order] < options.top_p * kept.sum()
        kept[logits < logits[order[inside][-1]]] = 0
    return kept / kept.sum()


def rows_of(each):
    records = metadata.blank_metadata(len(each), len(each))
    for row, options in enumerate(each):
        request = Request(row, (0,), 1, sampling=options, key=metadata.request_key(row))
        records[row] = metadata.metadata_of(request, row)
    sent = {name: records[name] for name in DrawParams._fields if name != "position"}
    return DrawParams(**sent, position=np.ones(len(each), np.int32))


def sample(backend, logits, rows, num_tokens=VOCAB):
    logits = np.broadcast_to(logits, (len(rows.position), logits.shape[-1])).astype(np.float32)
    return np.asarray(RUNS[backend](logits, rows, num_tokens=num_tokens))


@backends
@pytest.mark.parametrize("varying", ["key", "position"])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_k": 40, "temperature": 3},
        {"top_p": 0.8, "temperature": 1.5},
        {"top_p": 0.2, "temperature": 4},
        {"min_p": 0.1},
        {"temperature": 2, "min_p": 0.2, "top_k": 9, "top_p": 0.7},
    ],
    ids=str,
)
@pytest.mark.slow
def test_draws_follow_the_distribution(fields, varying, backend):
    count, options = 4000, SamplingParams(**fields)
    # Rounding makes ties, and zeros of both signs.
    logits = np.random.default_rng(0).normal(size=VOCAB).round(1).astype(np.float32)
    rows = rows_of([options] * count)
    if varying == "position":
        rows.key_high[:], rows.key_low[:], rows.position[:] = 1, 2, 1 + np.arange(count)
    counts = np.bincount(sample(backend, logits, rows), minlength=VOCAB)
    expected = numpy_distribution(logits, options) * count
    assert not counts[expected == 0].any()
    assert counts[expected > 12].all()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


filter_options = st.builds(
    SamplingParams,
    temperature=st.floats(0.5, 5),
    top_k=st.integers(-1, VOCAB + 5),
    top_p=st.one_of(st.just(1), st.floats(1e-9, 0.999)),
    min_p=st.one_of(st.sampled_from([0, 1]), st.floats(1e-4, 1)),
)


@settings(max_examples=150)
@given(st.lists(filter_options, min_size=4, max_size=4), st.integers(0, 99), st.floats(-50, 50))
def test_the_reference_keeps_exactly_each_rows_tokens(each, seed, shift):
    logits = (np.random.default_rng(seed).normal(size=(4, VOCAB)) * 2 + shift).astype(np.float32)
    expected = [numpy_distribution(*row) > 0 for row in zip(logits, each, strict=True)]
    np.testing.assert_array_equal(
        np.isfinite(jax.jit(xla.filtered)(logits, rows_of(each))), expected
    )


@pytest.mark.slow
@settings(max_examples=60)
@given(filter_options, st.integers(0, 99), st.floats(-5, 5))
def test_triton_draws_all_that_is_kept_and_nothing_else(options, seed, shift):
    logits = (np.random.default_rng(seed).normal(size=VOCAB) * 0.2 + shift).astype(np.float32)
    expected = numpy_distribution(logits, options)
    drawn = np.bincount(sample("triton", logits, rows_of([options] * 1000)), minlength=VOCAB) > 0
    assert not drawn[expected == 0].any()
    assert drawn[expected > 0.012].all()


@pytest.mark.parametrize("where", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_triton_at_the_size_of_a_real_vocabulary(where):
    vocab, count = 151_936, 2000 if where == "gpu" else 24
    logits = np.random.default_rng(0).normal(size=vocab).astype(np.float32)
    order = np.argsort(-logits[:-300])
    cases = [{"top_k": 3}, {"top_k": 2500}, {"top_p": 3e-4}, {"min_p": 0.8}, {"top_p": 0.5}]
    for fields in cases:
        options = SamplingParams(temperature=2, **fields)
        kept = np.count_nonzero(numpy_distribution(logits[:-300], options))
        ranks = order.argsort()[sample("wide", logits, rows_of([options] * count), vocab - 300)]
        assert kept * (1 - 8 / count) - 1 <= ranks.max() < kept


@backends
def test_the_best_token_survives_extreme_options(backend):
    extremes = [{"top_p": 1e-9}, {"top_p": 1e-300}, {"min_p": 1}, {"top_k": 1}]
    extremes += [{"temperature": 0}, {"temperature": 3e-5}, {"temperature": 1e-40}]
    extremes += [{"top_k": 10**12, "temperature": 1e-3}]
    logits = np.random.default_rng(1).permuted(np.tile(np.arange(VOCAB), (8, 1)), axis=1) * 0.1
    tokens = sample(backend, logits, rows_of([SamplingParams(**f) for f in extremes]))
    np.testing.assert_array_equal(tokens, logits.argmax(1))


@backends
@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 9, "top_p": 0.9}], ids=str)
def test_ties_bans_padding_and_logits_that_are_not_finite(backend, fields):
    logits = np.full((8, VOCAB + 3), -np.inf)
    logits[:, VOCAB:] = 9
    logits[1:, 60] = [np.nan, np.inf, np.finfo(np.float32).min, np.finfo(np.float32).max, 0, 0, 0]
    logits[1:3, 4], logits[6, [7, 16, 9]], logits[7, 3] = 1, 0, np.nan
    tokens = sample(backend, logits, rows_of([SamplingParams(**fields)] * 8)).tolist()
    assert tokens.pop(6) in ([7] if "temperature" in fields else [7, 9, 16, 60])
    assert tokens == [FAILED, FAILED, FAILED, 60, 60, 60, FAILED]


def test_threefry_is_jaxs():
    key, counts = jnp.array([7, 2**32 - 5], jnp.uint32), jnp.arange(16, dtype=jnp.uint32) * 9973
    ours = triton.threefry(tuple(key), counts[:8], counts[8:])
    np.testing.assert_array_equal(np.concatenate(ours), threefry_2x32(key, counts))


def test_the_likeliest_tokens_of_a_large_vocabulary():
    logits = np.random.default_rng(0).normal(size=(3, 5000)).astype(np.float32)
    logits[1, -30:] += 5  # all in the last run, which is padded
    found = logprobs(logits, np.zeros(1, np.int32), np.zeros(3, np.int32), top=20)
    np.testing.assert_array_equal(found.top_ids, np.argsort(-logits)[:, :20])
