"""Tokenizers in GGUF files give the ids of the libraries that made their vocabularies."""

import io
import json
import unicodedata
from pathlib import Path

import gguf
import pytest
import sentencepiece
from gguf import TokenType
from test_tokenizer import BYTES, GPT2, LLAMA3, random_text
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import GPT2Tokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer


def write_vocabulary(path: Path, model: str, tokens, architecture="llama", magic=b"GGUF", **keys) -> Path:
    """Each of `keys` names a method of the writer, without its `add_`."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model(model)
    writer.add_token_list(tokens)
    for key, value in keys.items():
        getattr(writer, f"add_{key}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    path.write_bytes(magic + path.read_bytes()[4:])
    return path


def write_byte_level(path: Path, library: Tokenizer, **keys) -> Path:
    document = json.loads(library.to_str())
    added = {token["id"]: token["special"] for token in document["added_tokens"]}
    kinds = {True: TokenType.CONTROL, False: TokenType.USER_DEFINED, None: TokenType.NORMAL}
    ids = range(library.get_vocab_size())
    merges = [" ".join(pair) for pair in document["model"]["merges"]]
    types = [kinds[added.get(index)] for index in ids]
    return write_vocabulary(
        path, "gpt2", [*map(library.id_to_token, ids)], token_types=types, token_merges=merges, **keys
    )


def tokenize(hotrow, model: Path, text: str, *flags: str) -> list[int]:
    path = model.with_name("text.txt")
    path.write_bytes(text.encode())
    return json.loads(hotrow("tokenize", "-m", model, "-f", path, *flags).stdout)


def split(pattern: str):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def cased_words(suffix: str, digits: str):
    upper, lower, opener = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
    words = f"{opener}{upper}*{lower}+{suffix}|{opener}{upper}+{lower}*{suffix}"
    return split(rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+")


# The pre-tokenizers of the models' own tokenizer.json files.
RULES = {
    "gpt-2": [GPT2Tokenizer().backend_tokenizer.pre_tokenizer],
    "olmo": [GPT2],
    "smollm": [pre_tokenizers.Digits(individual_digits=True), GPT2],
    "refact": [pre_tokenizers.Digits(individual_digits=True), GPT2],
    "falcon": [pre_tokenizers.Punctuation("contiguous"), GPT2, split("[0-9][0-9][0-9]")],
    "llama-bpe": [LLAMA3, BYTES],
    "dbrx": [LLAMA3, BYTES],
    "qwen2": [Qwen2Tokenizer().backend_tokenizer.pre_tokenizer],
    "qwen35": [Qwen3_5Tokenizer().backend_tokenizer.pre_tokenizer],
    "gpt-4o": [cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"), BYTES],
    "tekken": [cased_words("", r"\p{N}"), BYTES],
    "pixtral": [cased_words("", r"\p{N}"), BYTES],
    "glm4": [LLAMA3, BYTES],
}
TEXT = random_text(5, 8_000, rare_share=0.05) + " thereThe thethe 1234567 a//\n/b"
# Not pixtral, glm4 and glm5, whose rules llama.cpp has since corrected, nor mellum2, which it has since added.
IN_LLAMA_CPP = """
    gpt-2 phi-2 granite-docling gigachat a.x-4.0 mellum exaone4 jais trillion olmo mpt smollm refact starcoder command-r
    codeshell exaone minerva-7b falcon llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 dbrx smaug-bpe
    chatglm-bpe qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open grok-2 bailingmoe bailingmoe2 llada-moe
    gpt-4o llama4 kanana2 minimax-m2 tekken deepseek-llm deepseek-coder deepseek-v3 hunyuan-dense joyai-llm default
    qwen35
