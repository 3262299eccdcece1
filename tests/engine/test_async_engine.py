"""`AsyncLLMEngine`: streams, aborts, event loops and death."""

import asyncio
import concurrent.futures
import gc
import itertools
import subprocess
import sys
import threading

import pytest
import tiny

import atom_jax
from atom_jax import AsyncEngineArgs, AsyncEngineDeadError, AsyncLLMEngine, SamplingParams
from atom_jax.runner import Runner
from atom_jax.text.grammar import definitions

LONG = SamplingParams(max_tokens=500, ignore_eos=True)
SHORT = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


@pytest.fixture
def engine(params):
    started = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=params, **tiny.SIZES))
    yield started
    started.shutdown()


async def collect(engine, prompt, sampling=SHORT, name=None):
    return [output async for output in engine.generate(prompt, sampling, request_id=name)]


async def is_idle(engine):
    """Commands run in order, so this one follows any abort."""
    core = engine._thread.engine
    return await asyncio.wrap_future(engine._thread.call(lambda: tiny.is_idle(core)))


def test_streams_are_cumulative_and_end_as_offline(engine, llm):
    prompts = tiny.random_prompts(40, 3, 17, 9, 9, 20)
    sampling = SamplingParams(n=2, seed=3, max_tokens=30, logprobs=1, stop="ab")
    expected = llm.generate(prompts, sampling, use_tqdm=False)

    async def main():
        return await asyncio.gather(*(collect(engine, p, sampling, str(p)) for p in prompts))

    for prompt, stream, whole in zip(prompts, asyncio.run(main()), expected, strict=True):
        assert [output.finished for output in stream] == [False] * (len(stream) - 1) + [True]
        assert stream[-1].request_id == str(prompt)
        for ours, theirs in zip(stream[-1].outputs, whole.outputs, strict=True):
            assert (ours.text, ours.token_ids) == (theirs.text, theirs.token_ids)
            assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)
        for earlier, later in itertools.pairwise(stream):
            assert later.text.startswith(earlier.text)


def test_any_event_loop_may_use_it(engine, llm):
    def once(_):
        return asyncio.run(collect(engine, "go"))[-1].text

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        found = {once(0), once(1), *threads.map(once, range(3))}
    assert found == {tiny.run(llm, "go", max_tokens=8)[0].text}


@pytest.mark.parametrize("how", ["cancel", "close", "drop", "abort", "abort all"])
def test_leaving_aborts_running_and_queued_requests(engine, how):
    async def main():
        streams = [engine.generate("go", LONG, str(index)) for index in range(6)]
        reads = [asyncio.ensure_future(anext(stream)) for stream in streams]
        await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
        if how.startswith("abort"):
            await (engine.abort(list("012345?")) if how == "abort" else engine.abort_all_requests())
            for read, stream in zip(reads, streams, strict=True):
                last = [await read, *[output async for output in stream]][-1]
                assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")
        else:
            if how == "cancel":
                reads += [
                    asyncio.ensure_future(anext(stream))
                    for stream, read in zip(streams, reads, strict=True)
                    if read.done()
                ]
                await asyncio.sleep(0)
            for read in reads:
                read.cancel()
            await asyncio.wait(reads)
            for stream in streams if how == "close" else ():
                await stream.aclose()
            if how == "drop":
                streams = stream = reads = read = None
                gc.collect()
                for _ in range(5):  # the event loop closes dropped generators
                    await asyncio.sleep(0)
        assert await is_idle(engine)
        assert engine._streams == {}

    asyncio.run(main())
    assert engine._thread.engine.outputs.totals["generated"] < 500


def test_a_loop_that_is_closed_under_its_reader_aborts_the_request(engine):
    loop, stream = asyncio.new_event_loop(), engine.generate("go", LONG)
    loop.run_until_complete(anext(stream))
    loop.close()
    tiny.wait_until(lambda: not engine._thread.engine.busy)
    assert engine._thread.engine.outputs.totals["generated"] < 500


