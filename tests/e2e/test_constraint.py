"""Whatever a model samples under a schema, Python's jsonschema accepts it; and usual answers are not ruled out."""

import datetime
import enum
import ipaddress
import json
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from chat_probe import probe, save_chat_tokenizer
from tokenizers import Tokenizer


class Colour(enum.Enum):
    RED = "réd"
    NONE = 0


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(gt=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "wolf"]
    weight: float = pydantic.Field(ge=0.5, lt=90)


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=1, max_length=12)
    colour: Colour | None = None
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    place: tuple[int, bool]
    scores: dict[str, int] = {}
    children: list["Person"] = pydantic.Field([], max_length=2)


class Formats(pydantic.BaseModel):
    day: datetime.date
    moment: datetime.datetime
    time: datetime.time
    span: datetime.timedelta
    id: uuid.UUID
    id4: pydantic.UUID4
    v4: ipaddress.IPv4Address
    v6: ipaddress.IPv6Address
    url: pydantic.AnyUrl


PERSON = {"name": 'Zoë "Z"\n🙂', "colour": "réd", "pet": {"kind": "dog", "weight": 0.5}, "place": [-3, True]}
NESTED = {"anyOf": [{"prefixItems": [{"$ref": "#"}, {"const": n}], "minItems": 2, "items": False} for n in (1, 2)]}
NESTED["anyOf"].append({"type": "null"})
# A schema, and values that it must let through.
SCHEMAS = [
    ({}, [None, -0.5, 1e-7, 10**17, "\x00/\u2028", [[], {}], {"a": {"": [1, "b"]}}]),
    ({"type": "object"}, [{}, {"a": 1, "b": None}]),
    (Person.model_json_schema(), [PERSON, PERSON | {"scores": {"x": 1}, "children": [PERSON]}]),
    ({"type": ["string", "null"], "minLength": 2, "maxLength": 3}, [None, "🙂🙂🙂", "\\\t"]),
    ({"type": "integer", "minimum": -15, "exclusiveMaximum": 1203}, [-15, -1, 0, 999, 1202]),
    ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0.001, 0.999]),
    ({"minimum": -2.25, "maximum": -2.2}, [-2.25, -2.2, -2.21]),
    ({"type": "integer", "minimum": 2**63 - 1, "maximum": 2**64 - 1}, [10**19]),
    ({"type": "number", "multipleOf": 7, "minimum": -20, "maximum": 400}, [-14, 0, 399]),
    ({"enum": [1, 2.5, "a", "abc", None, [1, {"x": 2}]], "maxLength": 2, "maximum": 2}, [1, "a", None]),
    ({"items": {"type": "boolean"}, "minItems": 2, "maxItems": 4}, [[True] * 2, [False] * 4]),
    ({"prefixItems": [{"const": 1}, {"const": 2}], "items": False}, [[], [1], [1, 2]]),
    ({"properties": {"a": {"const": 1}, "b": False, '"': {"const": 2}}}, [{}, {'"': 2}, {"a": 1, '"': 2}]),
    (
        {"properties": {"": {"const": 1}, "a": {"const": 1}}, "required": ["r"], "additionalProperties": {"const": 0}},
        [{"a": 1, "r": 0, "ab": 0, "é": 0}],
    ),
    ({"type": "object", "properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, []),
    ({"allOf": [{"$ref": "#/$defs/a~1%20b"}, {"maximum": 5}], "$defs": {"a/ b": {"minimum": 3}}}, [3, 4.5]),
    ({"oneOf": [{"type": "integer"}, {"enum": ["a", 0.5]}, {"const": "b"}]}, [4, "a", "b"]),
    (NESTED, [[[[None, 1], 2], 1]]),
    ({"pattern": r"^(ab)+$", "minLength": 3, "maxLength": 7}, ["abab", "ababab"]),
    ({"pattern": r"^[A-Zà-ÿ]{2,3}-\d+?(?:\.[^\s\d\"]|\\)?$|^\u4e2d.$"}, ["Aé-12.x", "AB-1\\", "中🙂"]),
    ({"pattern": r"\W\S[\w-]", "maxLength": 4}, ["a+é-"]),
    ({"pattern": r"^([ab]+ ?){2,3}$", "maxLength": 9}, ["ab", "a b ab "]),
    ({"format": "date", "pattern": "-02-"}, ["2024-02-29"]),
    ({"format": "email"}, ["a.b@example.org"]),
    # As zod writes them.
    ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, [True]),
    ({"type": "string", "format": "cuid2", "pattern": "^[0-9a-z]+$"}, ["a1"]),
    ({"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.org$"}, ["a.b@example.org"]),
    ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"const": 1}}, [{}, {"b": 1}]),
    ({"propertyNames": {"pattern": "^x", "maxLength": 3}, "additionalProperties": {"const": 1}}, [{"xyz": 1}]),
    ({"patternProperties": {"^k[0-9]$": {"type": "null"}}, "additionalProperties": False}, [{"k1": None}]),
]
REFUSED = [
    *[({"items": {keyword: {"const": 1}}}, f'"{keyword}" cannot') for keyword in ["not", "if", "contains"]],
    ({"patternProperties": {"a": {}, "b": {}}}, '"patternProperties" cannot'),
    ({"uniqueItems": True}, "uniqueItems"),
    ({"multipleOf": 0.1}, "multipleOf"),
    ({"format": "emoji"}, "format"),
    ({"type": "text"}, "type"),
    ({"minLength": -1}, "minLength"),
    ({"items": 1}, "where a schema should be"),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
    ({"oneOf": [{"const": 1}, {"const": 1.0}]}, "oneOf"),
    ({"oneOf": [{"type": "object", "properties": {"a": {"const": n}}} for n in (1, 2)]}, "oneOf"),
    ({"$ref": "other.json"}, "$ref"),
    ({"anyOf": [{"$ref": "#"}]}, "circle"),
    *[({"pattern": pattern}, "pattern") for pattern in ["a(?=a)", r"(a)\1", r"\b", "(^a)", "a{2,1}", "(", "(" * 999]],
    ({"pattern": "e.{400}"}, "too many ways"),
    ({"minimum": 2, "maximum": 1}, "no JSON value"),
    ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no JSON value"),
    ({"minItems": 10**9}, "too large"),
    ({"pattern": "((a{999}){999}){999}"}, "too large"),
    ({"allOf": [{"anyOf": [{"minimum": i}, {"maximum": -i}]} for i in range(40)]}, "too large"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_tokenizer(tmp_path_factory.mktemp("chat"))


def assert_valid(schema, texts: list[str]) -> None:
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for text in texts:
        assert validator.is_valid(json.loads(text)), (schema, text)


def allowed(folder, schema, texts: list[str]) -> list[bool]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    cases = [{"schema": schema, "reply": tokenizer.encode(text, add_special_tokens=False).ids} for text in texts]
    return [result["allowed"] for result in probe(folder, cases)]


def random_schema(rng: random.Random, depth: int = 0) -> dict:
    def inner():
        return random_schema(rng, depth + 1)

    def some(**keywords) -> dict:
        return {key: value for key, value in keywords.items() if rng.random() < 0.5}

    def bound() -> float:
        return round(rng.uniform(-1, 1) * 10 ** rng.randrange(4), rng.randrange(3))

    def size() -> int:
        return rng.randrange(4)

    def numbers(kind: str) -> dict:
        return {"type": kind} | some(minimum=bound(), exclusiveMaximum=bound(), multipleOf=size() + 1)

    def members() -> dict:
        properties = {name: inner() for name in rng.sample("abc", size())}
        return {"properties": properties} | some(required=rng.sample("abcd", 2), additionalProperties=inner())

    makers = [
        lambda: numbers(rng.choice(["number", "integer"])),
        lambda: some(
            type="string", minLength=size(), maxLength=size() + 1, pattern=rng.choice(["^a*$", "b|^c", r"\D$"])
        ),
        lambda: {"enum": rng.sample([0, 1, 1.5, "", "aa", "b", None, True], 3)},
        lambda: {"type": "array"} | some(items=inner(), prefixItems=[inner()], minItems=size(), maxItems=size() + 1),
        lambda: {"type": "object"} | members(),
        lambda: {"allOf": [members(), members()]},
        lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]},
    ]
    return rng.choice(makers[: 3 if depth == 3 else None])()


