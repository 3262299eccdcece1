"""Running a list of jobs to their end, under a progress bar."""

import time

from atom_jax.engine.job import Job
from atom_jax.engine.loop import Engine
from atom_jax.engine.planning import can_pace, first_step_and_rest, longest_first, requests_of
from atom_jax.outputs import RequestOutput, RequestOutputs
from atom_jax.progress import progress_bar
from atom_jax.scheduler import first_come

_REDRAW_SECONDS = 0.1


def run_jobs(engine: Engine, jobs: list[Job], use_tqdm: bool) -> list[RequestOutput]:
    """However this call ends, none of its jobs stays in the engine."""
    updates: dict[Job, None] = {}
    for job in jobs:
        job.updates = updates
    unfinished, started = set(jobs), time.perf_counter()
    backend, shown_at = f"{engine.spec.backends['attention']} attention", started
    # Redraw while no prompt finishes, and show the mean rate, since they finish in bursts.
    style = {"unit": "prompt", "miniters": 0, "smoothing": 0}
    with progress_bar("Generating", len(jobs), show=use_tqdm, **style) as bar:
        try:
            first, rest = longest_first(jobs) if engine.reorders else jobs, list[Job]()
            if engine.policy is first_come:  # any other must see them all
                first, rest = first_step_and_rest(first, engine.spec)
            engine.add(first)
            paced = engine.reorders and can_pace(requests_of(jobs), engine.spec, engine.num_pages)
            tokens: dict[Job, int] = {}
            while unfinished:
                with engine.lock:
                    if not updates:  # another thread's steps run these jobs too
                        engine.step(lambda: bar.set_postfix_str("compiling"), paced)
                    if rest:  # hashing them overlaps the first step
                        engine.add(rest)
                        rest = []
                    changed = list(updates)
                    updates.clear()
                    done = [job for job in changed if job.finished]
                unfinished.difference_update(done)
                if use_tqdm:
                    tokens |= {job: sum(len(s.token_ids) for s in job.samples) for job in changed}
                    now = time.perf_counter()
                    if now - shown_at > _REDRAW_SECONDS or not unfinished:
                        rate, shown_at = sum(tokens.values()) / (now - started), now
                        bar.set_postfix_str(f"{rate:,.0f} tokens/s, {backend}", refresh=False)
                    bar.update(len(done))
        except BaseException:
            engine.abort(jobs)
            raise
    return RequestOutputs(job.output() for job in jobs)
