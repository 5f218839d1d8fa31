"""A llama.cpp command line works with only the program's name changed, or says what to use."""

import pytest
from mock_hub import MODEL
from serving import Server

RUN = ["-p", "Hello", "-n", 8, "--exact", "--temp", 0]
NEEDLESS = "-ngl -1 -fa on --jinja -b 2048 -ub 512 --n-cpu-moe 20 -cmoe --no-mmap --mlock -ot exps=CPU -t -1 -fa"


def test_flags_that_are_not_needed_are_named_and_change_nothing(hotrow, tiny_llama):
    result = hotrow("run", "-m", tiny_llama, *NEEDLESS.split(), *RUN)
    assert result.stdout == hotrow("run", "-m", tiny_llama, *RUN).stdout
    notices = "".join(line for line in result.stderr.splitlines() if "is not needed" in line)
    assert all(word in notices for word in NEEDLESS.split())


def test_other_spellings_reach_hotrows_flags(hotrow, hub, tiny_llama):
    flags = ["-hf", MODEL, "--exact", "-np", 2, "-c", 64, "--temperature=0.5", "-dev", "none", "--no-ui"]
    with Server(hotrow, *flags, env={"HF_ENDPOINT": hub.url}) as server:
        props = server("/props").json
        assert (props["total_slots"], props["default_generation_settings"]["params"]["temperature"]) == (2, 0.5)
        assert server("/").status == 404


def test_a_value_that_looks_like_a_flag_stays_a_value(hotrow, tiny_llama):
    assert hotrow.json("run", "-m", tiny_llama, "--exact", "-n", 1, "--prompt=-cmoe")["prompt_tokens"] == 5


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--lora a.gguf", "merge"),
        ("-ts 1,1", "CUDA_VISIBLE_DEVICES"),
        ("--mirostat 2", "--min-p"),
        ("-np 2", "hotrow serve"),
        ("-b", "needs a value"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_with_what_to_use(hotrow, tiny_llama, flags, advice):
    assert advice in hotrow.error("run", "-m", tiny_llama, *RUN, *flags.split(), status=2)