def test_every_walk_is_valid(folder):
    results = probe(folder, [{"schema": schema, "walks": 60} for schema, _ in SCHEMAS])
    for (schema, _), result in zip(SCHEMAS, results, strict=True):
        assert len(set(result["walks"])) > 2
        assert_valid(schema, result["walks"])


def test_every_walk_under_a_random_schema_is_valid(folder):
    schemas = [random_schema(random.Random(seed)) for seed in range(400)]
    results = probe(folder, [{"schema": schema, "walks": 8} for schema in schemas])
    assert sum("walks" in result for result in results) > 300
    for schema, result in zip(schemas, results, strict=True):
        assert "walks" in result or "no JSON value" in result["error"] or "oneOf" in result["error"]
        assert_valid(schema, result.get("walks", []))


def test_pydantic_reads_every_format(folder):
    for text in probe(folder, [{"schema": Formats.model_json_schema(), "walks": 100}])[0]["walks"]:
        Formats.model_validate_json(text)


def test_walks_are_valid_with_a_real_vocabulary(smollm):
    schema = Person.model_json_schema()
    assert_valid(schema, probe(smollm, [{"schema": schema, "walks": 5}])[0]["walks"])


def test_valid_values_are_allowed_however_they_are_laid_out(folder):
    for schema, values in SCHEMAS:
        layouts = [{"indent": 2}, {"separators": ",:"}, {}]
        texts = [json.dumps(value, ensure_ascii=False, **layout) for value in values for layout in layouts]
        assert all(allowed(folder, schema, texts)), schema


