"""What a request should give: `forward` on plain weights, and the sampler's rules in NumPy.

The reference reads the tokens that the engine wrote, so a near tie cannot send the two apart.
"""

import numpy as np
import subjects
import tiny
from scipy.special import log_softmax
from subjects import CAPTURE, CLOSE, DIGITS, FLOW, GO, LONGEST, OPEN, WORDS

import atom_jax


def read(subject, features, tokens):
    """The logits and the activations at each of these tokens."""
    weights = subject.merged if "adapter" in features else subject.plain
    vector = subject.vector * ("steering" in features)
    hooks = {"capture": CAPTURE}
    hooks["interventions"] = [atom_jax.Intervention("attention", 0, subjects.steer, vector)]
    padded = np.pad(tokens, (0, LONGEST - len(tokens)))
    if "fp8" in subject.case:  # `forward` has no cache to round, so a plain engine stands in
        with tiny.engine(weights, kv_cache_dtype="fp8") as llm:
            found = tiny.run(llm, [padded.tolist()], max_tokens=0, **hooks)[0].activations
        logits = atom_jax.unembed(weights, found["residual", -1])
    else:
        logits, found = atom_jax.forward(weights, padded[None], **hooks)
        logits, found = np.asarray(logits)[0], {at: np.asarray(x)[0] for at, x in found.items()}
    return np.array(logits)[: len(tokens)], {at: x[: len(tokens)] for at, x in found.items()}


def allowed(features, prompt, output):
    """The tokens that may come next."""
    tokens = set(range(len(tiny.PIECES)))
    if "grammar" in features:
        tokens = set(WORDS if len(output) % 2 else DIGITS)
    if "budget" in features:
        reasoned = None
        for token in prompt + output:
            if reasoned is None:
                reasoned = 0 if token == OPEN else None
            else:
                reasoned = None if token == CLOSE else reasoned + 1
        if reasoned is not None and reasoned >= subjects.BUDGET and CLOSE in tokens:
            return {CLOSE}
    if "bad_words" in features:
        tokens &= {*DIGITS, *WORDS} - ({GO, FLOW} if output[-1:] == [FLOW] else {GO})
    return tokens


def adjusted(logits, features, options, prompt, output):
    """The logits that the next token is drawn by, in the order of docs/sampling.md."""
    if "processor" in features:
        logits = logits + subjects.BIAS * np.cos(len(prompt + output) - 1)
    ids, counts = np.arange(len(logits)), np.bincount(np.int32(output), minlength=len(logits))
    penalty = np.where(np.isin(ids, prompt + output), options.repetition_penalty, 1)
    logits = np.where(logits > 0, logits / penalty, logits * penalty)
    logits -= options.frequency_penalty * counts + options.presence_penalty * (counts > 0)
    return np.where(np.isin(ids, list(allowed(features, prompt, output))), logits, -np.inf)


def tolerance(subject):
    """A sum in another order can round a key to the next FP8 value."""
    return 0.1 if "fp8" in subject.case else 2e-3


def assert_close(subject, found, expected, label):
    scale = max(1, np.abs(expected).max() / 10)
    np.testing.assert_allclose(found, expected, atol=tolerance(subject) * scale, err_msg=label)


def check_completion(subject, ask, output, completion):
    features, prompt, generated = ask.features, ask.tokens, completion.token_ids
    options, label = ask.sampling(subject), "+".join(features)
    assert len(generated) == options.max_tokens, (label, completion.stop_reason)
    logits, activations = read(subject, features, prompt + generated[:-1])
    if "capture" in features:
        for site, rows in activations.items():
            assert_close(subject, completion.activations[site], rows, f"{label}: {site}")
    if "prompt_logprobs" in features:
        expected = log_softmax(logits, -1)[np.arange(len(prompt) - 1), prompt[1:]]
        assert_close(subject, tiny.scores(output), expected, f"{label}: prompt logprobs")
    for index, (token, row) in enumerate(zip(generated, logits[len(prompt) - 1 :], strict=True)):
        final = adjusted(row, features, options, prompt, generated[:index])
        least = np.sort(final)[-(options.top_k or 1)]
        assert final[token] > least - tolerance(subject), f"{label}: token {index} of {generated}"
        if "logprobs" in features:
            if "processed" in subject.case:
                row = final
                if options.temperature:
                    row = np.where(final >= least, final / options.temperature, -np.inf)
            found, expected = completion.logprobs[index][token].logprob, log_softmax(row)[token]
            assert_close(subject, found, expected, f"{label}: logprob {index}")


def check_beams(subject, ask, output):
    """Two beams of two tokens are the best pairs that begin with one of the two best tokens."""
    features, prompt, label = ask.features, ask.tokens, "+".join(ask.features)

    def next_logprobs(tokens):
        return log_softmax(read(subject, features, tokens)[0][-1])[: len(tiny.PIECES)]

    first = next_logprobs(prompt)
    totals = [first[t] + next_logprobs([*prompt, t]) for t in np.argsort(first)[-2:]]
    expected = np.sort(totals, axis=None)[:-3:-1]
    assert_close(subject, [beam.cum_logprob for beam in output.sequences], expected, label)


def check_embedding(subject, ask, output):
    """The last token's final hidden state is what the head makes its logits from."""
    logits = np.asarray(subject.plain.weights["head"]["kernel"]) @ output.outputs.data
    if cap := tiny.CONFIGS[subject.name].get("final_logit_softcapping"):
        logits = cap * np.tanh(logits / cap)
    expected = read(subject, ask.features, ask.tokens)[0][-1]
    assert_close(subject, logits, expected, "+".join(ask.features))
