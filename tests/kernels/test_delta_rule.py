"""The delta rule's backends, against the rule written token by token in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from scipy.special import expit

from atom_jax.kernels.paged_attention import RaggedBatch
from atom_jax.kernels.paged_attention.layout import pages_dtype
from atom_jax.kernels.recurrence import DELTA_RULE, GatedDeltaRule, StateRows
from atom_jax.kernels.recurrence.layout import pages_for, stored_size
from atom_jax.kernels.recurrence.xla import state_size

HEADS, GROUP, TAPS, SEQS = 2, 2, 4, 4
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 4e-3}  # of a step's outputs, in norm
# A 16-bit chunk is solved in float16, whose rounding adds up where all its tokens are alike.
TOLERANCE_OF_REPEATS = TOLERANCE | {"float16": 1e-2}
# Each step has, for each sequence, its first position and how many tokens it reads.
CHUNKS_THEN_DECODES = [
    [(0, 1), (0, 2), (0, 70), (0, 0)],
    [(1, 1), (2, 65), (70, 1), (0, 0)],
    [(2, 1), (67, 1), (71, 1), (0, 1)],
]
# Sequences decode through the last slot, from a first token and from prompts, and read on.
DEFERRING = [
    [(0, 1), (0, 5), (0, 7), (0, 8)],
    *([(at + 1, 1), (at + 5, 1), (at + 7, 1), (at + 8, 1)] for at in range(10)),
    [(11, 3), (15, 2), (17, 1), (18, 66)],
    *([(at + 14, 1), (at + 17, 1), (at + 18, 1), (at + 84, 1)] for at in range(3)),
]
# Of three tokens, the next step finds one, two or all accepted.
DRAFTS = [
    [(0, 5), (0, 2), (0, 20), (0, 0)],
    [(5, 3), (2, 3), (20, 2), (0, 3)],
    [(6, 3), (5, 3), (22, 3), (2, 1)],
    [(8, 9), (6, 1), (25, 1), (3, 1)],
    [(17, 1), (7, 1), (26, 1), (4, 1)],
]


def random_rule(rng, key_dim, value_dim):
    conv = rng.normal(0, 0.6, (HEADS, 2 * key_dim + GROUP * value_dim, TAPS))
    rates = rng.normal(-3, 1, (HEADS, GROUP)), rng.normal(size=(HEADS, GROUP))
    gain = rng.normal(1, 0.3, (1, value_dim))
    return GatedDeltaRule(*(np.float32(each) for each in (conv, *rates, gain)), key_dim, eps=0.01)


def by_the_book(rule, inputs):
    """One sequence's outputs, in float64."""
    channels, size = rule.conv.shape[1], rule.key_dim
    padded = np.pad(np.float64(inputs[..., :channels]), ((TAPS - 1, 0), (0, 0), (0, 0)))
    memory, outputs = np.zeros((HEADS, GROUP, size, rule.value_dim)), []
    for at, token in enumerate(np.float64(inputs)):
        mixed = np.einsum("thc,hct->hc", padded[at : at + TAPS], rule.conv)
        q, k, v = np.split(mixed * expit(mixed), [size, 2 * size], axis=1)
        q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
        beta, step = np.split(token[:, -2 * GROUP :], 2, axis=1)
        rate = np.exp(rule.log_rate) * np.logaddexp(0, step + rule.step_bias)
        memory *= np.exp(-rate)[..., None, None]
        error = v.reshape(HEADS, GROUP, -1) - np.einsum("hk,hgkv->hgv", k, memory)
        memory += np.einsum("hk,hgv->hgkv", k, expit(beta)[..., None] * error)
        read = np.einsum("hk,hgkv->hgv", q / np.sqrt(size), memory)
        read *= rule.gain / np.sqrt((read * read).mean(-1, keepdims=True) + rule.eps)
        gates = token[:, channels : -2 * GROUP]
        outputs.append(read.reshape(HEADS, -1) * gates * expit(gates))
    return np.array(outputs)


def arguments_of(step, histories, page_ids, max_pending, has_drafts):
    starts, counts = np.array(step, np.int32).T
    decode_only = bool((counts == 1).all())
    table = np.arange(SEQS) * page_ids.shape[1], page_ids.ravel()
    ragged = RaggedBatch(*map(jnp.int32, (counts, starts + counts, *table)), decode_only)
    rows = StateRows(ragged, jnp.int32(1), jnp.array(counts > 0), max_pending, has_drafts)
    inputs = np.concatenate([each[start:] for each, start in zip(histories, starts, strict=True)])
    padding = np.full((0 if decode_only else 3, *inputs.shape[1:]), np.nan, inputs.dtype)
    return tuple(np.split(np.concatenate([inputs, padding]), [-2 * GROUP], axis=-1)), rows