def test_what_is_unfinished_or_could_go_on_for_ever_is_not(folder):
    texts = [
        '"\\ud83d\\ude42"',
        "[1",
        '"\\ud83d"',
        '"<|im_start|>"',
        "01",
        "[  ]",
        "1 ",
        "[\n" + " " * 41 + "]",
        "1" * 19,
    ]
    assert allowed(folder, {}, texts) == [True] + [False] * 8


def test_nested_alternatives_do_not_multiply(folder):
    assert allowed(folder, NESTED, ["[" * 200 + "null" + ",1],2]" * 100]) == [True]


def random_pattern(rng: random.Random, depth: int = 0) -> str:
    def part() -> str:
        inner = f"({random_pattern(rng, depth + 1)})" if depth < 1 and rng.random() < 0.6 else rng.choice("ab.")
        return inner + rng.choice(["", "?", "*", "+", "{2}", "{2,}", "{0,2}", "{1,3}", "{2,4}"])

    return "|".join("".join(part() for _ in range(rng.randint(1, 2))) for _ in range(rng.randint(1, 2)))


def test_ambiguous_patterns_allow_just_what_python_matches(folder):
    rng = random.Random(0)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    cases, expected = [], []
    for _ in range(60):
        pattern = f"^({random_pattern(rng)})$"
        for text in ("".join(rng.choices("ab", k=size)) for size in range(8)):
            reply = tokenizer.encode(f'"{text}"', add_special_tokens=False).ids
            cases.append({"schema": {"pattern": pattern}, "reply": reply})
            expected.append(re.search(pattern, text) is not None)
    assert [result["allowed"] for result in probe(folder, cases)] == expected
    assert 100 < sum(expected) < 400


@pytest.mark.parametrize("pattern", [r"^(\S+\s*){1,500}$", r"^(\S*\s*){500}$", r"^((\S+\s*){1,20}){1,25}$"])
def test_a_count_of_words_is_followed_to_its_end_with_whole_tokens(folder, pattern):
    texts = [json.dumps(" ".join(["description"] * words)) for words in (500, 501)]
    assert allowed(folder, {"pattern": pattern}, texts) == [True, False]


def test_a_schema_with_too_many_readings_to_follow_still_gets_valid_answers(folder):
    strings = {"anyOf": [{"maxLength": 10 + n} for n in range(10_000)]}
    schema = {"items": strings, "minItems": 30, "maxItems": 30}
    [result] = probe(folder, [{"schema": schema, "walks": 1}])
    assert [type(item) for item in json.loads(result["walks"][0])] == [str] * 30


def test_what_is_not_enforced_is_refused_by_name(folder):
    for (schema, cause), result in zip(REFUSED, probe(folder, [{"schema": s} for s, _ in REFUSED]), strict=True):
        assert cause in result.get("error", ""), schema
