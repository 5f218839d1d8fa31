"""GBNF grammars allow what the same regular expression matches, and nothing else."""

import re

import pytest
from chat_probe import probe, save_chat_tokenizer
from gguf_conversion import convert
from test_chat_template import tokenizer_in
from tiny_models import make_model

# A grammar, the same as a regular expression, and texts on both sides of it.
GRAMMARS = [
    ('root ::= "yes" | "no"', "yes|no", ["yes", "no", "ye", "yesno", ""]),
    ('root ::= [a-c]+ ("," [^,\\n]{2,3})? # a comment\n', r"[a-c]+(,[^,\n]{2,3})?", ["ab", "a,é🙂", "a,x", "a,xxxx"]),
    ('root ::= a{2} b{1,} "c"{0,1}\r\na ::= "\\x41" | "\\u00e9"\r\nb ::= [0-9]', "[Aé]{2}[0-9]+c?", ["Aé12c", "A1"]),
    ('root ::= (\n  "x" space |\n  "y"\n)* "."\nspace ::= | " " space', r"(x *|y)*\.", ["x  yx.", ".", "y ."]),
    ('root ::= . [\\]\\-] "\\""', r'[\s\S][\]\-]"', ['\n]"', '中-"', 'ab"']),
    ('root ::= item? item?\nitem ::= "a"*', "a*", ["", "aaa", "b"]),
]
REFUSED = [
    ('start ::= "a"', "root"),
    ("root ::= missing", "missing"),
    ('root ::= root "a" | "b"', "left"),
    ('root ::= "a', "line 1"),
    ('root ::= "a"\nb ::= [a', "line 2"),
    ("root ::= " + "(" * 5000, "nest"),
    ('root ::= (("a"{1000}){1000}){1000}', "too"),
    ('root ::= "a" root', "no text"),
]


@pytest.fixture
def folder(tmp_path):
    return save_chat_tokenizer(tmp_path)


def allows(folder, grammar: str, texts: list[str]) -> list[bool]:
    replies = [tokenizer_in(folder).encode(text, add_special_tokens=False).ids for text in texts]
    return [result["allowed"] for result in probe(folder, [{"grammar": grammar, "reply": r} for r in replies])]


@pytest.mark.parametrize(("grammar", "pattern", "texts"), GRAMMARS)
def test_a_grammar_allows_what_its_pattern_matches(folder, grammar, pattern, texts):
    assert allows(folder, grammar, texts) == [re.fullmatch(pattern, text) is not None for text in texts]
    walks = probe(folder, [{"grammar": grammar, "walks": 30}])[0]["walks"]
    assert all(re.fullmatch(pattern, walk) for walk in walks) and len(set(walks)) > 1


def test_rules_nest_and_name_tokens(folder):
    texts = ["(()())", "(" * 50 + ")" * 50, "(()", ")("]
    assert allows(folder, 'root ::= ("(" root ")")*', texts) == [True, True, False, False]
    token = tokenizer_in(folder).token_to_id("<|channel|>")
    for grammar in ('root ::= <|channel|> "a"', f'root ::= <[{token}]> "a"'):
        assert allows(folder, grammar, ["<|channel|>a", "a"]) == [True, False]


def test_a_grammar_and_dry_give_the_text_of_llama_cpp(hotrow, llama_cpp, tmp_path):
    model = convert(make_model()).save(tmp_path / "model.gguf")
    flags = ["-m", model, "-p", "abcabc", "-n", 80, "-c", 128, "--temp", 0, "--grammar", 'root ::= [a-e:]* "z"{99}']
    texts = set()
    for dry in ([], ["--dry-multiplier", 0.8], ["--dry-multiplier", 2, "--dry-allowed-length", 1, "--dry-base", 1.2]):
        text = hotrow.json("run", "--exact", *flags, *dry)["text"]
        assert len(text) == 80 and text in llama_cpp("completion", "-no-cnv", "-fa", "off", "-t", 1, *flags, *dry)
        texts.add(text)
    assert len(texts) == 3


def test_a_bad_grammar_is_refused_with_its_cause(folder):
    for (grammar, cause), result in zip(REFUSED, probe(folder, [{"grammar": g} for g, _ in REFUSED]), strict=True):
        assert cause in result.get("error", ""), grammar[:50]
