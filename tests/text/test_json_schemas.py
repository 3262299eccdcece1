"""What a JSON schema's masks allow, against Python's `json`, `jsonschema` and pydantic."""

import contextlib
import copy
import enum
import json
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLExecutor

from atom_jax import StructuredOutputsParams as Form
from atom_jax.text.grammar import combine, compile_grammar, json_definition
from atom_jax.text.grammar.checking import Allowance, TextChecker
from atom_jax.text.grammar.matcher import Matcher, StopRules, blank_masks, fill_masks

EOS, THREADS = tiny.ID["</s>"], LLExecutor(1)
PIECES = ["\\/", "://", ":\\/\\/", "/b", "\\u", "u00", "e7o", "d83", '"\\', '7"', "de00"]


@pytest.fixture(scope="module")
def tokenizer(params):
    """With pieces that begin, end or lie within escapes, as those of real vocabularies do."""
    extended = copy.deepcopy(params.tokenizer)
    extended.add_tokens(PIECES)
    return extended


class Walk:
    def __init__(self, tokenizer, form):
        self.grammar, self.tokens = compile_grammar(form, tokenizer, tiny.VOCAB, (EOS,)), []
        self.matcher = Matcher(self.grammar, self.tokens, StopRules([EOS], [EOS], 0))

    def allowed(self):
        masks = blank_masks(self.grammar, 1)
        fill_masks({0: self.matcher}, masks, THREADS)
        return np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little")).tolist()

    def takes(self, tokens):
        return all(t in self.allowed() and not self.tokens.append(t) for t in [*tokens, EOS])

    def at_random(self, rng, favourites=b'"}],'):
        """A whole text, or `None` if it grew long. No mask on the way may be empty."""
        favoured = {EOS, *tiny.byte_ids(favourites), *range(len(tiny.PIECES), tiny.VOCAB)}
        while len(self.tokens) < 400:
            allowed = self.allowed()
            assert allowed, self.grammar.vocabulary.decode_str(self.tokens)
            (token,) = rng.choices(allowed, [30 if t in favoured else 1 for t in allowed])
            if token == EOS:
                return self.grammar.vocabulary.decode_str(self.tokens)
            self.tokens.append(token)


def sampled_texts(tokenizer, form, count=25, **options):
    texts = [Walk(tokenizer, form).at_random(random.Random(n), **options) for n in range(count)]
    assert sum(text is not None for text in texts) > count // 2
    return list(filter(None, texts))


def spelled(tokenizer, *pieces):
    return [
        token
        for piece in pieces
        for token in (
            [tokenizer.convert_tokens_to_ids(piece)] if piece in PIECES else tiny.byte_ids(piece)
        )
    ]


STRINGS = [
    {"type": "string"},
    {"type": "string", "maxLength": 12},
    {"type": "string", "pattern": "^[^!]*$"},
]


@pytest.mark.parametrize("schema", STRINGS, ids=["any", "bounded", "pattern"])
@pytest.mark.parametrize(
    "pieces",
    [
        [r'"Fran\u00e7ois"'],
        [r'"\u00E7\ud83d\uDE00"'],
        [r'"a\/b\\/\"\b\f\n\r\t"'],
        [r'"\u0022\u005c\u007f\u0000"'],
        ['"Fran', "\\u", "00", "e7o", 'is"'],
        ['"\\', "u00", "e", '7"'],
        ['"', "\\u", "d83", "d", "\\u", "de00", '"'],
        ['"x', ":\\/\\/", "a", "\\/", "\\", "/b", '"'],
    ],
)
def test_every_escape_of_json_is_allowed(tokenizer, schema, pieces):
    jsonschema.validate(json.loads("".join(pieces)), schema)
    walk = Walk(tokenizer, Form(json=schema))
    assert walk.takes(spelled(tokenizer, *pieces))
    assert TextChecker(walk.grammar, Allowance()).accepts("".join(pieces))


@pytest.mark.parametrize("ending", [['7"'], ["7", '"']])
def test_a_key_spelled_with_escapes_is_the_declared_key(tokenizer, ending):
    form = Form(json={"type": "object", "properties": {"ç": {"type": "integer"}}})
    key = spelled(tokenizer, r'{"\u00e', *ending, ":")
    assert Walk(tokenizer, form).takes(key + tiny.byte_ids("1}"))
    assert not Walk(tokenizer, form).takes(key + tiny.byte_ids("[]}"))


