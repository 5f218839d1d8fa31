"""The installed program, library, CMake package and completion."""

import ctypes
import json
import re
import shutil
import subprocess
from ctypes import POINTER, byref, c_bool, c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

import pytest
from cli import BINARY, TIMEOUT
from tiny_models import edit_json

OnText = ctypes.CFUNCTYPE(c_bool, POINTER(ctypes.c_char), c_size_t, c_void_p)


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


LoadOptions = structure(
    context=c_size_t,
    threads=c_size_t,
    device=c_int,
    vram_budget=c_uint64,
    max_kl=c_double,
    exact=c_bool,
    no_speculation=c_bool,
    chat_template=c_char_p,
    on_note=c_void_p,
    user=c_void_p,
)
Options = structure(
    max_tokens=c_size_t,
    temperature=c_float,
    top_k=c_int,
    top_p=c_float,
    min_p=c_float,
    repeat_penalty=c_float,
    seed=c_int64,
    json_schema=c_char_p,
    on_text=OnText,
    user=c_void_p,
)
Answer = structure(
    text=c_char_p,
    size=c_size_t,
    reasoning=c_char_p,
    stop=c_int,
    prompt=c_size_t,
    cached=c_size_t,
    tokens=c_size_t,
    guessed=c_size_t,
    accepted=c_size_t,
)
Logprob = structure(token=ctypes.c_int32, logprob=c_float, bytes=POINTER(ctypes.c_char), size=c_size_t)
TokenLogprobs = structure(sampled=Logprob, top=POINTER(Logprob), top_count=c_size_t)