def test_a_bad_request_fails_alone(engine):
    async def main():
        running = engine.generate("go", SamplingParams(max_tokens=60, ignore_eos=True), "taken")
        await anext(running)
        with pytest.raises(ValueError, match="'taken' is still running"):
            await collect(engine, "ok", name="taken")
        with pytest.raises(ValueError, match="max_model_len"):
            await collect(engine, [5] * 600, name="long")
        with pytest.raises(ValueError, match="does not compile"):
            form = atom_jax.StructuredOutputsParams(regex="(")
            await collect(engine, "go", SamplingParams(structured_outputs=form))
        assert len([output async for output in running][-1].outputs[0].token_ids) == 60
        for name in ("taken", "long"):
            assert (await collect(engine, "ok", name=name))[-1].finished

    asyncio.run(main())


def test_a_grammar_that_is_compiling_holds_up_no_other_request(engine, monkeypatch):
    begun, may_end, define = threading.Event(), threading.Event(), definitions.definition_of
    monkeypatch.setattr(
        definitions, "definition_of", lambda form: (begun.set(), may_end.wait(60), define(form))[2]
    )

    async def main():
        form = atom_jax.StructuredOutputsParams(choice=["yes"])
        slow = asyncio.ensure_future(collect(engine, "go", SamplingParams(guided_decoding=form)))
        await asyncio.to_thread(begun.wait, 60)
        assert (await collect(engine, "go"))[-1].finished
        assert not slow.done()
        may_end.set()
        assert (await slow)[-1].text == "yes"

    asyncio.run(main())


def test_when_the_loop_dies_every_waiter_gets_the_cause(engine, monkeypatch):
    cause = RuntimeError("the GPU fell out")

    def fail(*_):
        raise cause

    async def main():
        waiters = [asyncio.ensure_future(collect(engine, "go", LONG)) for _ in range(7)]
        await asyncio.to_thread(
            tiny.wait_until, lambda: engine._thread.engine.scheduler.replicas[0].state.num_waiting
        )
        monkeypatch.setattr(Runner, "forward", fail)
        later = collect(engine, "go"), engine.check_health(), engine.abort("a")
        errors = await asyncio.gather(*waiters, return_exceptions=True)
        return errors + await asyncio.gather(*later, return_exceptions=True)

    for error in asyncio.run(main()):
        assert isinstance(error, AsyncEngineDeadError)
        assert error.__cause__ is cause
        assert "the GPU fell out" in str(error)
    assert engine.errored


def test_deleting_it_ends_its_thread_and_frees_its_pool(params):
    engine = AsyncLLMEngine(params, **tiny.SIZES)
    asyncio.run(collect(engine, "go"))
    thread, pool = (
        engine._thread._thread,
        engine._thread.engine.executor.runners[0].stages[0].state.kv_cache[0],
    )
    del engine
    assert (thread.is_alive(), pool.is_deleted()) == (False, True)


def test_it_rebuilds_a_pool_that_another_engine_took(engine, params):
    expected = asyncio.run(collect(engine, "go"))[-1].text
    assert asyncio.run(is_idle(engine))
    tiny.engine(params).close()
    assert engine._thread.engine.executor.runners == []
    assert asyncio.run(collect(engine, "go"))[-1].text == expected


@pytest.mark.slow
def test_a_script_may_exit_in_the_middle_of_a_request(folder):
    script = f"""
import asyncio, atom_jax
engine = atom_jax.AsyncLLMEngine({str(folder)!r}, **{tiny.SIZES})
stream = engine.generate("go", atom_jax.SamplingParams(max_tokens=500, ignore_eos=True))
print(asyncio.new_event_loop().run_until_complete(anext(stream)).finished)
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=120) == b"False\n"


def test_engine_args():
    with pytest.raises(TypeError, match="max_num_seqs"):
        AsyncEngineArgs(model="m", max_num_seq=1)
    assert AsyncEngineArgs("m", dtype="float32").max_model_len is None
