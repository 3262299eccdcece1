"""`atom-jax generate` and `atom-jax chat`."""

import argparse
import contextlib
import secrets
import sys
from typing import Any

from atom_jax.engine import LLM
from atom_jax.entrypoints import flags
from atom_jax.outputs import CompletionOutput
from atom_jax.requests import SamplingParams
from atom_jax.text.chat import render_chat
from atom_jax.text.chat_sampling import stop_in_answer


def configure_generate(parser: argparse.ArgumentParser) -> None:
    _add_common(parser)
    parser.add_argument("prompts", nargs="*", help="if none is given, standard input is the prompt")
    parser.set_defaults(run=_generate)


def configure_chat(parser: argparse.ArgumentParser) -> None:
    _add_common(parser)
    parser.add_argument("--system", help="the system message")
    parser.set_defaults(run=_chat)


def _add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub id or a folder")
    flags.add_flags(parser, "sampling", flags.SAMPLING)
    flags.add_flags(parser, "engine", flags.ENGINE)


def follow(model: str, options: dict[str, Any]) -> int:
    """What every command does on a host other than the first."""
    with LLM(model, **options) as llm:
        llm.follow()
    return 0


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    # One short job meets few buckets, so compiling them all first would only delay it.
    return {"enforce_eager": arguments.level is None} | flags.given(arguments, flags.ENGINE)


def _start(arguments: argparse.Namespace, max_tokens: int | None) -> tuple[LLM, SamplingParams]:
    """The engine, and the checkpoint's sampling defaults with the flags laid over them."""
    given = flags.given(arguments, flags.SAMPLING)
    defaults: dict[str, Any] = {"max_tokens": max_tokens}
    SamplingParams(**defaults | given)  # refuse a bad value before the slow part
    llm = LLM(arguments.model, seed=secrets.randbits(63), **_options(arguments))
    defaults.update(llm.params.generation.sampling)
    return llm, SamplingParams(**defaults | given)


def _stream(llm: LLM, prompt: Any, sampling: SamplingParams, prefix: str = "") -> CompletionOutput:
    """Print a completion as it grows."""
    llm.add_request("terminal", prompt, sampling)
    print(prefix, end="", flush=True)
    shown = 0
    try:
        while True:
            for output in llm.step():
                print(output.text[shown:], end="", flush=True)
                shown = len(output.text)
                if output.finished:
                    return output.outputs[0]
    except KeyboardInterrupt:
        llm.abort_request("terminal")
        llm.step()  # takes the report of the abort
        raise
    finally:
        print()


def _generate(arguments: argparse.Namespace) -> int:
    if arguments.node_rank:
        return follow(arguments.model, _options(arguments))
    if not arguments.prompts and sys.stdin.isatty():
        raise ValueError("Give a prompt after the model's name, or pipe one in.")
    prompts = arguments.prompts or [sys.stdin.read().removesuffix("\n")]
    llm, sampling = _start(arguments, max_tokens=128)
    if len(prompts) == 1:
        completions = [_stream(llm, prompts[0], sampling, prefix=prompts[0])]
    else:
        outputs = llm.generate(prompts, sampling)
        print("\n\n".join(f"{output.prompt}{output.text}" for output in outputs))
        completions = [output.outputs[0] for output in outputs]
    return int(any(completion.finish_reason == "error" for completion in completions))


def _chat(arguments: argparse.Namespace) -> int:
    if arguments.node_rank:
        return follow(arguments.model, _options(arguments))
    llm, sampling = _start(arguments, max_tokens=None)
    tokenizer = llm.get_tokenizer()
    if not tokenizer.chat_template:
        raise ValueError(f"{arguments.model} has no chat template. Use `atom-jax generate`.")
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing)
        print("Ctrl-C stops an answer, /clear starts over, and Ctrl-D leaves.", file=sys.stderr)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    history = opening
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return 0
        if line == "/clear":
            history = opening
        elif line:
            turns = [*history, {"role": "user", "content": line}]
            try:
                prompt = render_chat(tokenizer, turns, "The chat", add_generation_prompt=True)
                answer = _stream(llm, prompt, stop_in_answer(sampling, tokenizer, prompt))
                history = [*turns, {"role": "assistant", "content": answer.text}]
            except ValueError as error:
                print(f"{error} Type /clear to start over.", file=sys.stderr)
            except KeyboardInterrupt:
                if not interactive:
                    raise
