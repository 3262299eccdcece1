"""Context parallelism: striped pages in the engine, and all-gather attention in a gradient."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from attention_cases import CASES, LARGE_CASES, WIDE_CASES
from tiny import slow

import atom_jax
from atom_jax.kernels import latent_attention
from atom_jax.kernels.flash_attention import xla as flash_xla
from atom_jax.kernels.flash_attention.all_gather import attend_all_gathered
from atom_jax.kernels.packing import Packing
from atom_jax.kernels.paged_attention import AttentionVariant, paged_attention, triton, xla
from atom_jax.kernels.paged_attention.stripes import Stripes

STRIPED = "mixed", "window-within-a-page", "sinks-shared", "shared-tree", "every-feature-group19"
EVERY_CASE = CASES | WIDE_CASES | LARGE_CASES


def on_stripes(attend, ways=4):
    """`attend`, with each page dealt out among that many devices, for which `vmap` stands in."""

    def run(queries, pages, batch, **fields):
        def on_a_device(pages):
            return attend(queries, pages, batch, stripes=Stripes(("context",)), **fields)

        parts = jnp.stack([pages[:, :, :, stripe::ways] for stripe in range(ways)])
        return jax.vmap(on_a_device, axis_name="context")(parts)[-1]

    return run


@pytest.mark.parametrize("name", STRIPED)
def test_stripes_in_xla(name):
    dataclasses.replace(CASES[name], dtype="float32").check(on_stripes(xla.attend))


@pytest.mark.parametrize("name", [*STRIPED[1:3], *map(slow, STRIPED[3:])])
def test_stripes_in_the_triton_interpreter(name, monkeypatch):
    monkeypatch.setattr(triton, "multiprocessors", lambda: 3)
    CASES[name].check(on_stripes(triton.attend))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*STRIPED, "gpt-oss", "many-decodes-fp8", "latent-group20"])
def test_stripes_on_a_gpu(name):
    EVERY_CASE[name].check(on_stripes(paged_attention))


@pytest.mark.parametrize(("ways", "window"), [(3, None), (2, 9)])
def test_all_gather_attention_over_many_tiles(ways, window, monkeypatch):
    monkeypatch.setattr(flash_xla, "block_size", lambda: 8)  # so that no run starts on a tile
    counts, skipped, leaders = jnp.array([[37, 11, 9, 5, 19], [0, 16, 16, 0, 0], [0, 0, 0, 3, 4]])
    packing = Packing.of(counts, skipped, leaders, size=84, longest=40)
    variant, rng = AttentionVariant(0.5, window), np.random.default_rng(0)
    queries, keys_values, weights = np.float32(rng.normal(size=(3, 84, 1, 2, 4)))

    def whole(queries, keys_values):
        return flash_xla.attend(queries, keys_values, packing, variant)

    def split(*arrays):
        own = functools.partial(attend_all_gathered, packing=packing, variant=variant, over=("c",))
        parts = (x.reshape(ways, -1, *x.shape[1:]) for x in arrays)
        return jax.vmap(own, axis_name="c")(*parts).reshape(queries.shape)

    def with_gradients(attend):
        attended, backward = jax.vjp(attend, queries, keys_values)
        return attended, *backward(weights)

    ours, expected = (jax.jit(with_gradients, static_argnums=0)(each) for each in (split, whole))
    np.testing.assert_allclose(ours, expected, atol=1e-5)


# vLLM's decode context parallelism: attention alone splits the context among the tensor devices.
ON_THE_TENSOR_AXIS = {**atom_jax.RULES["megatron"], "context": "tensor", "cache_heads": None}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        slow("gpt-oss", {"context_parallel_size": 3}),
        slow("deepseek-v3", {"tensor_parallel_size": 2, "rules": ON_THE_TENSOR_AXIS}),
        slow("qwen3.5", {"context_parallel_size": 2}),
        slow("gemma4-small", {"context_parallel_size": 2}),
    ],
)
def test_each_kind_of_state_gives_transformers_tokens(tmp_path, name, options, monkeypatch):
    monkeypatch.setattr(latent_attention, "EXPAND_FROM", 32)  # early chunks expand their latents
    params = tiny.load(tiny.write_checkpoint(tmp_path, name), **options)
    llm = tiny.engine(params, block_size=4, num_gpu_blocks_override=256)
    prompt = tiny.prompt_of(name)[0][:70]
    (stage,) = llm._engine.executor.runners[0].stages
    stage.state.kv_cache[:] = [pages * jnp.nan for pages in stage.state.kv_cache]
    outputs = tiny.run(llm, [prompt[:3], prompt], max_tokens=20) + tiny.run(
        llm, [prompt], max_tokens=20
    )
    assert tiny.ids(outputs[1:]) == [tiny.expected()["greedy"][name]] * 2
    assert outputs[-1].num_cached_tokens


@pytest.mark.slow
def test_a_request_too_long_for_one_devices_pages_fits_four(params):
    (prompt,), pool = tiny.random_prompts(100), {"num_gpu_blocks_override": 2}
    with pytest.raises(ValueError, match="32"):
        tiny.run(tiny.engine(params, **pool), [prompt])
    expected = tiny.ids(tiny.run(tiny.engine(params), [prompt]))
    split = tiny.engine(params, context_parallel_size=4, **pool)
    assert tiny.ids(tiny.run(split, [prompt])) == expected
    pages = split._engine.executor.runners[0].stages[0].state.kv_cache[0]
    held = [np.any(shard.data, axis=(1, 2, 4)).sum() for shard in pages.addressable_shards]
    assert held == [29, 29, 29, 28]  # of the 115 tokens that the model has read


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"rules": {"context": "context", "kv_heads": "context"}}, "different mesh axes"),
        ("llama", {"attention_backend": "mosaic"}, "only 'triton' and 'xla' can merge"),
        ("qwen4", {}, "Sparse attention .* cannot split its context"),
    ],
)
def test_what_cannot_be_striped_is_refused(tmp_path, name, options, message):
    folder = tiny.write_checkpoint(tmp_path, name)
    with pytest.raises(ValueError, match=message):
        tiny.engine(folder, mesh={"context": 2}, skip_tokenizer_init=True, **options)
