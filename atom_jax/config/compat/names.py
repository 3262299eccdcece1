"""The small classes and functions that vLLM's programs import, and the engine does not need."""

import argparse
import dataclasses
import gc
import types
import uuid
from collections.abc import Sequence
from typing import Any, NotRequired, Self, TypedDict

from atom_jax.config import flags
from atom_jax.config.parsing import OPTION_NAMES, check_names


class TextPrompt(TypedDict):
    """A prompt as text. Only prompts with the same `cache_salt` share cached pages.

    Example:
        llm.generate(TextPrompt(prompt="Rivers flow", cache_salt="tenant-1"))
    """

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt as token ids. `prompt` is only passed on to the result.

    Example:
        llm.generate(TokensPrompt(prompt_token_ids=[1, 2, 3]))
    """

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


class EmbedsPrompt(TypedDict):
    """A prompt as an array with a row for each token."""

    prompt_embeds: Any
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt | EmbedsPrompt


# Programs call `dataclasses.asdict` and `replace` on vLLM's `EngineArgs`.
_EveryOption: Any = dataclasses.make_dataclass(
    "EveryOption",
    [(name, Any, None) for name in ("model", *OPTION_NAMES)],
    bases=(types.SimpleNamespace,),
    init=False,
    repr=False,
    eq=False,
)


class EngineArgs(_EveryOption):
    """A model and the options of `LLM`, as attributes. One that was not given is `None`.

    Example:
        parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
        llm = LLM.from_engine_args(EngineArgs.from_cli_args(parser.parse_args()))
    """

    def __init__(self, model: Any = None, **options: Any) -> None:
        check_names(options)
        super().__init__(model=model, **options)

    def __repr__(self) -> str:
        given = (f"{n}={v!r}" for n, v in vars(self).items() if v is not None and n != "hf_token")
        return f"{type(self).__name__}({', '.join(given)})"

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Give the parser `--model`, and a flag for each option."""
        model: flags.Table = {"model": (str, "A Hub id or a folder")}
        flags.add_flags(parser, "engine", model | flags.all_flags())
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The model and the options among the parsed flags. A program's own are passed over."""
        names = "model", *flags.all_flags()
        return cls(**{name: value for name, value in vars(args).items() if name in names})


class AsyncEngineArgs(EngineArgs):
    """`EngineArgs`, under the name that `AsyncLLMEngine.from_engine_args` has for them."""


def destroy_model_parallel() -> None:
    """Do nothing: vLLM's clean-up scripts call this, but an engine holds no process groups."""


def destroy_distributed_environment() -> None:
    """Do nothing: vLLM's clean-up scripts call this, but an engine holds no process groups."""


def cleanup_dist_env_and_memory(shutdown_ray: bool = False) -> None:
    """Free the engines that nothing refers to any more. No engine starts Ray."""
    gc.collect()


def random_uuid() -> str:
    return uuid.uuid4().hex


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    """Print the first few numbers of a vector, and its size."""
    shown = [*map(str, embeds[:4]), *["..."] * (len(embeds) > 4)]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")


FlexibleArgumentParser = argparse.ArgumentParser  # our flags have both spellings as it is
