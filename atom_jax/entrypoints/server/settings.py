"""The server's own options, checked before the model loads."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from atom_jax.config.flags import table_of
from atom_jax.config.kinds import SWITCH, TEXT, OptionGroup, one_of, option, such_that, unchecked
from atom_jax.text.markup import REASONING_FORMATS, TOOL_FORMATS

_LIMIT = such_that(lambda value: value >= 1, "at least 1", int)
_PORT = such_that(lambda value: 0 <= value < 1 << 16, "from 0 to 65535", int)
_OBJECT = such_that(lambda value: isinstance(value, Mapping), "a JSON object", json.loads)
_TEXTS = unchecked(tuple)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(OptionGroup):
    """Each option here is also a flag of `atom-jax serve`, with a row in docs/server.md."""

    served_model_name: Sequence[str]  # from the engine's option of this name
    host: str = option("127.0.0.1", TEXT, "The address to listen on")
    port: int = option(8000, _PORT, "0 takes a free one", alias="server_port")
    api_key: Sequence[str] = option(
        (), _TEXTS, "Keys that clients must send", shown="ATOM_JAX_API_KEY or VLLM_API_KEY"
    )
    lora_modules: Sequence[str] = option(
        (), _TEXTS, "NAME=PATH for each adapter, which a request's model then picks", shown=""
    )
    chat_template: str | None = option(None, TEXT, "A Jinja file, or the template itself")
    default_chat_template_kwargs: Mapping[str, Any] = option(
        {}, _OBJECT, "The template's variables, unless a request sets them"
    )
    tool_call_parser: str = option("auto", one_of("auto", *TOOL_FORMATS), "The format of calls")
    enable_auto_tool_choice: bool | None = option(
        None, SWITCH, "Allow tool_choice auto", shown="On if the format is known"
    )
    reasoning_parser: str = option(
        "auto", one_of("auto", "none", *REASONING_FORMATS), "The format of reasoning"
    )
    max_body_bytes: int = option(32 << 20, _LIMIT, "Of a request", shown="32 MiB")
    max_reply_bytes: int = option(
        64 << 20, _LIMIT, "Of a reply's logprobs, token ids and echoes", shown="64 MiB"
    )
    max_n: int = option(128, _LIMIT, "Sequences of a prompt")
    max_prompts: int = option(2048, _LIMIT, "In a request")
    max_schema_bytes: int = option(
        1 << 20, _LIMIT, "Of a request's schemas, grammars and tools", shown="1 MiB"
    )
    max_schema_depth: int = option(64, _LIMIT, "Levels of JSON in them")
    max_queue: int = option(8192, _LIMIT, "Sequences running or waiting")
    max_chunks_per_second: int = option(
        4000, _LIMIT, "Over all streams; beyond it, chunks hold more tokens"
    )
    client_timeout: int = option(60, _LIMIT, "Seconds that a client may stall a request or a reply")
    shutdown_timeout: int = option(300, _LIMIT, "Seconds that requests get to finish after SIGTERM")
    uvicorn_log_level: str = option(
        "info", one_of("critical", "error", "warning", "info", "debug"), "What uvicorn logs"
    )
    disable_log_requests: bool = option(
        False, SWITCH, "Log no line for each request", alias="disable_uvicorn_access_log"
    )

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            if (value := getattr(self, name)) is not None:
                declared.kind.read("--" + name.replace("_", "-"), value)  # errors name the flag
        if not self.host:
            raise ValueError("--host is empty. To listen on every address, pass 0.0.0.0.")
        if not all(key.strip() for key in self.api_key):
            raise ValueError("The API key is empty. Give one, or leave the option out.")
        if self.chat_template is not None:
            object.__setattr__(self, "chat_template", _read_template(self.chat_template))
        names = [*self.served_model_name, *self.adapter_paths]
        if len(self.adapter_paths) < len(self.lora_modules) or len(set(names)) < len(names):
            raise ValueError("--lora-modules repeats a name, or has the model's own. Rename it.")

    @property
    def adapter_paths(self) -> dict[str, str]:
        """Each adapter's folder or Hub id, by its name."""
        return dict(map(_name_and_path, self.lora_modules))


FLAGS = table_of(Settings)


def _name_and_path(given: str) -> tuple[str, str]:
    """One of `--lora-modules`, in either of vLLM's forms."""
    name, _, path = given.partition("=")
    if given.startswith("{"):
        with contextlib.suppress(ValueError, KeyError):
            fields = json.loads(given)
            return str(fields["name"]), str(fields["path"])
    elif name and path:
        return name, path
    raise ValueError(f"--lora-modules takes NAME=PATH, or JSON with those two; got {given!r}")


def _read_template(given: str) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    template = given
    if "{{" not in given and "{%" not in given:
        try:
            template = Path(given).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ValueError(
                f"--chat-template {given!r} could not be read ({error}). "
                "Name a UTF-8 file, or pass the template itself."
            ) from None
    if "messages" not in template:
        raise ValueError("--chat-template never uses `messages`. Pass a Jinja chat template.")
    try:
        render_jinja_template([], chat_template=template)
    except TemplateSyntaxError as error:
        raise ValueError(f"--chat-template is not Jinja at line {error.lineno}: {error}") from None
    return template
