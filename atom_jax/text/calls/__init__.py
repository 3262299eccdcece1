"""Reading tool calls, with a reader for each syntax. Whatever it is, the arguments become JSON."""

from collections.abc import Mapping
from typing import Any

from atom_jax.text.calls.deepseek import DeepseekReader
from atom_jax.text.calls.gemma import GemmaReader
from atom_jax.text.calls.json_calls import CallReader
from atom_jax.text.calls.xml_calls import GlmReader, QwenReader
from atom_jax.text.cursor import Cursor
from atom_jax.text.markup import Syntax, ToolFormat

__all__ = ["CallReader", "reader_for"]

_READERS: dict[Syntax, type[CallReader]] = {
    Syntax.JSON: CallReader,
    Syntax.QWEN_XML: QwenReader,
    Syntax.GLM: GlmReader,
    Syntax.GEMMA: GemmaReader,
    Syntax.DEEPSEEK_V3: DeepseekReader,
    Syntax.DEEPSEEK_V31: DeepseekReader,
}


def reader_for(cursor: Cursor, form: ToolFormat, tools: Mapping[str, Any]) -> CallReader:
    """The reader of that format's calls. `tools` has each tool's schema, or `None`, by name."""
    return _READERS[form.syntax](cursor, form, tools)
