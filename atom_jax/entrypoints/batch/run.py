"""`run_batch`: check everything, answer the rows that are missing, and write the output."""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from atom_jax.checks import check_switches, import_extra
from atom_jax.config import parse_options
from atom_jax.engine import LLM, LLMEngine
from atom_jax.entrypoints.batch import feeding, identity, on_ray, workbook_output, writing
from atom_jax.entrypoints.batch.destination import Destination
from atom_jax.entrypoints.batch.journal import Answer, Journal
from atom_jax.entrypoints.batch.prompting import Prompting
from atom_jax.entrypoints.batch.reading import Reading, open_table
from atom_jax.entrypoints.batch.records import Json
from atom_jax.entrypoints.batch.tables import Table, in_memory
from atom_jax.entrypoints.batch.tasks import MAX_TOKENS, Completing, Task, split_options
from atom_jax.entrypoints.defaults import for_one_job
from atom_jax.progress import progress_bar
from atom_jax.requests import SamplingParams
from atom_jax.startup import quick_garbage_collection

logger = logging.getLogger("atom_jax")

Groups = Generator[list[Answer], None, None]


def run_batch(
    data: Any,
    model: Any,
    *,
    output: str | os.PathLike[str] | None = None,
    column: str | None = None,
    template: str | None = None,
    chat: bool = False,
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    json_schema: Any = None,
    sampling_params: SamplingParams | None = None,
    prefix: str = "",
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    quotes: bool | None = None,
    escape_formulas: bool = True,
    overwrite: bool = False,
    restart: bool = False,
    ray: bool = False,
    ray_address: str | None = None,
    ray_workers: int | None = None,
    use_tqdm: bool = True,
    **options: Any,
) -> Any:
    """Answer each row of a file, a DataFrame or an Arrow table. See docs/batch.md.

    Given a table, it returns that with the new columns. Given a file, it returns a `BatchSummary`.

    Args:
        data: A file's path, a DataFrame, an Arrow table or a dict of lists.
        model: A Hub id, a folder, a `Params` or an `LLM`.
        output: The file to write. With one, a job that was stopped resumes.
        column: The column that holds the prompts.
        template: Builds each prompt from several columns instead, as in "Translate: {text}".
        chat: Send each prompt as a user's message.
        json_schema: The form that every answer must take.
        options: Sampling fields and engine options.

    Example:
        answered = atom_jax.run_batch(table, model, column="question", chat=True, max_tokens=20)
    """
    check_switches(escape_formulas=escape_formulas, overwrite=overwrite, restart=restart, ray=ray)
    if quotes is not None:
        check_switches(quotes=quotes)
    prompting = Prompting(column, template, chat, system, chat_template_kwargs)
    reading = Reading(delimiter, encoding, sheet, quotes)
    fields, options = split_options(options, sampling_params, json_schema)
    parse_options(options)
    if isinstance(model, LLMEngine) and options:
        raise ValueError(f"This engine is running already. Pass {next(iter(options))} to LLM.")
    if (ray_address or ray_workers is not None) and not ray:
        raise ValueError("--ray-address and --ray-workers need --ray.")
    if is_file := isinstance(data, str | os.PathLike):
        data = Path(data).expanduser()
    if output is None and (is_file or overwrite or restart):
        raise ValueError("A file, overwrite and restart each need output=, the file to write.")
    table = _open(data, prompting, reading)
    place = None if output is None else Destination(output, data, overwrite)
    task = _task(table, prompting, fields, prefix, model, place)
    if place and place.suffix == ".xlsx":
        workbook_output.check_fits(table, len(task.added))

    journal, done = Journal(place.progress if place else None), False
    try:
        if place:
            place.check_free(journal)
            if task.added and not restart and _began_with_usual_cap(journal):
                fields = {"max_tokens": MAX_TOKENS} | fields
                task = _task(table, prompting, fields, prefix, model, place)
            facts = {"input": table.digest(task.columns), "prefix": prefix, **reading._asdict()}
            facts |= dataclasses.asdict(prompting) | identity.of_model(model, options)
            facts |= fields if task.added else {"max_tokens": MAX_TOKENS} | fields
            details = {"rows": table.count} | identity.details_of(model)
            journal.begin(identity.stored(facts), details, restart)
        resumed = len(journal)
        if missing := journal.missing(table.count):
            work = model, options, task, table, missing
            groups = on_ray.answer(*work, ray_address, ray_workers) if ray else _here(*work)
            shown = _shown(groups, resumed, table.count, use_tqdm)
            with contextlib.closing(groups), contextlib.closing(shown), quick_garbage_collection():
                journal.keep(shown)
        if (summary := journal.summary(resumed)).rows != table.count:
            raise OSError(f"Only {summary.rows:,} of {table.count:,} rows came back. Run it again.")
        escaped = 0
        if place:
            beside = table if task.added else None
            parts = place.suffix, beside, task.added, journal.answers(), escape_formulas
            escaped = place.publish(lambda path: writing.write(path, *parts), journal)
        summary = dataclasses.replace(summary, skipped=table.skipped, escaped=escaped)
        notable = summary.failed or summary.truncated or summary.skipped or summary.escaped
        logger.log(logging.WARNING if notable else logging.INFO, summary)
        result = summary if is_file else writing.joined(data, task.added, list(journal.answers()))
        done = True
        return result
    except KeyboardInterrupt:
        if place and (count := len(journal)):
            logger.warning("%d rows are kept in %s. Run it again to resume.", count, place.progress)
        raise
    finally:
        journal.close(delete=done)