def check(backend, steps, dtype, key_dim=16, value_dim=16, max_pending=0, repeats=False):
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    rule = random_rule(rng, key_dim, value_dim)
    input_size = rule.conv.shape[1] + GROUP * (value_dim + 2)
    size = stored_size(state_size(rule, HEADS), input_size, max_pending)
    page = jax.ShapeDtypeStruct((1, 3, 2, 8, 64), dtype)  # no state fills a whole number of them
    count = 1 + pages_for(page, HEADS, size)  # the first is another layer's
    page_ids = rng.permutation(SEQS * count + 2)[2:].reshape(SEQS, count)
    pages = jnp.full((SEQS * count + 2, *page.shape[1:]), np.nan, dtype)
    pages = pages.view(pages_dtype(dtype, jax.default_backend()))

    run = jax.jit(DELTA_RULE.named(backend).run)
    histories = [np.zeros((0, HEADS, input_size))] * SEQS
    for step in steps:
        for seq, (start, length) in enumerate(step):
            new = rng.normal(size=(1 if repeats else length, HEADS, input_size)) + 2 * repeats
            new = np.broadcast_to(new, (length, HEADS, input_size))
            histories[seq] = np.concatenate([histories[seq][:start], new]).astype(dtype)
        has_drafts = max(length for _, length in step) == max_pending
        inputs, rows = arguments_of(step, histories, page_ids, max_pending, has_drafts)
        outputs, pages = run(rule, inputs, pages, rows)

        each = zip(histories, step, strict=True)
        expected = np.concatenate([by_the_book(rule, x)[start:] for x, (start, n) in each if n])
        outputs = np.float64(outputs)
        error = np.linalg.norm(outputs[: len(expected)] - expected, axis=(1, 2))
        tolerance = (TOLERANCE_OF_REPEATS if repeats else TOLERANCE)[dtype.name]
        assert (error < tolerance * np.linalg.norm(expected, axis=(1, 2)).max()).all()
        assert not outputs[len(expected) :].any()
    others = np.setdiff1d(np.arange(len(pages)), page_ids[:, 1:])
    assert np.isnan(np.float32(pages[others].view(dtype))).all()


@pytest.mark.parametrize(("backend", "dtype"), [("xla", "float32"), ("triton", "bfloat16")])
@pytest.mark.slow
def test_chunks_then_decodes(backend, dtype):
    check(backend, CHUNKS_THEN_DECODES, dtype, value_dim=32 if backend == "xla" else 16)


@pytest.mark.slow
def test_deferred_updates_reach_later_decodes_and_prompts():
    check("triton", DEFERRING, "float32")


@pytest.mark.slow
def test_only_accepted_drafts_enter_the_state():
    check("triton", DRAFTS, "float32", max_pending=3)


@pytest.mark.slow
def test_a_token_that_repeats_does_not_upset_a_chunk():
    check("triton", CHUNKS_THEN_DECODES[:1], "float32", repeats=True)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "xla"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_on_a_gpu(backend, dtype):
    qwen = functools.partial(check, backend, dtype=dtype, key_dim=128, value_dim=128)
    qwen(CHUNKS_THEN_DECODES)
    qwen([[(0, 700), (0, 1), (0, 64), (0, 129)]], repeats=True)
    qwen(DEFERRING)
    qwen(DRAFTS, max_pending=3)
    check(backend, CHUNKS_THEN_DECODES, dtype)


def test_triton_lowers_for_cuda(real_triton, fresh_traces):
    rule = random_rule(np.random.default_rng(0), 128, 128)
    histories = [np.zeros((n, HEADS, 772), jnp.bfloat16) for _, n in CHUNKS_THEN_DECODES[0]]
    inputs, rows = arguments_of(CHUNKS_THEN_DECODES[0], histories, np.zeros((4, 9)), 0, False)
    pages = jnp.zeros((9, 4, 2, 16, 256), jnp.bfloat16)
    with jax.sharding.use_abstract_mesh(tiny.an_h100()):
        traced = jax.jit(DELTA_RULE.named("triton").run).trace(rule, inputs, pages, rows)
        assert traced.lower(lowering_platforms=("cuda",)).as_text().count("xla.gpu.triton") == 4
