"""Tables from the JSON of `atom-jax ablate`."""

from pathlib import Path

from benchmarks.report.markdown import blocks, paragraph, table
from benchmarks.report.results import Report, read

# The pages show some of the suite's shapes and variants. These are their labels, by their names.
_ATTENTION_SHAPES = {
    "decode 256 x 100-1,600": "256 decodes, contexts of 100 to 1,600",
    "decode 64 x 500-3,500": "64 decodes, 500 to 3,500",
    "decode 1 x 8,192": "1 decode, 8,192",
    "decode 1 x 512": "1 decode, 512",
    "few-shot 256": "256 decodes that share 2,048 tokens",
    "mixed 128 + 128": "128 decodes and a chunk of 128",
    "mixed 128 + 896": "128 decodes and a prompt of 896",
    "prefill 4 x 2,048": "4 prompts of 2,048",
    "prefill 1 x 8,192": "1 prompt of 8,192",
    "prefill 1 x 8,192, heads of 64": "The same, with heads of 64",
    "prefill 12 ragged": "12 prompts of 131 to 1,327",
}
_ATTENTION_VARIANTS = {
    "mosaic": "`mosaic`",
    "triton": "`triton`",
    "triton narrow": "`triton`, narrow",
    "cuDNN": "cuDNN",
}
_EXPERT_PAIRS = "8", "128", "2,048", "16,384", "65,536"
_EXPERT_COLUMNS = {
    ("2,048 to 768, gated", "mosaic"): "Gate and up, `mosaic`",
    ("2,048 to 768, gated", "triton"): "`triton`",
    ("768 to 2,048", "mosaic"): "Down, `mosaic`",
    ("768 to 2,048", "triton"): "`triton`",
}
_FAMILY_SHAPES = {
    "delta_rule": ["decode 1", "decode 128", "prefill 4 x 2,048"],
    "experts": [f"{pairs} pairs, 2,880 to 2,880, mxfp4" for pairs in ("4", "512", "32,768")],
    "routing": ["1 tokens, 8 of 128", "8,192 tokens, 8 of 128"],
    "attention": [
        "decode 64, heads of 512",
        "prefill 4 x 2,048, heads of 512",
        "decode 64, latents, 20 heads",
        "prefill 4 x 2,048, latents, 20 heads",
    ],
}
_DRAW_FILTERS = {
    "no filter": "No filter",
    "top-p": "`top_p=0.9`",
    "top-k 50": "`top_k=50`",
    "all three, by row": "Top-k below 200, top-p and min-p, different in each row",
    "top-k 5,000": "`top_k=5000`",
}
_WITH_SHARE = "{us:,.1f} ({share_of_ceiling:.0%})"


def _variants(report: Report, op: str, shape: str) -> dict[str, Report]:
    """An op's rows for a shape, by their variants, in the order that they were measured."""
    rows = [row for row in report["ops"] if (row["op"], row["shape"]) == (op, shape)]
    if not rows:
        raise KeyError(shape)
    return {row["variant"]: row for row in rows}


def _cell(by_variant: dict[str, Report], variant: str, form: str) -> str:
    """A variant's time on a shape. It is empty if the variant does not take that shape."""
    if variant not in by_variant:
        return ""
    row = by_variant[variant]
    return "Failed" if "failure" in row else form.format_map(row)


def _method(report: Report) -> str:
    return f"{report['card']}; JAX {report['versions']['jax']}."


def _method_and_ceilings(report: Report) -> str:
    ceilings = report["ceilings"]
    return paragraph(
        f"{_method(report)} The measured ceilings are {ceilings['bytes_per_s'] / 1e12:.2f} TB/s "
        f"and {ceilings['flops_per_s'] / 1e12:.0f} TFLOP/s."
    )


def attention(results: Path) -> str:
    report = read(results / "h200-kernels.json")
    rows = []
    for shape, label in _ATTENTION_SHAPES.items():
        measured = _variants(report, "attention", shape)
        rows.append([label, *(_cell(measured, each, _WITH_SHARE) for each in _ATTENTION_VARIANTS)])
    header = ["Attention, µs (share of the ceiling)", *_ATTENTION_VARIANTS.values()]
    return blocks(_method_and_ceilings(report), table(header, rows))


def experts(results: Path) -> str:
    report = read(results / "h200-kernels.json")
    rows = []
    for pairs in _EXPERT_PAIRS:
        cells = [
            _cell(_variants(report, "experts", f"{pairs} pairs, {matrix}"), backend, _WITH_SHARE)
            for matrix, backend in _EXPERT_COLUMNS
        ]
        rows.append([pairs, *cells])
    header = ["Token-expert pairs; µs (share of the ceiling)", *_EXPERT_COLUMNS.values()]
    return blocks(_method_and_ceilings(report), table(header, rows))


def families(results: Path) -> str:
    """Each shape's backend by default, which is the first to be measured."""
    report = read(results / "h200-kernels.json")
    rows = []
    for op, shapes in _FAMILY_SHAPES.items():
        for shape in shapes:
            measured = _variants(report, op, shape)
            default, *_ = measured
            ours = _cell(measured, default, _WITH_SHARE)
            rows.append([f"`{op}`", shape, ours, _cell(measured, "xla", "{us:,.0f}")])
    header = ["Op", "Shape", "µs (share of the ceiling)", "`xla`, µs"]
    return blocks(_method(report), table(header, rows))


def draw(results: Path) -> str:
    report = read(results / "h200-kernels.json")
    rows = []
    for filters, label in _DRAW_FILTERS.items():
        measured = _variants(report, "draw", f"256 x 151,936, {filters}")
        times = [_cell(measured, variant, "{us:,.0f}") for variant in ("triton", "xla")]
        rows.append([label, *times])
    header = ["Sampling from 256 x 151,936 logits, µs", "`triton`", "`xla`"]
    return blocks(_method(report), table(header, rows))
