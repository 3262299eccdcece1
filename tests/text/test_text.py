"""Detokenising, stops and chat templates, on a model scripted to say particular tokens."""

import dataclasses
import json
import shutil

import pandas as pd
import pytest
import serving
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import ID
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import atom_jax
from atom_jax import SamplingParams
from atom_jax.text.chat import chat_text
from atom_jax.text.detokenizer import Decoder, Detokenizer

HELLO = [{"role": "user", "content": "go"}]


def stream(params, says, prompt="Rivers flow", **fields):
    """The final completion, and the text after each step."""
    llm = tiny.engine(tiny.scripted(params, ["▁flow", *says]))
    llm.add_request(
        "r", prompt, SamplingParams(temperature=0, **{"max_tokens": len(says)} | fields)
    )
    seen = []
    while llm.has_unfinished_requests():
        seen += llm.step()
    assert [output.finished for output in seen] == [False] * (len(seen) - 1) + [True]
    return seen[-1].outputs[0], [output.text for output in seen]


def test_an_emoji_arrives_whole(params):
    _, texts = stream(params, [*tiny.byte_ids("🦉"), "!"])
    assert texts == ["", "", "", "🦉", "🦉!"]
    cut_short, _ = stream(params, ["ok", *tiny.byte_ids("🦉")[:2]])
    assert cut_short.text == "ok"


def test_the_first_word_keeps_its_space(params):
    completion, _ = stream(params, ["▁south"], logprobs=0)
    assert completion.text == " south"
    assert completion.logprobs[0][ID["▁south"]].decoded_token == " south"


def test_a_stop_string_across_tokens(params):
    says = ["ok", "▁EN", "D.", "!"]
    completion, texts = stream(params, says, stop="END")
    assert texts == ["ok", "ok ", "ok "]
    assert (completion.finish_reason, completion.stop_reason) == ("stop", "END")
    completion, _ = stream(params, says, stop_strings=["END"], max_tokens=2)
    assert (completion.text, completion.finish_reason) == ("ok EN", "length")
    completion, _ = stream(params, says, stop="END", max_tokens=3, include_stop_str_in_output=True)
    assert (completion.text, completion.finish_reason) == ("ok END", "stop")
    completion, _ = stream(params, says, stop="END", min_tokens=3)
    assert completion.text == "ok END.!"


@pytest.mark.parametrize("stops", [["abcd", "bc"], ["bc", "abcd"]])
def test_the_stop_string_that_completes_first_wins(params, stops):
    completion, _ = stream(params, ["abcd"], stop=stops)
    assert (completion.text, completion.stop_reason) == ("a", "bc")


def test_every_end_of_sequence_id_stops(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    eos = {"eos_token_id": [ID["!"], ID["D."]]}
    (tmp_path / "generation_config.json").write_text(json.dumps(eos))
    params = atom_jax.load(tmp_path)
    for end in ("!", "D.", "</s>"):
        completion, _ = stream(params, ["ok", end, "▁go"])
        assert (completion.text, completion.token_ids) == ("ok", [ID["ok"], ID[end]])
        assert (completion.finish_reason, completion.stop_reason) == ("stop", None)
    says = ["!", "D.", "</s>", "▁go", "ok"]
    fields = {"ignore_eos": True, "stop_token_ids": [ID["▁go"]]}
    completion, _ = stream(params, says, **fields)
    assert (completion.text, completion.stop_reason) == ("!D.", ID["▁go"])
    fields |= {"skip_special_tokens": False, "include_stop_str_in_output": True}
    assert stream(params, says, **fields)[0].text == "!D.</s> go"


def test_min_tokens_holds_back_the_end(llm):
    fields = {"logit_bias": {ID["</s>"]: 100}, "ignore_eos": False}
    for minimum in (0, 5):
        (output,) = tiny.run(llm, "go", min_tokens=minimum, **fields)
        assert output["token_ids"].index(ID["</s>"]) == minimum == len(output["token_ids"]) - 1


def test_detokenize_off(params):
    completion, _ = stream(params, ["ok"], detokenize=False, logprobs=0)
    assert (completion.text, completion.logprobs[0][ID["ok"]].decoded_token) == ("", None)


@pytest.fixture(scope="module", params=["sentencepiece", "byte-level"])
def tokenizer(request, folder):
    return AutoTokenizer.from_pretrained(folder if request.param == "sentencepiece" else tiny.GPT2)


texts = st.text(st.sampled_from("ab é漢🦉\n\ufffd"), max_size=20)


@settings(max_examples=300)
@given(
    prompt=texts, text=texts, stops=st.lists(st.text("ab é", min_size=1, max_size=3), max_size=3)
)
def test_streamed_pieces_join_to_the_text_before_the_stop(tokenizer, prompt, text, stops):
    backend, text = tokenizer.backend_tokenizer, f"{text}."
    # Whatever the tokenizer puts before a text, such as a space, belongs to the continuation.
    ids = backend.encode(text, add_special_tokens=False).ids
    text = backend.decode([*backend.encode("ok").ids, *ids]).removeprefix("ok")
    detokenizer = Detokenizer(
        Decoder(tokenizer), backend.encode(f"ok{prompt}").ids, SamplingParams(stop=stops)
    )
    shown = []
    for token in ids:
        if detokenizer.push(token):
            break
        shown.append(detokenizer.settled_text)
    for end in range(len(text) + 1):
        if hits := [stop for stop in stops if text[:end].endswith(stop)]:
            text = text[: end - max(map(len, hits))]
            break
    assert detokenizer.text == text
    assert all(text.startswith(piece) for piece in shown)


@settings(max_examples=200)
@given(st.lists(st.integers(0, 268), max_size=9), st.lists(st.integers(0, 319), max_size=30))
def test_any_tokens_decode_without_taking_text_back(tokenizer, prompt, ids):
    detokenizer, text = Detokenizer(Decoder(tokenizer), prompt, SamplingParams()), ""
    for token in [*ids, *tokenizer.encode("go ok", add_special_tokens=False)]:
        detokenizer.push(token)
        assert detokenizer.text.startswith(text)
        text = detokenizer.text
    assert text.endswith(" ok")


@pytest.mark.parametrize(
    ("decoder", "pieces"),
    [
        (decoders.Metaspace(), ["▁", "▁e4", "▁N", "f3"]),
        (decoders.WordPiece(), ["e4", "N", "##f3"]),
        (None, ["e4", "Nf3"]),
        (
            decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]),
            ["<0x20>", "<0x65>", "<0x20>", "<0xC3>", "<0xA9>"],
        ),
    ],
)
def test_a_vocabulary_without_punctuation(decoder, pieces):
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(["<unk>", *pieces]))}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoder
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    ids, decoder = [vocabulary[piece] for piece in pieces], Decoder(tokenizer)
    expected = tokenizer.decode(ids * 2).removeprefix(tokenizer.decode(ids))
    detokenizer = Detokenizer(decoder, ids, SamplingParams())
    for token in ids:
        detokenizer.push(token)
    detokenizer.flush()
    assert detokenizer.text == b"".join(map(decoder.bytes_of, ids)).decode() == expected


