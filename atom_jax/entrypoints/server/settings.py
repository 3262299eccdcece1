"""The server's own options, checked before the model loads."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from atom_jax.checks import check_choice
from atom_jax.entrypoints import flags
from atom_jax.text.markup import REASONING_FORMATS, TOOL_FORMATS

_CHOICES = {
    "tool_call_parser": ("auto", *TOOL_FORMATS),
    "reasoning_parser": ("auto", "none", *REASONING_FORMATS),
    "uvicorn_log_level": ("critical", "error", "warning", "info", "debug"),
}

FLAGS: flags.Table = {
    "host": (str, "address to listen on (127.0.0.1)"),
    "port": (int, "8000; 0 takes a free one", "server_port"),
    "api_key": (tuple, "keys that clients must send; or set ATOM_JAX_API_KEY or VLLM_API_KEY"),
    "lora_modules": (tuple, "NAME=PATH for each adapter, which a request's model then picks"),
    "chat_template": (str, "a Jinja file, or the template itself"),
    "default_chat_template_kwargs": (
        json.loads,
        "the template's variables, unless a request sets them",
    ),
    "tool_call_parser": (str, ", ".join(_CHOICES["tool_call_parser"])),
    "enable_auto_tool_choice": (bool, "allow tool_choice auto (on if the format is known)"),
    "reasoning_parser": (str, ", ".join(_CHOICES["reasoning_parser"])),
    "max_body_bytes": (int, "of a request (32 MiB)"),
    "max_reply_bytes": (int, "of a reply's logprobs, token ids and echoes (64 MiB)"),
    "max_n": (int, "sequences of a prompt (128)"),
    "max_prompts": (int, "in a request (2048)"),
    "max_schema_bytes": (int, "of a request's schemas, grammars and tools (1 MiB)"),
    "max_schema_depth": (int, "levels of JSON in them (64)"),
    "max_queue": (int, "sequences running or waiting (8192)"),
    "max_chunks_per_second": (int, "over all streams; beyond it, chunks hold more tokens (4000)"),
    "client_timeout": (int, "seconds that a client may stall its request or its reply (60)"),
    "shutdown_timeout": (int, "seconds that requests get to finish after SIGTERM (300)"),
    "uvicorn_log_level": (str, ", ".join(_CHOICES["uvicorn_log_level"])),
    "disable_log_requests": (bool, "log no line for each request", "disable_uvicorn_access_log"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    served_model_name: Sequence[str]
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: Sequence[str] = ()
    lora_modules: Sequence[str] = ()
    chat_template: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tool_call_parser: str = "auto"
    enable_auto_tool_choice: bool | None = None
    reasoning_parser: str = "auto"
    max_body_bytes: int = 32 << 20
    max_reply_bytes: int = 64 << 20
    max_n: int = 128
    max_prompts: int = 2048
    max_schema_bytes: int = 1 << 20
    max_schema_depth: int = 64
    max_queue: int = 8192
    max_chunks_per_second: int = 4000
    client_timeout: int = 60
    shutdown_timeout: int = 300
    uvicorn_log_level: str = "info"
    disable_log_requests: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            flag = "--" + name.replace("_", "-")
            if name in _CHOICES:
                check_choice(flag, value, _CHOICES[name])
            if (name.startswith("max_") or name.endswith("_timeout")) and value < 1:
                raise ValueError(f"{flag} must be at least 1; got {value}")
        if not 0 <= self.port < 1 << 16:
            raise ValueError(f"--port must be from 0 to 65535; got {self.port}")
        if not self.host:
            raise ValueError("--host is empty. To listen on every address, pass 0.0.0.0.")
        if not all(key.strip() for key in self.api_key):
            raise ValueError("The API key is empty. Give one, or leave the option out.")
        if not isinstance(self.default_chat_template_kwargs, Mapping):
            raise ValueError("--default-chat-template-kwargs must be a JSON object.")
        if self.chat_template is not None:
            object.__setattr__(self, "chat_template", _read_template(self.chat_template))
        names = [*self.served_model_name, *self.adapter_paths]
        if len(self.adapter_paths) < len(self.lora_modules) or len(set(names)) < len(names):
            raise ValueError("--lora-modules repeats a name, or has the model's own. Rename it.")

    @property
    def adapter_paths(self) -> dict[str, str]:
        """Each adapter's folder or Hub id, by its name."""
        return dict(map(_name_and_path, self.lora_modules))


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
