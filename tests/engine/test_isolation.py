"""In the engine, whatever one request brings, the cost and the failure are its own."""

import asyncio
import threading

import pytest
import tiny

from atom_jax import AsyncLLMEngine, SamplingParams
from atom_jax import StructuredOutputsParams as Form
from atom_jax.engine import background, masks
from atom_jax.engine.request_state import RequestState
from atom_jax.engine.threads import in_thread
from atom_jax.text import prompts
from atom_jax.text.detokenizer import Detokenizer
from atom_jax.text.grammar import checking, compile_grammar, trial
from atom_jax.text.grammar.matcher import Matcher

SLOW, QUICK = Form(regex="[a-f]{12}"), Form(regex="[0-9]{12}")
ENDLESS = Form(json={"type": "object", "properties": {f"f{i}": {} for i in range(20_000)}})


def compiled(llm, form):
    return llm._inputs().process_batch("go", SamplingParams(structured_outputs=form))[0].grammar


def chain_of_references(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return Form(json={"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"const": 7}}})


def chain_of_rules(length):
    links = "".join(f'r{i}: r{i + 1} | "x"\n' for i in range(length))
    return Form(grammar=f'start: r0\n{links}r{length}: "7"')


@pytest.mark.parametrize("form", [chain_of_references(1000), chain_of_rules(1500)])
def test_a_deep_grammar_compiles(llm, form):
    (output,) = tiny.run(llm, "go", structured_outputs=form, logit_bias={tiny.byte_ids("7")[0]: 99})
    assert (output.text, output.outputs[0].finish_reason) == ("7", "stop")


def test_a_grammar_that_crashes_its_compiler_is_refused_alone(llm):
    with pytest.raises(ValueError, match=r"Prompt 0: .*too deep or too large"):
        compiled(llm, chain_of_references(60_000))
    assert tiny.run(llm, "go", structured_outputs=Form(choice=["fine"]))[0].text == "fine"


def test_compiling_has_a_time_limit(params, monkeypatch):
    monkeypatch.setattr(trial, "MAX_SECONDS", 0.05)
    monkeypatch.setattr(trial, "QUICK_SECONDS", 0.02)
    with pytest.raises(ValueError, match=r"over 0\.05 s to compile"):
        compile_grammar(ENDLESS, params.tokenizer, tiny.VOCAB, (1,))


def test_a_compilation_is_dropped_when_its_caller_leaves(params, monkeypatch):
    children, start = [], trial.subprocess.Popen
    monkeypatch.setattr(trial, "QUICK_SECONDS", 100)
    monkeypatch.setattr(
        trial.subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1]
    )

    async def main():
        work = in_thread(compile_grammar, ENDLESS, params.tokenizer, tiny.VOCAB, (0,))
        task = asyncio.ensure_future(work)
        await asyncio.to_thread(tiny.wait_until, lambda: children)
        task.cancel()

    asyncio.run(main())
    assert children[0].wait(60) == -9


@pytest.fixture
def gate(llm, monkeypatch):
    """Masks of `SLOW` wait at their fourth token until the gate is set."""
    opened, slow, settle = threading.Event(), compiled(llm, SLOW), Matcher.settle

    def settle_slowly(matcher, mask):
        if matcher.grammar is slow and matcher.num_consumed == 3:
            opened.wait(60)
        settle(matcher, mask)

    monkeypatch.setattr(Matcher, "settle", settle_slowly)
    yield opened
    opened.set()


def add_three(llm):
    """Returns each request's latest result, and a function that steps until some have ended."""
    for name, form in {"slow": SLOW, "quick": QUICK, "plain": None}.items():
        fields = {"seed": 1, "max_tokens": 14, "ignore_eos": True, "repetition_penalty": 1.3}
        llm.add_request(name, "go", SamplingParams(structured_outputs=form, **fields))
    latest = {}

    def run_until(*names):
        while not all(name in latest and latest[name].finished() for name in names):
            latest.update({output.request_id: output.outputs[0] for output in llm.step()})

    return latest, run_until


def test_a_late_mask_delays_only_its_own_request_and_changes_no_token(llm, gate):
    latest, run_until = add_three(llm)
    run_until("quick", "plain")
    assert len(latest["slow"].token_ids) == 3
    gate.set()
    run_until("slow")
    assert tiny.is_idle(llm._engine)
    undisturbed, run_until = add_three(llm)
    run_until("slow", "quick", "plain")
    assert latest == undisturbed


def test_a_mask_has_a_time_limit(llm, gate, monkeypatch):
    latest, run_until = add_three(llm)
    run_until("quick", "plain")
    monkeypatch.setattr(masks, "MAX_PARKED_SECONDS", 0)
    run_until("slow")
    assert latest["slow"].finish_reason == "error"
    assert "to choose one token" in latest["slow"].stop_reason
    assert tiny.is_idle(llm._engine)


@pytest.mark.parametrize("then", ["abort", "rebuild"])
def test_a_parked_sample_survives_an_abort_or_a_new_pool(llm, gate, then):
    latest, run_until = add_three(llm)
    run_until("quick", "plain")
    llm.abort_request("slow") if then == "abort" else llm._engine.executor.free()
    gate.set()
    run_until("slow")
    assert latest["slow"].finish_reason == {"abort": "abort", "rebuild": "stop"}[then]
    assert tiny.is_idle(llm._engine)


def test_checking_stop_strings_has_a_time_limit(llm, monkeypatch):
    monkeypatch.setattr(checking.Allowance, "earn", lambda self, _: setattr(self, "_seconds", -1))
    (output,) = tiny.run(llm, "go", structured_outputs=Form(regex="a,b"), stop=",")
    assert output.outputs[0].finish_reason == "error"
    assert "too slow to check stop strings" in output.outputs[0].stop_reason


class Panic(BaseException):
    """As a Rust library raises it."""


def is_marked(subject):
    """The request to break has seed 13, and `min_tokens=1` for its matcher to know it by."""
    if isinstance(subject, Matcher):
        return subject._stops.min_tokens == 1
    return subject.options.seed == 13


@pytest.mark.parametrize(
    ("owner", "method", "fields"),
    [
        (Detokenizer, "__init__", {}),
        (Detokenizer, "push", {}),
        (Detokenizer, "flush", {}),
        (RequestState, "logprob_entry", {"logprobs": 1}),
        (RequestState, "prompt_entries", {"prompt_logprobs": 1, "max_tokens": 0, "min_tokens": 0}),
        (Matcher, "settle", {"structured_outputs": QUICK}),
    ],
)
@pytest.mark.parametrize("kind", [KeyError, Panic])
def test_a_fault_in_text_handling_ends_that_request_alone(
    llm, monkeypatch, owner, method, fields, kind
):
    plain = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, structured_outputs=SLOW)
    (expected,) = llm.generate("go", plain, use_tqdm=False)
    sound, start = getattr(owner, method), Detokenizer.__init__

    def remember_options(self, decoder, prompt, options, *rest):
        self.options = options
        start(self, decoder, prompt, options, *rest)

    def faulty(self, *arguments, **named):
        result = (remember_options if method == "__init__" else sound)(self, *arguments, **named)
        if is_marked(self):
            raise kind("a quirk")
        return result

    monkeypatch.setattr(Detokenizer, "__init__", remember_options)
    monkeypatch.setattr(owner, method, faulty)
    marked = SamplingParams(**{"seed": 13, "min_tokens": 1, "max_tokens": 4} | fields)
    failed, other = llm.generate(["go ok", "go"], [marked, plain], use_tqdm=False)
    assert failed.outputs[0].finish_reason == "error"
    assert kind.__name__ in failed.outputs[0].stop_reason
    assert other.outputs == expected.outputs
    assert tiny.is_idle(llm._engine)


@pytest.mark.parametrize("form", [str, prompts.RenderedChat, lambda text: {"prompt": text}])
def test_a_huge_text_is_refused_before_it_is_tokenised(llm, monkeypatch, form):
    monkeypatch.setattr(prompts, "encode", lambda *_, **__: pytest.fail("It was tokenised."))
    with pytest.raises(ValueError, match=r"Prompt 0 has 21000000 characters.*max_model_len"):
        llm.generate([form("go " * 7_000_000)])


def test_under_a_long_context_a_text_is_counted_only_as_far_as_needed(params, monkeypatch):
    seen, encode = [], prompts.encode
    monkeypatch.setattr(prompts, "_SLICE_CHARACTERS", 1000)
    monkeypatch.setattr(prompts, "encode", lambda t, s, **k: seen.append(s) or encode(t, s, **k))
    with pytest.raises(ValueError, match="maximum context length of 3000"):
        prompts.parse_prompt("z" * 90_000, params.tokenizer, tiny.VOCAB, "It", 3000)
    assert sum(map(len, seen)) == 4000
    fits = prompts.parse_prompt(" Rivers" * 2999, params.tokenizer, tiny.VOCAB, "It", 3000)
    assert len(fits.token_ids) == 3000


def test_a_large_request_is_queued_in_parts_and_answered_in_order(params, llm, monkeypatch):
    monkeypatch.setattr(background, "_SEQUENCES_A_PART", 2)
    texts, engine = tiny.random_prompts(3, 4, 5, 6, 7), AsyncLLMEngine(params, **tiny.SIZES)
    jobs = engine._thread.inputs.process_batch(
        texts, SamplingParams(temperature=0, ignore_eos=True)
    )

    async def main():
        results = engine._thread.results(background.Stream(final_only=True), jobs)
        return {place: output async for news in results for place, output in news.items()}

    found = asyncio.run(main())
    engine.shutdown()
    assert tiny.ids(found[place] for place in range(5)) == tiny.ids(tiny.run(llm, texts))