def test_escapes_in_any_object_and_in_markup(tokenizer):
    text = r'{"\u00e7\/":"\/\ud83d\ude00"}'
    assert Walk(tokenizer, Form(json_object=True)).takes(tiny.byte_ids(text))
    call = combine('start: "<c>" @call "</c>"', {"call": json_definition({"type": "object"})})
    walk = Walk(tokenizer, call)
    walk.tokens += tiny.byte_ids("<c>" + text + "<")  # llguidance spells fixed text its own way
    assert not {*spelled(tokenizer, "\\/", "\\")} & {*walk.allowed()}
    assert not walk.matcher.error


@pytest.mark.parametrize(
    "text", [r'"\u0021"', r'"\ud83d"', r'"\ude00"', r'"\ud83d\u0041"', r'"\x41"', r'"\u00g0"']
)
def test_an_escape_gets_nothing_past_the_schema(tokenizer, text):
    assert not Walk(tokenizer, Form(json=STRINGS[2])).takes(tiny.byte_ids(text))


@pytest.mark.parametrize("pattern", ['^[ç"😀]{1,4}$', r"^[\\/a-c]{2,5}$", "^.{0,3}$"])
def test_text_full_of_escapes_is_valid_and_never_stuck(tokenizer, pattern):
    schema = {"type": "string", "pattern": pattern}
    texts = sampled_texts(tokenizer, Form(json=schema), favourites=b"\\u/d")
    assert any("\\u" in text for text in texts)
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    "extra",
    [
        {"patternProperties": {"^(a|b)$": {"minimum": 5}}, "additionalProperties": False},
        {"patternProperties": {"^a$": {}, "^[bc]$": {"maximum": 3}}, "additionalProperties": False},
        {"patternProperties": {"^a$": {"minimum": 5}, "^z": False}, "additionalProperties": False},
    ],
)
def test_patterns_that_match_only_declared_properties(tokenizer, extra):
    digit = {"type": "integer", "minimum": 0, "maximum": 9}
    schema = {"type": "object", "properties": {"a": digit, "b": digit}, "required": ["a"]} | extra
    for text in sampled_texts(tokenizer, Form(json=schema)):
        jsonschema.validate(json.loads(text), schema)


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


@pytest.mark.parametrize(
    "kind",
    [
        set[bool],
        Annotated[frozenset[Colour], pydantic.Field(min_length=1, max_length=2)],
        dict[Colour, bool],
        dict[Level, set[bool]],
        dict[Literal["a"], bool],
        dict[int, bool],
        dict[uuid.UUID, bool],
        dict[Annotated[str, pydantic.Field(max_length=2)], bool],
        dict[Annotated[str, pydantic.Field(pattern="^a+$")], bool],
        pathlib.Path,
        pydantic.UUID4,
        list[pydantic.UUID1 | None],
        pydantic.SecretStr,
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
    ids=str,
)
def test_a_pydantic_model_accepts_all_that_its_grammar_allows(tokenizer, kind):
    config = pydantic.ConfigDict(extra="forbid")
    model = pydantic.create_model("Model", format=(kind, ...), __config__=config)
    found = [model.model_validate_json(text) for text in sampled_texts(tokenizer, Form(json=model))]
    assert any(one != found[0] for one in found)


def test_a_set_that_needs_several_items_is_refused(tokenizer):
    model = pydantic.create_model("Model", tags=(set[int], pydantic.Field(min_length=2)))
    with pytest.raises(ValueError, match="Use a list"):
        Walk(tokenizer, Form(json=model))


def test_the_advice_on_one_of_works(tokenizer):
    schema = {"oneOf": [{"type": "integer"}, {"type": "number"}]}
    with pytest.raises(ValueError, match="oneOf") as refusal:
        Walk(tokenizer, Form(json=schema))
    advised = json.loads("{" + str(refusal.value).split("add ")[1].split(" at the")[0] + "}")
    assert Walk(tokenizer, Form(json=schema | advised)).takes(tiny.byte_ids("1.5"))


KEYWORDS = ["type", "properties", "patternProperties", "propertyNames", "additionalProperties"]
KEYWORDS += ["required", "format", "enum", "oneOf", "discriminator", "propertyName", "$ref"]
KEYWORDS += ["$defs", "items", "x-guidance", "maxLength", "pattern", "(", "a"]
LEAVES = st.sampled_from(["object", "string", "uuid4", "#", "#/$defs/a", "a", -1, 2, True, None])
NONSENSE = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner),
    max_leaves=8,
)


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from(KEYWORDS), NONSENSE, max_size=3))
def test_a_malformed_schema_is_refused_by_name(tokenizer, schema):
    with contextlib.suppress(TypeError):
        try:
            assert Walk(tokenizer, Form(json=schema)).allowed()
        except ValueError as refusal:
            assert "does not compile" in str(refusal)