""".split()
# Without what docs/tokenizers.md says that llama.cpp gets wrong: text to compose, marks, case beyond ASCII, U+3000.
PLAIN_TEXT = "".join(
    letter
    for letter in unicodedata.normalize("NFC", random_text(6, 1500, rare_share=0) + " thereThe thethe 1234567").replace(
        "\u3000", ""
    )
    if letter.isascii() or (unicodedata.category(letter)[0] != "M" and letter.lower() == letter.upper())
)


@pytest.fixture(scope="module")
def unsplit() -> str:
    """Its merges cross every kind of word boundary, so that a wrong split gives other ids."""
    library = Tokenizer(models.BPE())
    library.pre_tokenizer = BYTES
    trainer = trainers.BpeTrainer(
        vocab_size=2500,
        special_tokens=["<s>", "</s>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    library.train_from_iterator((random_text(seed, 12, rare_share=0) for seed in range(2000)), trainer)
    document = json.loads(library.to_str())
    vocabulary = document["model"]["vocab"]
    vocabulary.setdefault("Ġthethe", len(vocabulary))  # only ignore_merges reaches it
    return json.dumps(document)


def with_rule(unsplit: str, rule: str) -> Tokenizer:
    library = Tokenizer.from_str(unsplit)
    library.add_tokens(["<left>", "\t\t"])
    library.pre_tokenizer = pre_tokenizers.Sequence(RULES[rule])
    if rule in ("olmo", "qwen2", "qwen35"):
        library.normalizer = normalizers.NFC()
    library.model.ignore_merges = rule in ("llama-bpe", "tekken", "pixtral", "glm4")
    if rule in ("llama-bpe", "tekken", "pixtral"):
        library.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return library


@pytest.mark.parametrize("rule", RULES)
def test_split_rules_match_the_tokenizers_library(hotrow, tmp_path, unsplit, rule):
    library = with_rule(unsplit, rule)
    path = write_byte_level(tmp_path / "a.gguf", library, tokenizer_pre=rule, bos_token_id=0)
    assert tokenize(hotrow, path, TEXT) == library.encode(TEXT).ids
    library.encode_special_tokens = True
    assert (
        tokenize(hotrow, path, TEXT, "--no-bos", "--no-special") == library.encode(TEXT, add_special_tokens=False).ids
    )


@pytest.mark.parametrize(("architecture", "rule"), [("falcon", "falcon"), ("opt", "gpt-2")])
@pytest.mark.parametrize("magic", [b"GGUF", b"PWRI"])
def test_an_absent_rule_follows_the_architecture(hotrow, tmp_path, unsplit, architecture, rule, magic):
    library = with_rule(unsplit, rule)
    path = write_byte_level(tmp_path / "a.gguf", library, architecture=architecture, magic=magic)
    assert tokenize(hotrow, path, TEXT) == library.encode(TEXT).ids
    warned = "no tokenizer.ggml.pre" in hotrow("tokenize", "-m", path, "-p", "a").stderr
    assert warned == (magic == b"GGUF")


def test_every_rule_matches_llama_cpp(hotrow, llama_cpp, tmp_path, unsplit):
    library = Tokenizer.from_str(unsplit)
    for rule in IN_LLAMA_CPP:
        path = write_byte_level(tmp_path / "a.gguf", library, tokenizer_pre=rule, bos_token_id=0)
        actual = tokenize(hotrow, path, PLAIN_TEXT)
        options = ("-f", tmp_path / "text.txt", "--ids", "--no-escape", "--log-disable")
        assert actual == json.loads(llama_cpp("tokenize", "-m", path, *options).splitlines()[-1]), rule


@pytest.mark.parametrize(
    ("architecture", "token", "rule"),
    [
        ("gptoss", "<|call|>", "gpt-4o"),
        ("qwen3", "<think>", "qwen2"),
        ("mistral3", "[INST]", "tekken"),
        ("llama", "[TOOL_CALLS]", "tekken"),
        ("llama", "<|start_header_id|>", "llama-bpe"),
    ],
)
def test_ollama_s_default_rule_stands_for_the_model_s_own(hotrow, tmp_path, unsplit, architecture, token, rule):
    library = with_rule(unsplit, rule)
    library.add_special_tokens([token])
    keys = {"architecture": architecture, "tokenizer_pre": "default", "bos_token_id": 0}
    assert tokenize(hotrow, write_byte_level(tmp_path / "a.gguf", library, **keys), TEXT) == library.encode(TEXT).ids


@pytest.mark.parametrize("space_prefix", [True, False])
@pytest.mark.parametrize("byte_fallback", [True, False])
def test_sentencepiece_matches_its_library(hotrow, tmp_path, space_prefix, byte_fallback):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(random_text(seed, 12, rare_share=0).replace("\0", "") for seed in range(500)),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=byte_fallback,
        add_dummy_prefix=space_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    library = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(library.vocab_size())
    kinds = {
        TokenType.UNKNOWN: library.is_unknown,
        TokenType.CONTROL: library.is_control,
        TokenType.BYTE: library.is_byte,
    }
    path = write_vocabulary(
        tmp_path / "a.gguf",
        "llama",
        [*map(library.id_to_piece, ids)],
        token_scores=[*map(library.get_score, ids)],
        token_types=[next((kind for kind, test in kinds.items() if test(index)), TokenType.NORMAL) for index in ids],
        **({} if space_prefix else {"add_space_prefix": False}),
    )
    for text in [TEXT, "", " ", " the"]:
        assert tokenize(hotrow, path, text, "--no-special") == library.encode(text, add_bos=True)


@pytest.mark.parametrize(
    ("model", "tokens", "keys", "message"),
    [
        ("bert", ["a"], {}, 'the tokenizer "bert" is not supported'),
        ("gpt2", ["a"], {"tokenizer_pre": "chameleon"}, '"chameleon" (tokenizer.ggml.pre) is not supported'),
        ("gpt2", ["a"], {"tokenizer_pre": "gpt-2"}, "no tokenizer.ggml.merges"),
        ("llama", ["a", "b", "c"], {"token_scores": [0.0]}, "scores has 1 values for 3 tokens"),
        ("llama", ["a", "b"], {"token_scores": [0.0, float("nan")]}, "score of token 1"),
        ("llama", ["a", "b"], {"token_types": [1, 9]}, "token 1 has the unknown type 9"),
        ("llama", [b"a", b"\xc3"], {}, "token 1 is not valid UTF-8"),
        ("llama", ["a", "b"], {"bos_token_id": 2}, "bos_token_id is not the id of a token"),
    ],
)
def test_a_bad_vocabulary_is_refused_with_the_cause(hotrow, tmp_path, model, tokens, keys, message):
    path = write_vocabulary(tmp_path / "a.gguf", model, tokens, **keys)
    error = hotrow.error("tokenize", "-m", path, "-p", "a")
    assert str(path) in error and message in error