def run(*command) -> str:
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory) -> Path:
    """Installed in one place and then moved, so that no path can be built in."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BINARY.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "my prefix")


@pytest.fixture(scope="module")
def library_path(prefix) -> Path:
    return next(prefix.rglob("libhotrow.so"))


@pytest.fixture(scope="module")
def library(library_path):
    library = ctypes.CDLL(library_path)
    for function in [
        library.hotrow_version,
        library.hotrow_error_cause,
        library.hotrow_error_fix,
        library.hotrow_report,
    ]:
        function.restype = c_char_p
    library.hotrow_default_options.restype = library.hotrow_model_options.restype = Options
    return library


def test_the_example_builds_against_the_package_and_answers(prefix, hotrow, tiny_llama, tmp_path, monkeypatch):
    run("cmake", "-S", prefix / "share/doc/hotrow/examples", "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    expected = hotrow("run", "-m", model, "-p", "Q: Why? A:", "--temp", 0).stdout
    monkeypatch.setenv("XDG_CACHE_HOME", str(hotrow.cache.parent))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert run(tmp_path / "build" / "ask", model, "Why?") == expected


def test_the_library_exports_just_what_its_header_declares(prefix, library_path, library):
    declared = set(re.findall(r"\b(hotrow_\w+)\(", (prefix / "include/hotrow.h").read_text()))
    assert set(run("nm", "-D", "--defined-only", "-j", library_path).split()) == declared
    assert run(prefix / "bin/hotrow", "--version") == f"hotrow {library.hotrow_version().decode()}\n"


def test_the_library_tokenizes_streams_constrains_and_reports_errors(library, smollm, hotrow):
    model, answer, pieces = c_void_p(), Answer(), []
    assert library.hotrow_load(b"/no/such/model", None, byref(model)) == 1 and not model
    assert b"does not exist" in library.hotrow_error_cause() and library.hotrow_error_fix()
    loading = LoadOptions(context=64, threads=1, device=1, exact=True)
    assert library.hotrow_load(bytes(smollm), byref(loading), byref(model)) == 0
    assert b"KV cache" in library.hotrow_report(model) and not library.hotrow_error_cause()

    text, tokens, count = b"The capital of France is", (ctypes.c_int32 * 3)(-1, -1, -1), c_size_t()
    expected = hotrow.json("tokenize", "-m", smollm, "-p", text.decode())
    assert library.hotrow_tokenize(model, text, tokens, c_size_t(2), byref(count)) == 0
    assert (count.value, list(tokens)) == (len(expected), [*expected[:2], -1])

    def take(piece, size, _):
        pieces.append((piece[:size], library.hotrow_generate(model, text, None, None)))
        return len(pieces) < 3

    options = library.hotrow_default_options()
    options.temperature, options.on_text = 0, OnText(take)
    assert library.hotrow_generate(model, text, byref(options), byref(answer)) == 0
    assert answer.text == b"".join(piece for piece, _ in pieces) and answer.text.startswith(b" Paris")
    assert (answer.stop, answer.tokens, {status for _, status in pieces}) == (3, 3, {2})

    options.on_text, options.json_schema = OnText(), b'{"type": "boolean"}'
    assert library.hotrow_generate(model, text, byref(options), byref(answer)) == 0
    assert json.loads(answer.text) in (True, False) and (answer.stop, answer.cached) == (0, len(expected) - 1)
    refused = {None: b"NULL", b"a\xe9": b"0xE9 at byte offset 1", b"a " * 99: b"the context holds 64"}
    for prompt, cause in (refused | {b"a " * 9999: b"over 4224"}).items():
        assert library.hotrow_generate(model, prompt, None, None) == 2 and cause in library.hotrow_error_cause()
    library.hotrow_free(model)


def test_the_library_stops_at_strings_and_gives_the_log_probabilities_that_run_does(library, smollm, hotrow):
    text, model, answer, options = "One, two, three,", c_void_p(), Answer(), library.hotrow_default_options()
    flags = ["--exact", "-t", 1, "-p", text, "--temp", 0, "-n", 6, "--logprobs", 2]
    expected = hotrow.json("run", "-m", smollm, *flags, "--stop", ", fi")
    loading = LoadOptions(context=64, threads=1, device=1, exact=True)
    assert library.hotrow_load(bytes(smollm), byref(loading), byref(model)) == 0
    assert library.hotrow_set_stop_strings(model, (c_char_p * 1)(b""), c_size_t(1)) == 2
    assert library.hotrow_set_logprobs(model, 21) == 2
    assert library.hotrow_set_stop_strings(model, (c_char_p * 2)(b"never", b", fi"), c_size_t(2)) == 0
    assert library.hotrow_set_logprobs(model, 2) == 0
    options.temperature, options.max_tokens = 0, 6
    positions, count = POINTER(TokenLogprobs)(), c_size_t()
    assert library.hotrow_generate(model, text.encode(), byref(options), byref(answer)) == 0
    assert library.hotrow_logprobs(model, byref(positions), byref(count)) == 0
    assert (answer.text, answer.stop, count.value) == (b" four", 4, 1)
    (theirs,), ours = expected["logprobs"], positions[0]
    assert [(list(one.bytes[: one.size]), one.logprob) for one in [ours.sampled, *ours.top[: ours.top_count]]] == [
        (one["bytes"], pytest.approx(one["logprob"], abs=1e-4)) for one in [theirs, *theirs["top_logprobs"]]
    ]
    assert library.hotrow_set_stop_strings(model, None, c_size_t(0)) == library.hotrow_set_logprobs(model, -1) == 0
    assert library.hotrow_generate(model, text.encode(), byref(options), byref(answer)) == 0
    assert library.hotrow_logprobs(model, byref(positions), byref(count)) == 0
    assert (answer.stop, answer.tokens, count.value) == (1, 6, 0)
    library.hotrow_free(model)


def test_the_library_samples_as_the_model_says_unless_told_otherwise(library, own_llama, hotrow):
    edit_json(own_llama / "generation_config.json", temperature=1.5, top_k=0, repetition_penalty=1.5)
    model, answer, options = c_void_p(), Answer(), library.hotrow_default_options()
    loading = LoadOptions(threads=1, device=1, exact=True)
    assert library.hotrow_load(bytes(own_llama), byref(loading), byref(model)) == 0
    assert b"from the model: temp 1.5, top-k 0" in library.hotrow_report(model)
    own = library.hotrow_model_options(model)
    assert (own.temperature, own.top_k, own.top_p) == (1.5, 0, pytest.approx(0.95))
    options.max_tokens, options.seed = 30, 1
    for flags in ([], ["--temp", 0.8, "--top-k", 40]):
        expected = hotrow.json("run", "-m", own_llama, "--exact", "-p", "abc", "-n", 30, "-s", 1, "-t", 1, *flags)
        assert library.hotrow_generate(model, b"abc", byref(options), byref(answer)) == 0
        assert answer.text.decode() == expected["text"].split("\0")[0]
        options.temperature, options.top_k = 0.8, 40
    library.hotrow_free(model)


def test_the_library_continues_the_assistants_last_message(library, own_llama):
    (own_llama / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}.{% endfor %}A: ")
    model, answer, options, pieces = c_void_p(), Answer(), library.hotrow_default_options(), []
    assert library.hotrow_load(bytes(own_llama), byref(LoadOptions(threads=1, device=1, exact=True)), byref(model)) == 0
    options.temperature, options.max_tokens = 0, 8
    assert library.hotrow_generate(model, b"Why?.A: Since", byref(options), byref(answer)) == 0
    rest = answer.text
    options.on_text = OnText(lambda piece, size, _: pieces.append(piece[:size]) is None)
    messages = (c_char_p * 4)(b"user", b"Why?", b"assistant", b"Since")
    assert library.hotrow_chat(model, messages, c_size_t(2), byref(options), byref(answer)) == 0
    assert rest and (answer.text, b"".join(pieces).split(b"\0")[0]) == (b"Since" + rest, rest)
    library.hotrow_free(model)


def test_the_library_speculates_unless_told_not_to(library, smollm_pack):
    sentence = b" The old fox jumps over a dog."  # eight tokens
    for off in (False, True):
        model, answer, options = c_void_p(), Answer(), library.hotrow_default_options()
        loading = LoadOptions(context=128, threads=1, device=1, no_speculation=off)
        assert library.hotrow_load(smollm_pack["path"].encode(), byref(loading), byref(model)) == 0
        options.temperature, options.max_tokens = 0, 32
        assert library.hotrow_generate(model, sentence * 6, byref(options), byref(answer)) == 0
        assert answer.text == sentence * 4
        assert (0 < answer.accepted <= answer.guessed) == (not off)
        library.hotrow_free(model)


def test_the_library_takes_a_draft_model(library, smollm_pack, tiny_packed):
    model, loading, path = c_void_p(), LoadOptions(context=128, threads=1, device=1), smollm_pack["path"].encode()
    assert library.hotrow_load_with_drafter(path, bytes(tiny_packed), byref(loading), byref(model)) == 1
    assert b"another vocabulary" in library.hotrow_error_cause()
    assert library.hotrow_load_with_drafter(path, path, byref(loading), byref(model)) == 0
    assert b"drafts   from SmolLM2" in library.hotrow_report(model)
    assert library.hotrow_generate(model, b"Once", None, None) == 0
    library.hotrow_free(model)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["ch"], ["chat"]),
        (["chat", "--sy"], ["--system"]),
        (["run", "--mo"], ["--model", "--model-draft"]),
        (["run", "--isa", "s"], ["scalar"]),
    ],
)
def test_bash_completes_commands_and_flags(prefix, words, expected):
    script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _hotrow "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"
    """
    completion = prefix / "share/bash-completion/completions/hotrow"
    assert run("bash", "-c", script, completion, prefix / "bin/hotrow", *words).split() == expected
