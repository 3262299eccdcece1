"""The pages of the API reference: every name in the packages' `__all__`, grouped by its module."""

from pathlib import Path

import griffe

# Each page's title, and the definitions that it shows, in order. A name goes by the longest
# beginning of its full path that is listed here.
PAGES = {
    "models": (
        "Loading and saving",
        "checkpoints.loader models.params checkpoints.saving models sharding kernels.quantized "
        "checkpoints",
    ),
    "generation": ("Generating", "engine.functional engine.llm engine runner distributed"),
    "requests": ("Requests and results", "requests.sampling_params.Sampling requests outputs"),
    "training": (
        "Gradients and LoRA",
        "training.scoring.score training models.adapter checkpoints.peft compiling",
    ),
    "extending": (
        "Hooks, layers and kernels",
        "hooks research.attribution research.harvesting models.rebuild models.families kernels",
    ),
    "research": ("Planning and simulation", "research.planner research.simulation research"),
    "batch": ("Batch jobs", "entrypoints.batch.run entrypoints"),
    "compatibility": (
        "Names for vLLM's programs",
        "config.compat requests.structured_outputs.GuidedDecoding",
    ),
}


# A class that has a second public name is shown once, under both.
_SECOND_NAMES = {"atom_jax.LLMEngine": "LLM", "atom_jax.AsyncLLMEngine": "AsyncLLM"}


def _entry(path: str) -> str:
    if path not in _SECOND_NAMES:
        return f"::: {path}\n"
    names = f"{_SECOND_NAMES[path]}, {path.removeprefix('atom_jax.')}"
    return f"::: {path}\n    options: {{heading: 'atom_jax.{names}', toc_label: '{names}'}}\n"


def reference_pages(root: Path) -> dict[str, str]:
    """The Markdown of each page, by its file's name. mkdocstrings fills in each `:::` line."""
    package = griffe.load("atom_jax", search_paths=[root], allow_inspection=False)
    public: dict[str, str] = {}  # from where a name is defined to where users find it
    for module in (package, package["research"]):
        for name in set(map(str, module.exports)) - set(_SECOND_NAMES.values()):
            definition = module[name].canonical_path.removeprefix("atom_jax.")
            public.setdefault(definition, module[name].path)

    sections: dict[str, list[str]] = {
        start: [] for _, starts in PAGES.values() for start in starts.split()
    }
    for definition, path in sorted(public.items()):
        starts = [start for start in sections if definition.startswith(start)]
        if not starts:
            raise ValueError(f"{path} is on no page. Add its module to PAGES in {__file__}.")
        sections[max(starts, key=len)].append(_entry(path))

    pages = {}
    for name, (title, starts_text) in PAGES.items():
        entries = [entry for start in starts_text.split() for entry in sections[start]]
        pages[f"{name}.md"] = "\n".join([f"# {title}\n", *entries])
    return pages
