"""Tables of errors in logprobs, and of perplexity."""

from pathlib import Path

from benchmarks.report.markdown import table
from benchmarks.report.results import Report, read

# By the name of the case in tests/gpu/test_parity.py.
_PARITY_MODELS = {
    "llama-group3-head64": "Llama, bfloat16, groups of 3, heads of 64",
    "qwen2-group7-head128-window": "Qwen2, bfloat16, groups of 7, heads of 128, a window",
    "qwen3-float16": "Qwen3, float16, groups of 2, heads of 128",
    "mixtral": "Mixtral, bfloat16",
    "qwen3-moe": "Qwen3-MoE, bfloat16",
    "opt-head80": "OPT, float16, heads of 80",
    "falcon-group71": "Falcon, bfloat16, a group of 71",
    "falcon-alibi": "Falcon, bfloat16, ALiBi",
    "stablelm-head256": "StableLM, bfloat16, heads of 256",
    "qwen3.5-moe": "Qwen3.5-MoE, bfloat16",
    "qwen4": "Qwen4, bfloat16",
    "gemma4-head512": "Gemma 4, bfloat16, heads of 512",
    "gpt-oss": "gpt-oss, bfloat16",
    "glm-latents": "GLM, bfloat16, latents",
}
# By the name of the scheme in benchmarks/perplexity.py.
_SCHEMES = {
    "plain": "None (float32)",
    "int8": "`int8`",
    "fp8": "`fp8`",
    "fp8, inputs rounded too": "`fp8`, with [inputs rounded too](kernels.md#linear)",
    "fp8 cache": "None, with the FP8 cache",
    "int4": "`int4`",
    "int4, groups of 32": "`int4`, groups of 32",
    "nf4": "`nf4`",
    "fp4": "`fp4`",
}


def parity(results: Path) -> str:
    rows = []
    for name, errors in read(results / "h200-parity.json")["logprobs"].items():
        pairs = errors["atom_jax"], errors["transformers"]
        cells = [f"{mean:.4f} ({largest:.3f})" for mean, largest in pairs]
        rows.append([_PARITY_MODELS.get(name, name), *cells])
    return table(["Model", "atom_jax, mean (largest)", "transformers in the same dtype"], rows)


def _gap_row(label: str, gap: Report) -> list[str]:
    figures = [f"{gap[key]:.2g}".replace("e-0", "e-") for key in ("mean", "p99", "largest")]
    return [label, f"{gap['tokens']:,}", *figures]


def score_gap(results: Path) -> str:
    llama = read(results / "h200-workbench.json")
    rows = [_gap_row(f"Llama-3.1-8B, random weights, H200, {llama['dtype']}", llama["gap"])]
    invariant = read(results / "h200-invariant" / "gap.json")["gap"]
    rows.append(_gap_row("The same with `batch_invariant`", invariant))
    for dtype, gap in read(results / "h200-parity.json")["gap"].items():
        rows.append(_gap_row(f"A [small trained Llama](#accuracy), H200, {dtype}", gap))
    for dtype in ("bfloat16", "float32"):
        gap = read(results / f"cpu-workbench-{dtype}.json")["gap"]
        rows.append(_gap_row(f"SmolLM2-135M-Instruct, CPU, {dtype}", gap))
    return table(["Absolute difference", "Tokens", "Mean", "99th percentile", "Largest"], rows)


def perplexity(results: Path) -> str:
    rows = []
    for row in read(results / "cpu-perplexity.json")["schemes"]:
        label = _SCHEMES.get(row["scheme"], row["scheme"])
        rows.append([label, f"{row['perplexity']:.2f}", f"{row['layer_bytes'] / 1e6:,.0f}"])
    return table(["Scheme", "Perplexity", "The layers' weights, MB"], rows)
