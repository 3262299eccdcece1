"""The forward pass as one program, which is how a GPU runs it."""

import pytest
import tiny

from atom_jax.kernels.paged_attention import AttentionBackend
from atom_jax.runner import packing, programs


def test_one_program_equals_the_parts(llm, monkeypatch):
    prompts = tiny.random_prompts(3, 50, 21, shared=20)
    expected = tiny.ids(tiny.run(llm, prompts))
    llm.reset_prefix_cache()
    pool = llm._engine.runner.pool

    def fused(*arrays, shape, call):
        return programs.forward(*arrays, shape=shape)

    monkeypatch.setattr(programs, "forward_in_parts", fused)
    assert tiny.ids(tiny.run(llm, prompts)) == expected
    assert all(array.is_deleted() for array in (*pool.layers, pool.page_table, pool.hidden))
    assert not llm.params.weights["embed"]["tokens"].is_deleted()


@pytest.mark.mosaic
@pytest.mark.parametrize("decode_only", [True, False])
def test_the_step_lowers_for_cuda(folder, decode_only):
    from atom_jax.kernels.paged_attention import mosaic

    params = tiny.load(folder, dtype="float16", load_format="dummy", hf_overrides={"head_dim": 64})
    runner = tiny.engine(params)._engine.runner
    spec, backend = runner.spec, AttentionBackend("mosaic", mosaic.attend)
    bucket = spec.bucket_for(3, decode_only)
    shape = programs.StepShape(spec.config, bucket, spec.page_size, backend)
    arrays = params.weights, runner.pool, runner.last_tokens, packing.blank_step(bucket)
    lowered = programs.forward.trace(*arrays, shape=shape).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()
