"""Engines as callables for Ray Data. They are async, so several batches keep one engine full."""

import asyncio
import contextlib
import os
import pickle
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from atom_jax.engine.async_llm import start_thread
from atom_jax.engine.background import Outputs, Stream
from atom_jax.entrypoints.batch.cells import Row, require_column
from atom_jax.entrypoints.batch.journal import Answer
from atom_jax.entrypoints.batch.prompting import Prompting
from atom_jax.entrypoints.batch.tables import in_memory
from atom_jax.entrypoints.batch.tasks import NO_SEED, Completing, Task, split_options
from atom_jax.entrypoints.batch.writing import joined
from atom_jax.entrypoints.defaults import for_one_job
from atom_jax.requests import SamplingParams


class _Actor:
    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        self._thread = start_thread(model, for_one_job(options))
        weakref.finalize(self, self._thread.stop)

    async def _answer(self, task: Task, rows: Iterable[tuple[int, Row]]) -> list[Answer]:
        async def one(index: int, row: Row) -> Answer:
            (requests, finish), outputs = task.start(index, row), Outputs()
            results = self._thread.results(Stream(final_only=True), requests)
            async with contextlib.aclosing(results):
                async for news in results:
                    outputs |= news
            return finish([outputs[place] for place in range(len(requests))])

        return await asyncio.gather(*(one(*row) for row in rows))


class JobActor(_Actor):
    """The Ray actor of a `--ray` job.

    Rows travel pickled in groups, so that Ray changes none of their cells.
    """

    def __init__(self, model: Any, options: Mapping[str, Any], task: Task) -> None:
        super().__init__(model, options)
        self._task = task
        task.bind(self._thread.inputs)

    async def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[bytes]]:
        rows = [row for group in batch["rows"] for row in pickle.loads(group)]
        return {"answers": [pickle.dumps(await self._answer(self._task, rows))]}


class BatchActor(_Actor):
    """A callable for Ray's `Dataset.map_batches` that adds the columns that `run_batch` does.

    The other keywords are those of `run_batch`, for prompts, sampling and the engine.

    Args:
        model: A Hub id, or a folder that every node has.
        index_column: A column of the rows' numbers. A `seed` needs it, since Ray numbers no rows.

    Example:
        answered = dataset.map_batches(
            atom_jax.BatchActor,
            fn_constructor_args=["HuggingFaceTB/SmolLM2-135M-Instruct"],
            fn_constructor_kwargs={"column": "question", "max_tokens": 20},
            batch_size=64,
            compute=ray.data.ActorPoolStrategy(size=1),
        )
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        column: str | None = None,
        template: str | None = None,
        chat: bool = False,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        json_schema: Any = None,
        sampling_params: SamplingParams | None = None,
        prefix: str = "",
        index_column: str | None = None,
        **options: Any,
    ) -> None:
        self._prompting = Prompting(column, template, chat, system, chat_template_kwargs)
        self._fields, options = split_options(options, sampling_params, json_schema)
        if self._fields.get("seed") not in (None, NO_SEED) and index_column is None:
            raise ValueError("A row's seed comes from its number. Pass index_column with seed.")
        self._prefix, self._index_column, self._count = prefix, index_column, 0
        self._tasks: dict[tuple[str, ...], Task] = {}
        super().__init__(model, options)

    async def __call__(self, batch: Any) -> Any:
        """Answer a batch: a dict of arrays, a DataFrame or an Arrow table, as the result is."""
        table = in_memory(batch)
        if (task := self._tasks.get(columns := tuple(table.columns))) is None:
            task = Completing(self._prompting, self._fields, columns, self._prefix)
            task.bind(self._thread.inputs)
            self._tasks[columns] = task
        numbers: Iterable[Any] = range(self._count, self._count + table.count)
        self._count += table.count
        if self._index_column is not None:
            name = require_column(self._index_column, columns)
            numbers = np.array([row[name] for row in table.rows([name])], np.int64).tolist()
        answers = await self._answer(task, zip(numbers, table.rows(task.columns), strict=True))
        return joined(batch, task.added, [answer.cells for answer in answers])
