"""Engine options: their one statement, their flags, and the spellings of other engines."""

import argparse
import dataclasses
import importlib
import os
import subprocess
import sys

import pytest
import tiny

import atom_jax
from atom_jax import EngineArgs, SamplingParams
from atom_jax.config import OPTION_NAMES, EngineOptions, flags, kinds, parse_options, reference
from atom_jax.config.compat import modules


def parse_flags(line):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.add_argument("--mine", default=1)
    given = vars(EngineArgs.from_cli_args(parser.parse_args(line.split())))
    return given.pop("model"), given


def test_the_manuals_tables_are_current():
    page = (tiny.ROOT / reference.PAGE).read_text()
    assert page == reference.with_current_tables(page), "Run python -m atom_jax.config.reference"
    stale = page.replace("Tokens in a page", "Words in a page")
    assert stale != page == reference.with_current_tables(stale)


def test_no_name_is_stated_twice():
    assert len(set(OPTION_NAMES)) == len(OPTION_NAMES), "Take it out of compat/tables.py."


def test_one_field_gives_the_check_and_the_flag():
    @dataclasses.dataclass(frozen=True)
    class Mine(kinds.OptionGroup):
        spare_pages: int = kinds.option(2, kinds.COUNT, "Keeps [5%](engine.md) of `pages`")

    with pytest.raises(ValueError, match="spare_pages must be a positive integer; got 0"):
        Mine(spare_pages=0)
    flags.add_flags(parser := argparse.ArgumentParser(), "mine", flags.table_of(Mine))
    assert parser.parse_args(["--spare_pages", "2K"]).spare_pages == 2048
    assert "Keeps 5% of pages (default: 2)" in parser.format_help()


def test_a_launch_line_of_vllms(caplog):
    model, given = parse_flags(
        "--model m -tp 2 --max-model-len 25.6k --swap-space 4 --no-enable-prefix-caching "
        '--served-model-name a b --limit-mm-per-prompt {"image":0} --language-model-only '
        "--cpu-offload-gb 0 --tokenizer-mode auto --max_logprobs -1 --kv-cache-memory-bytes 1G "
        "--spec-method ngram --spec-tokens 3 --kv-cache-block-size 8 --runner generate"
    )
    _, parallel, _, running = parse_options(given)
    assert (model, parallel.sizes) == ("m", (1, 1, 1, 2))
    assert running == EngineOptions(
        max_model_len=25_600,
        enable_prefix_caching=False,
        served_model_name=["a", "b"],
        max_logprobs=-1,
        kv_cache_memory_bytes=1 << 30,
        speculative_config={"method": "ngram", "num_speculative_tokens": 3},
        block_size=8,
    )
    assert caplog.messages == [
        "No effect here: swap_space, language_model_only, limit_mm_per_prompt."
    ]
    assert parse_flags("--max-model-len -1")[1]["max_model_len"] is None
    assert parse_options({"max_model_len": -1, "kv_transfer_config": None}) == parse_options({})


def test_engine_args_are_a_dataclass():
    args = dataclasses.replace(EngineArgs("m", swap_space=0, seed=1), max_num_seqs=2)
    given = dataclasses.asdict(args)
    assert (given.pop("model"), args.dtype) == ("m", None)
    assert parse_options(given).running == EngineOptions(seed=1, max_num_seqs=2)


def test_a_token_is_never_shown(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "old")
    assert "secret" not in repr(parse_flags("--hf-token secret"))
    assert os.environ["HF_TOKEN"] == "secret"
    assert "secret" not in repr(parse_options({"hf_token": "secret"}))
    assert "secret" not in repr(EngineArgs("m", hf_token="secret"))
    with pytest.raises(TypeError, match=r"True or False\.$"):
        parse_options({"hf_token": b"secret"})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cpu_offload_gb": 4}, ValueError, "cpu_offload_gb=4 is not supported.*quantization"),
        ({"tokenizer_mode": "mistral"}, ValueError, "transformers reads"),
        ({"runner": "draft"}, ValueError, "runner='draft'"),
        ({"kv_transfer_config": object()}, ValueError, "Pages stay"),
        ({"master_addr": "10.0.0.1"}, ValueError, "coordinator_address"),
        ({"profiler_config": {"max_iterations": 3}}, ValueError, "stop_profile"),
        ({"override_generation_config": {"temp": 1}}, TypeError, "'temperature'"),
        ({"method": "ngram", "spec_method": "mtp"}, ValueError, "make one"),
        ({"pooler_config": {"use_activation": False}}, ValueError, "PoolingParams"),
        ({"distributed_executor_backend": "external_launcher"}, ValueError, "One process"),
        ({"max_model_len": -2}, ValueError, "positive"),
        ({"served_model_name": []}, TypeError, "list of names"),
        ({"enforce_eager": "no"}, TypeError, "True or False"),
        ({"max_num_seq": None}, TypeError, "'max_num_seqs'"),
    ],
)
def test_a_refusal_says_what_to_use(options, error, message):
    with pytest.raises(error, match=message):
        parse_options(options)


def test_the_fields_that_only_vllm_has():
    assert SamplingParams(n=2, best_of=None, skip_clone=True, extra_args={}) == SamplingParams(n=2)
    with pytest.raises(ValueError, match=r"best_of=4.*cumulative_logprob"):
        SamplingParams(best_of=4)
    assert atom_jax.LoRARequest("a", 1, "path", base_model_name="m").lora_path == "path"
    optional = SamplingParams.from_optional(n=None, temperature=None, top_k=5, max_tokens=None)
    assert optional == SamplingParams(top_k=5, max_tokens=None)


def test_vllms_import_paths():
    script = "from atom_jax.lora.request import LoRARequest; import atom_jax.v1.engine.async_llm"
    subprocess.run([sys.executable, "-c", script], check=True)  # as the first import
    for path, names in modules.PATHS.items():
        module = importlib.import_module(f"atom_jax.{path}")
        for name in set(names.split()) & set(atom_jax.__all__):
            assert getattr(module, name) is getattr(atom_jax, name)
    assert atom_jax.outputs.__file__  # a module of our own is added to, not replaced
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("atom_jax.v1.worker")
