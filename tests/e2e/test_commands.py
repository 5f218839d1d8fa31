"""What the commands print, and how they read their flags."""

import pytest
from tiny_models import byte_tokenizer, edit_json

GREEDY = ("--exact", "-p", "hello", "--temp", 0)


def test_the_answer_goes_to_stdout_and_the_report_to_stderr(hotrow, tiny_packed):
    command = ("run", "-m", tiny_packed, "-p", "hello", "-n", 60, "--seed", 1)
    result, fields = hotrow(*command), hotrow.json(*command)
    assert fields["text"] == byte_tokenizer().decode(fields["tokens"])
    assert result.stdout == fields["text"].replace("\r\n", "\n").replace("\r", "\n") + "\n"
    assert (len(fields["tokens"]), fields["prompt_tokens"], fields["stop"]) == (60, 5, "token_limit")
    for part in ["tiny llama", "KL ", "threads", "kernels", "KV cache", "tok/s", "GB/s"]:
        assert part in result.stderr


def test_a_seed_repeats_an_answer(hotrow, tiny_packed):
    def run(*flags):
        return hotrow.json("run", "-m", tiny_packed, "-p", "hello", "-n", 30, *flags)

    unseeded = run()
    assert run("--seed", unseeded["seed"])["tokens"] == unseeded["tokens"]
    assert run()["seed"] != unseeded["seed"]
    assert run("--seed", 1)["tokens"] != run("--seed", 2)["tokens"]
    assert run("--seed", 1, "--temp", 0)["tokens"] == run("--seed", 2, "--top-k", 1)["tokens"]


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("config.json", lambda token, text: {"eos_token_id": token}),
        ("generation_config.json", lambda token, text: {"eos_token_id": [258, token]}),
        ("generation_config.json", lambda token, text: {"eos_token_id": [token, 258]}),
        ("tokenizer_config.json", lambda token, text: {"eos_token": text}),
        ("special_tokens_map.json", lambda token, text: {"eos_token": {"content": text}}),
    ],
)
def test_every_end_of_text_token_stops_the_answer(hotrow, own_llama, name, entry):
    edit_json(own_llama / "config.json", eos_token_id=257)
    tokens = hotrow.json("run", "-m", own_llama, *GREEDY, "-n", 8)["tokens"]
    edit_json(own_llama / name, **entry(tokens[-1], byte_tokenizer().id_to_token(tokens[-1])))
    answer = hotrow.json("run", "-m", own_llama, *GREEDY, "-n", 8)
    assert (answer["tokens"], answer["stop"]) == (tokens[: tokens.index(tokens[-1])], "end_of_text")


def test_a_context_of_0_is_the_models_limit(hotrow, own_llama, texts):
    edit_json(own_llama / "config.json", max_position_embeddings=5000)
    model = ("-m", own_llama, "--exact", "-t", 1)
    bench = ("bench", "-p", 2, "-n", 2, "-r", 1)
    for command in (("run", "-p", "a", "-n", 1), bench):
        assert "5000 tokens" in hotrow(*command, *model, "-c", 0).stderr
    assert "5000 tokens" not in hotrow(*bench, *model).stderr
    edit_json(own_llama / "config.json", max_position_embeddings=600)
    assert hotrow.json("perplexity", *model, "-f", texts["prose"], "--chunks", 1, "-c", 0)["tokens"] == 299


@pytest.mark.parametrize("flag", ["--output", "--work"])
def test_an_empty_path_is_not_the_default(hotrow, tiny_llama, flag):
    assert f"{flag} names no file" in hotrow.error("pack", "-m", tiny_llama, flag, "", status=2)


def test_a_full_context_ends_the_answer_and_says_so(hotrow, tiny_llama):
    assert hotrow.json("run", "-m", tiny_llama, *GREEDY, "-c", 9)["stop"] == "context_full"
    assert "context of 9 tokens is full" in hotrow("run", "-m", tiny_llama, *GREEDY, "-c", 9).stderr