def test_a_replacement_character_that_the_model_wrote_is_kept(params):
    assert stream(params, ["ok", *tiny.byte_ids("\ufffd")])[0].text == "ok\ufffd"


def test_a_seed_of_minus_one_is_no_seed(llm):
    outputs = tiny.run(llm, ["go"] * 3, seed=-1, temperature=2)
    assert len({tuple(ids) for ids in tiny.ids(outputs)}) == 3


def test_an_offline_chat_stops_in_its_answer(params):
    call = '<tool_call>{"name": "f", "arguments": {"a": "b.c"}}</tool_call>'
    llm = tiny.engine(serving.saying(params, ["<think>Hm.</think>", call, "Yes. No."]))
    options = {"tools": [{"type": "function", "function": {"name": "f"}}]}
    options["chat_template"] = tiny.CHAT_TEMPLATE + "{# <tool_call> #}"
    (output,) = llm.chat(HELLO, SamplingParams(stop="."), **options)
    assert output.text == f"<think>Hm.</think>{call}Yes"
    (by_keywords,) = llm.chat(HELLO, SamplingParams(stop="."), chat_template_kwargs=options)
    assert by_keywords.text == output.text
    assert llm.generate(output.prompt, SamplingParams(stop="."))[0].text == "<think>Hm"


