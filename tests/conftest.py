import dataclasses
import functools
import gc
import itertools
import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Both are read when JAX is imported or starts. The workers of one run share a new compile cache.
if _owns_cache := "ATOM_JAX_TEST_CACHE" not in os.environ:
    os.environ["ATOM_JAX_TEST_CACHE"] = tempfile.mkdtemp(prefix="atom-jax-tests-")
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ["ATOM_JAX_TEST_CACHE"]

import tiny

import atom_jax
from atom_jax.engine import setup
from atom_jax.runner import Runner

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Expected values are float32 ones from a CPU, so only the GPU tests use a GPU.
    if config.option.markexpr != "gpu":
        import jax

        os.environ["JAX_PLATFORMS"] = "cpu"
        if config.option.markexpr.startswith("mosaic"):
            os.environ["PJRT_NPROC"] = "8"  # an interpreted warpgroup holds a thread while it waits
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # compiling is most of the tests' time
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
        jax.config.update("jax_traceback_in_locations_limit", 0)
        quicker = "--xla_cpu_parallel_codegen_split_count=1"
        if jax.__version_info__ < (0, 11):  # the newest JAX has dropped the flag
            quicker += " --xla_cpu_use_fusion_emitters=false"
        os.environ["XLA_FLAGS"] = f"{quicker} {os.environ.get('XLA_FLAGS', '')}"


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    listed = (Path(__file__).parent / "exhaustive.txt").read_text().splitlines()
    for item in items:
        if item.nodeid.removeprefix("tests/") in listed:
            item.add_marker(pytest.mark.exhaustive)


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk all that was imported.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    tiny.make_room_for_programs()


def pytest_unconfigure():
    if _owns_cache:
        shutil.rmtree(os.environ["ATOM_JAX_TEST_CACHE"], ignore_errors=True)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny Llama checkpoint with a SentencePiece-style tokenizer."""
    path = tiny.write_checkpoint(tmp_path_factory.mktemp("tiny"), "llama")
    tiny.write_tokenizer(path)
    return path


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """A Llama that is hard to split: 2 KV heads for 8, an odd and tied vocabulary, and 3 layers."""
    shapes = {"model.embed_tokens.weight": (323, 48), "model.norm.weight": (48,)}
    for name, tensor in tiny.tensors_of("llama-biases-tied").items():
        for layer in range(3) if "layers.0" in name else ():
            shape = [12 if size == 16 else size for size in tensor.shape]
            shapes[name.replace("layers.0", f"layers.{layer}")] = shape
    tensors = {name: tiny.seeded_tensor(name, shape) for name, shape in shapes.items()}
    sizes = {"vocab_size": 323, "num_attention_heads": 8, "num_hidden_layers": 3}
    path = tmp_path_factory.mktemp("awkward")
    tiny.write_tokenizer(tiny.write_checkpoint(path, "llama-biases-tied", tensors, **sizes))
    return path


@pytest.fixture(scope="session")
def params(folder):
    return atom_jax.load(folder, use_tqdm=False)


@pytest.fixture
def llm(params):
    with tiny.engine(params) as engine:
        yield engine


@pytest.fixture
def fused(params, monkeypatch):
    """Makes engines with a GPU's buckets and programs."""
    plain = setup.runner_spec
    # A CPU cannot store again a program that came from the compile cache.
    monkeypatch.setattr("atom_jax.runner.store.folder", lambda: None)
    monkeypatch.setattr("atom_jax.runner.compile_workers.num_workers", lambda buckets: 0)

    def engine(model=params, **options):
        with monkeypatch.context() as patch:
            patch.setattr(
                setup, "runner_spec", lambda *a: dataclasses.replace(plain(*a), fused=True)
            )
            return tiny.engine(model, **options)

    return engine


@pytest.fixture
def no_compile_cache():
    """On a CPU, a program that came from JAX's cache cannot be stored again."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    for enabled in (False, True):
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()
        if not enabled:
            yield


@pytest.fixture
def plans(monkeypatch):
    """Every plan that any engine launches during the test."""
    made, forward = [], Runner.forward

    def watch(runner, weights, plan):
        made.append(plan)
        return forward(runner, weights, plan)

    monkeypatch.setattr(Runner, "forward", watch)
    return made


@pytest.fixture
def real_triton(monkeypatch):
    """Triton kernels as a Hopper GPU gets them, for lowering."""
    from atom_jax.kernels import backends

    monkeypatch.setattr(backends, "_other_device", tiny.H100)


@pytest.fixture
def fresh_traces():
    """Keeps an interpreted kernel from being taken for a real one, or the other way round."""
    import jax

    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def interpreted_mosaic(monkeypatch, fresh_traces):
    """Mosaic kernels run in the interpreter, which reports races."""
    from jax._src.pallas.mosaic_gpu.interpret.shared_memory import GPUSharedMemory
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from atom_jax.kernels import mosaic_call

    # Each block would number its registers from the start, and two blocks' would seem to race.
    ids = itertools.count(-100, -1)
    monkeypatch.setattr(GPUSharedMemory, "get_next_wgmma_accumulator_id", lambda *_: next(ids))
    interpret = plgpu.InterpretGPUParams(detect_races=True)
    kernel = functools.partial(mosaic_call.kernel, interpret=interpret)
    monkeypatch.setattr(mosaic_call, "kernel", kernel)
    monkeypatch.setattr(mosaic_call, "wait_for_inputs", lambda: None)  # it runs one at a time
    return kernel


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return f"127.0.0.1:{spare.getsockname()[1]}"
