"""Tiny checkpoints, and what transformers computes from them (see reference/make_expected.py)."""

import contextlib
import dataclasses
import functools
import gc
import json
import time
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from tiny_configs import CONFIGS, VOCAB, prompt_of  # noqa: F401  (tests take them from here)

import atom_jax
from atom_jax.kernels.backends import DeviceInfo
from atom_jax.runner import inputs, programs
from atom_jax.sampling.metadata import blank_metadata

TESTS = Path(__file__).parent
ROOT, REFERENCE = TESTS.parent, TESTS / "reference"
SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PYTHIA, SMOLLM_360M = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-360M-Instruct"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def seeded_tensor(name, shape):
    """Large enough that attention is peaked; norms and biases are not trivial either."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) == 1:
        values = 0.3 * values + name.endswith(("weight", "scale", "scalar"))
        values -= 3 * name.endswith("A_log")  # so that a recurrent state remembers for long
    else:
        values *= 0.25
    return values.astype(np.float32)


@functools.cache
def expected(file="tiny.json"):
    return json.loads((REFERENCE / file).read_text())


def expected_logits(name):
    with np.load(REFERENCE / "tiny_logits.npz") as stored:
        return stored[name]


def tensors_of(name):
    shapes = expected()["tensors"][name]
    return {tensor: seeded_tensor(tensor, shape) for tensor, shape in shapes.items()}


def mtp_tensors(name):
    """An MTP layer: one more like the model's second, which attends, and what feeds it."""
    shapes = {"mtp.fc.weight": (64, 128), "mtp.norm.weight": (64,)}
    shapes |= {f"mtp.pre_fc_norm_{part}.weight": (64,) for part in ("embedding", "hidden")}
    for tensor, values in tensors_of(name).items():
        if "layers.1." in tensor:
            shapes[tensor.replace("model.layers.1.", "mtp.layers.0.")] = values.shape
    return {tensor: seeded_tensor(tensor, shape) for tensor, shape in shapes.items()}


def write_checkpoint(folder, name, tensors=None, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    save_file(tensors or tensors_of(name), folder / "model.safetensors")
    return folder


def load(folder, **options):
    return atom_jax.load(folder, skip_tokenizer_init=True, use_tqdm=False, **options)


WORDS = ["▁Rivers", "▁flow", "▁south", "ok", "▁EN", "D.", "abcd", "▁go", "▁", "!"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}tools={{ tools | length }};{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'villain' %}{{ raise_exception('No villains.') }}{% endif %}"
    "{{ m.role }}:{{ m.content }}{% if m.tool_calls is defined %}[calls]{% endif %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
ID = {piece: index for index, piece in enumerate(PIECES)}


def byte_ids(text):
    return [3 + byte for byte in (text.encode() if isinstance(text, str) else text)]


def write_tokenizer(folder):
    """Like Llama 2's: it drops a leading space, falls back on bytes, and adds BOS."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], 0, True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(PIECES[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    settings |= {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def scripted(params, chain):
    """Weights under which each token of `chain` is followed by the next, whatever came before."""
    weights = jax.tree.map(np.zeros_like, params.weights)
    weights["head"]["norm"]["scale"][:] = 1
    chain = [ID.get(token, token) for token in chain]
    for axis, (token, following) in enumerate(zip(chain, chain[1:], strict=False)):  # noqa: RUF007
        weights["embed"]["tokens"][token, axis] = 1
        weights["head"]["kernel"][following, axis] = 10
    return dataclasses.replace(params, weights=weights)


# Tests that keep to these sizes share their compilations.
SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 64}
SIZES |= {"enforce_eager": True}


def engine(model, **options):
    return atom_jax.LLM(model, **SIZES | options)


def make_room_for_programs():
    """Each compiled program maps memory. At Linux's limit of 65,530 maps, XLA crashes."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


def is_idle(core):
    """Nothing runs or waits, and every page is free or evictable."""
    states = [replica.state for replica in core.scheduler.replicas]
    return not core.busy and all(s.idle and s.pool.available == s.pool.size for s in states)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never came true."
        time.sleep(0.002)


def run(llm, prompts, **fields):
    """Greedy and deaf to end-of-sequence, unless told otherwise."""
    sampling = atom_jax.SamplingParams(**{"temperature": 0, "ignore_eos": True} | fields)
    return llm.generate(prompts, sampling, use_tqdm=False)


def ids(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def scores(output):
    """The logprob of each prompt token but the first."""
    pairs = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
    return [entry[token].logprob for entry, token in pairs]


def compiled_step(llm, tokens=16):
    """The HLO of a fused engine's step."""
    (runner,) = llm._engine.executor.runners
    (stage,), bucket = runner.stages, runner.spec.buckets.for_tokens(tokens)
    packed = inputs.with_metadata(inputs.blank_step(bucket, 1), blank_metadata(bucket.rows, 4))
    arrays = llm.params.weights, stage.state, None, stage.last_tokens, None, packed
    lowered = programs.fused(True).step.lower(*arrays, model=stage.model, bucket=bucket)
    return lowered.compile().as_text()


def random_prompts(*lengths, seed=0, shared=0):
    rng = np.random.RandomState(seed)
    prefix = rng.randint(3, 250, shared).tolist()
    return [prefix + rng.randint(3, 250, length).tolist() for length in lengths]


@contextlib.contextmanager
def compilations():
    """Lists every program that JAX lowers, which it does even when the disk cache has it."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


H100 = DeviceInfo("gpu", "NVIDIA H100 80GB HBM3", "9.0", 132, 227 << 10)


def an_h100():
    """A mesh under which a CPU lowers kernels for that GPU."""
    device = jax.sharding.AbstractDevice(H100.device_kind, None, "cuda")
    return jax.sharding.AbstractMesh((), (), abstract_device=device)


def trained(params, seed, rank=4, **options):
    """An adapter that changes the model."""
    adapter, rng = atom_jax.init_lora(params, rank, **options), np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + np.float32(rng.normal(0, 0.15, x.shape)), adapter)