@pytest.mark.parametrize("content", ["one\ntwö", "one\ntwö\n", "\ufeffone\r\ntwö\r\n", "one\rtwö\r"])
def test_a_prompt_file_reads_as_an_editor_shows_it(hotrow, tiny_llama, tmp_path, content):
    path = tmp_path / "my prompt é.txt"
    path.write_bytes(content.encode())
    command = ("run", "-m", tiny_llama, "--exact", "-n", 8, "--seed", 1)
    typed, read = hotrow.json(*command, "-p", "one\ntwö"), hotrow.json(*command, "-f", path)
    assert (read["prompt_tokens"], read["tokens"]) == (8, typed["tokens"])


def test_perplexity_scores_the_second_half_of_each_chunk(hotrow, tiny_packed, tiny_llama, texts):
    scoring = ("-f", texts["prose"], "-c", 64, "--chunks", 3)
    exact = hotrow.json("perplexity", "-m", tiny_llama, "--exact", *scoring)
    packed = hotrow.json("perplexity", "-m", tiny_packed, "--reference", tiny_llama, *scoring)
    assert (exact["chunks"], exact["tokens"], exact["bits_read_per_weight"]) == (3, 93, 16)
    assert packed["reference_perplexity"] == pytest.approx(exact["perplexity"], rel=1e-4)
    assert 0 < packed["kl"] < 0.1 and 0.5 < packed["top1"] <= 1 and packed["bits_read_per_weight"] < 10


def test_bench_reports_speeds_and_memory(hotrow, tiny_packed):
    command = ("bench", "-m", tiny_packed, "-p", 40, "-n", 10, "-t", 1, "--isa", "Scalar")
    fields = hotrow.json(*command)
    for name in ["prefill_tok_s", "decode_tok_s", "decode_gb_s", "stream_gb_s", "peak_rss_bytes"]:
        assert fields[name] > 0
    assert (fields["threads"], fields["isa"], fields["model_bytes"]) == (1, "scalar", tiny_packed.stat().st_size)
    assert hotrow(*command).stdout.count("±") == 2


@pytest.mark.parametrize(("prefill", "decode"), [(0, 8), (8, 0)])
def test_bench_can_leave_out_a_phase(hotrow, tiny_packed, prefill, decode):
    fields = hotrow.json("bench", "-m", tiny_packed, "-p", prefill, "-n", decode)
    assert (fields["prefill_tok_s"] > 0, fields["decode_tok_s"] > 0) == (prefill > 0, decode > 0)


@pytest.mark.parametrize("command", ["run", "pack", "perplexity", "bench", "tokenize"])
def test_each_command_has_help(hotrow, command):
    assert command in hotrow("--help").stdout
    assert "--model" in hotrow(command, "--help").stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "no command"),
        ("walk", "not a command"),
        ("run -p a", "--model"),
        ("run -m MODEL", "one prompt"),
        ("run -m MODEL -p a -f b", "one prompt"),
        ("run -m MODEL -p a --colour", "--colour"),
        ("run -m MODEL -p a stray", "positional"),
        ("run -m MODEL -p a -n 1.5", "whole number"),
        ("run -m MODEL -p a --temp nan", "--temp"),
        ("run -m MODEL -p a -t -2", "--threads"),
        ("run -m MODEL -p a --isa neon", "neon"),
        ("pack -m MODEL --exact", "--exact"),
        ("pack -m MODEL -ngl 3", "n-gpu-layers"),
        ("pack -m MODEL --gemm fp8", "--gemm"),
        ("profile -m MODEL --algo-cache a", "--algo-cache"),
        ("profile -m MODEL --plan-only -n 5", "--tokens has no effect"),
        ("run -m MODEL -p a --exact --bits 5", "--bits has no effect with --exact"),
        ("run -m MODEL -p a -p b", "more than once"),
        ("chat -m MODEL -p a --history b", "--history has no effect"),
        ("perplexity -m MODEL", "-f FILE"),
    ],
)
def test_wrong_usage_exits_with_2(hotrow, tiny_llama, line, cause):
    assert cause in hotrow.error(*[tiny_llama if word == "MODEL" else word for word in line.split()], status=2)