def calling(content, arguments, name="f"):
    call = {"id": "a", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def showing(call, when="m.tool_calls is defined"):
    """A template that shows a message's calls, or else its content."""
    return (
        f"{{% for m in messages %}}{{% if {when} %}}{{% for c in m.tool_calls %}}"
        f"{{{{ {call} }}}}{{% endfor %}}"
        "{% else %}{{ m.content + '' }}{% endif %};{% endfor %}"
    )


AS_DICT = "c.function.name + c.function.arguments | tojson"
AS_TEXT = "c.function.name + c.function.arguments"
TEMPLATES = {
    "dicts": showing(AS_DICT),
    "text": showing(AS_TEXT),
    "prints": showing("c.function.name ~ c.function.arguments"),
    "null content": showing(AS_DICT, when="m.content is none"),
    "null content, text": showing(AS_TEXT, when="m.content is none"),
}


@pytest.mark.parametrize("arguments", ['{"a": "é"}', {"a": "é"}])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_call_reaches_the_prompt_whatever_the_template_expects(params, template, arguments):
    def rendered(*messages):
        return chat_text(params.tokenizer, messages, "It", chat_template=TEMPLATES[template])

    for content in (None, ""):
        assert rendered(*HELLO, calling(content, arguments)) == 'go;f{"a": "é"};'
    both = rendered(calling(None, arguments), calling("So.", arguments, name="g"))
    assert both.replace("So.;", "") == 'f{"a": "é"};g{"a": "é"};'
    assert ("So." in both) == template.startswith("null content")


def test_a_template_that_knows_no_calls_shows_them_as_content(params):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    text = chat_text(params.tokenizer, [calling("So.", '{"a": 1}')], "It", chat_template=template)
    assert text == 'So.\n{"name": "f", "parameters": {"a": 1}}'


@pytest.mark.parametrize("fault", ["1 + messages", "1 // 0", "messages[0].no.field"])
def test_a_template_that_fails_is_named(params, fault):
    for messages in (HELLO, [calling(None, {})]):
        with pytest.raises(ValueError, match="It was refused by the chat template"):
            chat_text(params.tokenizer, messages, "It", chat_template=f"{{{{ {fault} }}}}")


def test_an_empty_list_of_tools_is_no_tools(llm):
    template = "{% if tools is not none %}Tools. {% endif %}{{ messages[0].content }}"
    assert llm.chat(HELLO, tools=[], chat_template=template)[0].prompt == "go"


@pytest.mark.parametrize("as_text", [False, True])
def test_conversations_from_parquet_equal_lists(llm, tmp_path, as_text):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    spell = json.dumps if as_text else dict
    conversations = [
        [{"role": "user", "content": parts("a", "b")}, calling(None, spell({"days": 3, "x": 0.5}))],
        [calling(parts("c"), spell({"cities": ["Oslo", "Rome"]})), calling(None, spell({}))],
        [{"role": "tool", "content": parts("d"), "tool_call_id": "a"}],
    ]
    pd.DataFrame({"messages": conversations}).to_parquet(tmp_path / "chats.parquet")
    column = pd.read_parquet(tmp_path / "chats.parquet")["messages"]

    def prompts(messages):
        template = "{{ messages | tojson(sort_keys=true) }}"
        outputs = llm.chat(messages, SamplingParams(max_tokens=0), chat_template=template)
        return [output.prompt for output in outputs]

    assert prompts(column) == prompts(conversations)
    assert prompts(column[1]) == prompts(conversations[1])


def test_a_rendered_chat_gets_one_bos(llm):
    tokenizer = llm.get_tokenizer()
    rendered = tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    (chatted,), (generated,) = llm.chat(HELLO), llm.generate(rendered)
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert chatted.prompt_token_ids == generated.prompt_token_ids == expected
    assert expected.count(ID["<s>"]) == 1
    assert llm.generate("Rivers")[0].prompt_token_ids == [ID["<s>"], ID["▁Rivers"]]


def test_chat_options_reach_the_template(llm):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    untidy = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": []},
    ]
    tools = [{"type": "function", "function": {"name": "f"}}]
    outputs = llm.chat(
        [HELLO, untidy], tools=tools, chat_template_kwargs={"enable_thinking": False}
    )
    assert [output.prompt for output in outputs] == [
        "<s>tools=1;user:go;assistant:<think></think>",
        "<s>tools=1;system:a\nb;assistant:;assistant:<think></think>",
    ]
    (output,) = llm.chat(HELLO, add_generation_prompt=False, continue_final_message=True)
    assert output.prompt == "<s>user:go"
    assert llm.chat(HELLO, chat_template="{{ messages[0].content }}!")[0].prompt == "go!"


@pytest.mark.parametrize(
    ("conversation", "message"),
    [
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url.*Only text"),
        ([{"role": "villain", "content": "x"}], "No villains"),
        ([{"content": "x"}], "'role'"),
        ([{"role": "user", "text": "x"}], "no 'content'"),
        ([{"role": "user", "content": float("nan")}], "nan"),
        ([{"role": "assistant", "tool_calls": 1}], "list of dicts"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], "A call is"),
        ([], "at least one message"),
    ],
)
def test_a_bad_conversation_is_refused(llm, conversation, message):
    with pytest.raises((ValueError, TypeError), match=f"Conversation 1.*{message}"):
        llm.chat([HELLO, conversation])


def test_without_a_tokenizer(params):
    llm = tiny.engine(dataclasses.replace(params, tokenizer=None))
    assert tiny.run(llm, [5, 6])[0].text == ""
    for call in (
        lambda: llm.generate("go"),
        lambda: tiny.run(llm, [5], stop="x"),
        llm.get_tokenizer,
    ):
        with pytest.raises(ValueError, match="tokenizer"):
            call()
    with pytest.raises(ValueError, match="no chat template"):
        llm.chat(HELLO)


def test_spaces_between_special_tokens():
    backend = Tokenizer(models.WordLevel({"go": 0, "<a>": 1, "<b>": 2}))  # it joins with spaces
    backend.add_special_tokens(["<a>", "<b>"])
    decoder = Decoder(PreTrainedTokenizerFast(tokenizer_object=backend))
    for spaces, expected in [(True, " <a> <b> go"), (False, " <a><b> go")]:
        options = SamplingParams(skip_special_tokens=False, spaces_between_special_tokens=spaces)
        detokenizer = Detokenizer(decoder, [0], options)
        for token in (1, 2, 0):
            detokenizer.push(token)
        assert detokenizer.text == expected
