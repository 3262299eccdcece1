"""Reading the benchmarks' files."""

import json
from pathlib import Path
from typing import Any

Report = dict[str, Any]  # a JSON object, as a benchmark wrote it


def read_text(file: Path) -> str:
    if not file.is_file():
        raise ValueError(f"{file} is missing. Run the command that the page gives for it.")
    return file.read_text("utf-8")


def read(file: Path) -> Report:
    text = read_text(file)
    try:
        report: Report = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{file} is not JSON ({error}). Run its benchmark again.") from error
    return report