def _began_with_usual_cap(journal: Journal) -> bool:
    """Such a job keeps it. Older progress files record it even if the checkpoint has its own."""
    return len(journal) > 0 and journal.fact("job").get("max_tokens") == MAX_TOKENS


def _open(data: Any, prompting: Prompting, reading: Reading) -> Table:
    if not isinstance(data, Path):
        reading.allow_only(source="a table in memory")
        return in_memory(data)
    table = open_table(data, prompting.wanted, reading)
    if not table.columns:
        raise ValueError(f"{data} has no rows.")
    return table


def _task(
    table: Table,
    prompting: Prompting,
    fields: Mapping[str, Any],
    prefix: str,
    model: Any,
    place: Destination | None,
) -> Task:
    if prompting.wanted or not {"custom_id", "url", "body"}.issubset(table.columns):
        return Completing(prompting, fields, table.columns, prefix)
    if prompting != Prompting() or prefix or "structured_outputs" in fields:
        raise ValueError("An OpenAI batch has prompts and schemas in its lines. Drop the option.")
    if not isinstance(table, Json) or place is None or place.suffix != ".jsonl":
        raise ValueError("An OpenAI batch goes from a JSON Lines file to one that ends in .jsonl.")
    files = import_extra("atom_jax.entrypoints.batch.openai_files", "serve")
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else "model"
    return files.Replying(name, fields)


def _here(
    model: Any, options: Mapping[str, Any], task: Task, table: Table, missing: Sequence[range]
) -> Groups:
    given = isinstance(model, LLMEngine)
    with contextlib.nullcontext(model) if given else LLM(model, **for_one_job(options)) as llm:
        yield from feeding.answer(llm, task, feeding.rows_in(table, task.columns, missing))


def _shown(groups: Groups, resumed: int, total: int, show: bool) -> Groups:
    """The bar appears once the engine is up, or start-up would count towards the time left."""
    yield (first := next(groups, []))
    style = {"initial": resumed + len(first), "unit": "row", "smoothing": 0, "miniters": 0}
    tokens, started = 0, time.perf_counter()
    with progress_bar("Answering", total, show=show, **style) as bar:
        for group in groups:
            yield group
            if group and show:
                tokens += sum(answer.tokens for answer in group)
                rate = tokens / (time.perf_counter() - started)
                bar.set_postfix_str(f"{rate:,.0f} tokens/s", refresh=False)
            bar.update(len(group))
