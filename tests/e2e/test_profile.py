"""hotrow profile: its counts, its file, its plans and its page; and run --trace."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from gguf_conversion import convert
from gguf_files import Type
from powerinfer_files import Reference, make_powerinfer, save_powerinfer
from test_predictors import relu_model
from tiny_models import byte_tokenizer, make_model, save, save_model
from transformers import PreTrainedTokenizerFast

QUICK = ["-t", 1, "--cpu-bandwidth", 40, "--kl-tokens", 0]
KINDS = [("moe", []), ("moe", ["--exact"]), ("stored", []), ("powerinfer", []), ("relu", [])]
PROSE = "The river rises in the hills and flows north through three counties, past several old mills, to the sea."
DIGITS = "".join(str(n * n % 7) for n in range(120))
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "attention_multiplier": 0.25, "residual_multiplier": 0.3}
LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant] "
CHATS = [
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où est le café ?"}],
    [
        {"role": "system", "content": "Count."},
        {"role": "user", "content": "1, 2"},
        {"role": "assistant", "content": "3"},
    ],
]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def profile(shared_hotrow):
    return lambda model, *flags: shared_hotrow.json("profile", "-m", model, *QUICK, *flags)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "moe", "granitemoe", torch.float32, **EXPERTS)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    model = make_model(hidden_size=96, intermediate_size=160)
    return convert(model).with_types(Type.Q8_0).save(tmp_path_factory.mktemp("models") / "stored.gguf")


@pytest.fixture(scope="module")
def powerinfer(tmp_path_factory):
    return save_powerinfer(make_powerinfer("llama"), tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def relu(tmp_path_factory):
    """Its pack has packed rows in one layer's FFN, and a neuron predictor in the other's."""
    return save(relu_model("opt", [False, True]), tmp_path_factory.mktemp("models") / "relu")


def cpu_bytes_in(bench):
    return 1e9 * (bench["decode_gb_s"] - bench["gpu_decode_gb_s"]) / bench["decode_tok_s"]


@pytest.mark.parametrize(("model", "flags"), [*KINDS, ("tiny_packed", []), ("smollm", [])])
def test_bytes_for_each_token_agree_with_the_kernels(request, shared_hotrow, profile, texts, model, flags):
    model, text = request.getfixturevalue(model), ["-f", texts["code"], "-n", 64, *flags]
    counted = cpu_bytes_in(shared_hotrow.json("bench", "-m", model, "-p", 0, "-r", 1, "-t", 1, *text))
    study = profile(model, *text, "--depth", 32)
    assert study["measured"]["bytes_per_token"] == pytest.approx(counted, rel=0.02)
    assert study["cpu_bytes_per_token"] == pytest.approx(counted, rel=0.02)
    assert study["predicted_tok_s"] == pytest.approx(40e9 / counted, rel=0.02)


def test_expert_counts_match_pytorch(profile, write, tmp_path):
    model = make_model("granitemoe", intermediate_size=144, **EXPERTS)  # PyTorch wants rows of whole vectors
    expected = []
    for layer in model.model.layers:
        (router,) = layer.block_sparse_moe.router.parameters()
        layer.post_attention_layernorm.register_forward_hook(
            lambda _, __, x, router=router: expected.append(
                (x @ router.T).topk(2).indices.flatten().bincount(minlength=8)
            )
        )
    model(torch.tensor([byte_tokenizer().encode(PROSE).ids]))
    study = profile(save(model, tmp_path / "model"), "--exact", "-f", write("a.txt", PROSE))
    assert [layer["expert_uses"] for layer in study["layers"]] == [counts.tolist() for counts in expected]
    assert study["matrices"]["down"]["skipped"] == pytest.approx(0.75, abs=1e-4)
    assert "recall" not in study["matrices"]["all"] and study["cards"] == []


def test_neuron_picks_recall_and_precision_match_numpy(shared_hotrow, profile, powerinfer, write):
    fired = []

    class Watched(Reference):
        def feed_forward(self, block, x, predictor_input):
            fired.append(self.linear(block + "ffn_gate", x) > 0)
            return super().feed_forward(block, x, predictor_input)

    text = write("a.txt", PROSE)
    ids = json.loads(shared_hotrow("tokenize", "-m", powerinfer, "-f", text).stdout)
    selected = Watched(make_powerinfer("llama"), ids).selected
    study = profile(powerinfer, "-f", text, "--rows", "--exact")
    for layer, picked, fires in zip(study["layers"], selected, fired, strict=True):
        assert np.abs(np.array(layer["neurons"]["picks"]) - picked.sum(0)).sum() <= 2  # scores at the threshold
        picked, fires = picked[7::8], fires[7::8]
        assert layer["neurons"]["recall"] == pytest.approx((picked & fires).sum() / fires.sum(), abs=0.003)
        assert layer["neurons"]["precision"] == pytest.approx((picked & fires).sum() / picked.sum(), abs=0.003)


def test_speed_against_kl_is_measured_and_names_its_reference(shared_hotrow, tiny_llama, tiny_packed, powerinfer):
    references = {tiny_llama: "source weights", tiny_packed: "read in full", powerinfer: "every neuron"}
    for model, reference in references.items():
        study = shared_hotrow.json("profile", "-m", model, "-t", 1, "-n", 128)
        points = study["quality"]["points"]
        assert reference in study["quality"]["reference"] and study["cpu"]["measured"]
        assert all(a["bits_read_per_weight"] > b["bits_read_per_weight"] for a, b in pairwise(points))
        assert 0 < points[0]["kl"] < points[-1]["kl"]
        (used,) = (point for point in points if point["in_use"])
        assert used["bits_read_per_weight"] == pytest.approx(study["bits_read_per_weight"], rel=0.01)
        assert used["predicted_tok_s"] == pytest.approx(study["predicted_tok_s"])


def test_profiles_merge_and_survive_moving_the_model(profile, shared_hotrow, moe, write, tmp_path):
    a, b, both = (tmp_path / f"{name} 1.profile" for name in ("a", "b", "both"))
    first = profile(moe, "-f", write("a.txt", PROSE), "-o", a, "--rows")
    second = profile(moe, "-f", write("b.txt", DIGITS), "-o", b, "--rows")
    moved = shutil.copy(shared_hotrow.json("pack", "-m", moe)["path"], tmp_path / "moved.hotrow")
    merged = profile(moved, "--merge", a, b, "-o", both, "--rows")
    assert merged["measured"]["tokens"] == len(PROSE) + len(DIGITS)
    for counts in (lambda layer: layer["expert_uses"], lambda layer: layer["qkv"]["rows"][0]["coarse"]):
        one, other, total = (np.array(counts(study["layers"][1])) for study in (first, second, merged))
        assert (one + other == total).all() and (one != other).any()
    assert profile(moe, "--profile", both, "--rows")["layers"] == merged["layers"]
    assert profile(moe, "--merge", a, "-f", tmp_path / "b.txt", "--rows")["layers"] == merged["layers"]


def test_a_wrong_profile_is_refused_by_name(profile, shared_hotrow, moe, tiny_llama, tiny_packed, write, tmp_path):
    def refusal(model, path, *flags):
        return shared_hotrow.error("run", "-m", model, "-p", "a", "-n", 1, "--profile", path, *flags)

    saved = tmp_path / "saved"
    profile(tiny_packed, "-n", 20, "-o", saved)
    assert "is a profile of tiny llama (" in (message := refusal(moe, saved)) and "not of moe (" in message
    assert "another way" in refusal(tiny_llama, saved, "--exact")
    content = saved.read_bytes()
    assert "profile of version 2" in refusal(tiny_packed, write("later", content[:64] + b"\2" + content[65:]))
    assert "damaged" in refusal(tiny_packed, write("flipped", content[:256] + b"\xff" + content[257:]))
    assert "truncated" in refusal(tiny_packed, write("short", content[:-64]))
    for other in (tiny_packed, write("empty", "")):
        assert "is not a hotrow profile" in refusal(tiny_packed, other)

    profile(moe, "-n", 20, "--exact", "-o", saved)
    assert "experts only" in shared_hotrow("run", "-m", moe, "-p", "a", "-n", 1, "--profile", saved).stderr
    assert "another way" in shared_hotrow.error("profile", "-m", moe, "--merge", saved)


def test_outputs_never_replace_inputs(shared_hotrow, own_llama, write):
    text = write("a.txt", PROSE)
    for target in (text, own_llama / "model.safetensors"):
        for command in (["profile", "-o"], ["profile", "--html"], ["run", "--trace"]):
            assert "would overwrite" in shared_hotrow.error(*command, target, "-m", own_llama, "-f", text, status=2)


def test_a_profile_leaves_the_cpu_less_of_similar_text(profile, shared_hotrow, gpu, tmp_path, write):
    model = make_powerinfer("llama", width=256, neurons=4096)
    path, saved = save_powerinfer(model, tmp_path, counts=np.ones((2, 4096))), tmp_path / "saved"
    profile(path, "-f", write("a.txt", DIGITS), "-o", saved)
    flags = ["-f", write("b.txt", DIGITS[::-1]), "-n", 12, "-c", 16, "--vram-budget", "4MiB"]
    study = profile(path, *flags, "--profile", saved, "--depth", 6)
    assert study["cpu_bytes_per_token"] < 0.85 * study["without_profile"]["cpu_bytes_per_token"]
    bench = ["bench", "-m", path, "-p", 0, "-r", 1, "-t", 1, *flags]
    for planned, placing in ((study, ["--profile", saved]), (study["without_profile"], [])):
        counted = cpu_bytes_in(shared_hotrow.json(*bench, *placing, env=gpu))
        assert planned["cpu_bytes_per_token"] == pytest.approx(counted, rel=0.05)


def test_text_files_read_the_same_however_they_are_saved(profile, shared_hotrow, tiny_packed, write):
    text = "naïve café — " * 1500 + "\nend\n"  # longer than one piece
    clean = profile(tiny_packed, "-f", write("a.txt", text))
    assert clean["measured"]["tokens"] == len(text.encode()) - 1
    assert profile(tiny_packed, "-f", write("b.txt", "\ufeff" + (text + "\n").replace("\n", "\r\n"))) == clean
    assert "named as JSON" in shared_hotrow.error("profile", "-m", tiny_packed, "-f", write("a.json", "[\n]"))
    problems = {b"": "no tokens", "a".encode("utf-16"): "UTF-16", b"a\nb\xe9c": "line 2: the byte 0xE9"}
    for content, problem in problems.items():
        assert problem in shared_hotrow.error("profile", "-m", tiny_packed, "-f", write("bad.txt", content))


def test_a_chat_log_is_rendered_as_the_model_would_see_it(profile, shared_hotrow, tiny_packed, write):
    def counts(name, records, newline="\n"):
        log = write(name, "".join(json.dumps(record) + newline for record in records))
        return profile(tiny_packed, "-f", log, "--chat-template", write("t.jinja", TEMPLATE), "--rows")["layers"]

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), chat_template=TEMPLATE)
    expected = counts("a.jsonl", [{"text": tokenizer.apply_chat_template(chat, tokenize=False)} for chat in CHATS])
    assert counts("b.jsonl", [{"messages": chat} for chat in CHATS]) == expected
    assert counts("c.log", CHATS, "\r\n\r\n") == expected
    assert counts("d.JSONL", CHATS[0] + CHATS[1]) == expected
    for line, problem in (
        ("{", "line 2: "),
        ('{"a": 1}', "line 2: it has no"),
        (json.dumps(CHATS[0]), "no chat template"),
    ):
        log = write("bad.jsonl", '{"text": "a"}\n' + line)
        assert problem in shared_hotrow.error("profile", "-m", tiny_packed, "-f", log)


def test_a_config_alone_is_planned_for_a_card(profile, shared_hotrow, write):
    config = write("config.json", json.dumps(LLAMA_70B))
    study = profile(config, "--plan-only", "--bits", 4.8, "--gpu", "RTX 3060")
    assert study["measured"] is None and "4.8 bits" in study["assumptions"][0]
    assert study["model"]["bytes"] == pytest.approx(70.55e9 * 4.8 / 8, rel=0.005)
    assert 10.9 * 2**30 < study["vram_bytes"] <= 11 * 2**30 >= study["whole_layers"]["vram_bytes"]
    assert study["cpu_only"]["predicted_tok_s"] < study["whole_layers"]["predicted_tok_s"] < study["predicted_tok_s"]
    total = study["cpu_bytes_per_token"] + study["gpu_bytes_per_token"]
    assert total == pytest.approx(study["cpu_only"]["cpu_bytes_per_token"])
    by_hand = profile(config.parent, "--plan-only", "--bits", 4.8, "--vram-budget", 11, "--gpu-bandwidth", 360)
    assert by_hand["predicted_tok_s"] == study["predicted_tok_s"]
    assert "rtx4090" in shared_hotrow.error("profile", "-m", config, "--plan-only", "--gpu", "voodoo2", status=2)


def test_a_header_alone_is_planned_like_its_file(profile, shared_hotrow, stored, moe, write):
    header = write("stored.gguf", stored.read_bytes()[:12000])
    whole, alone = (profile(path, "--plan-only", "--gpu", "rtx4090") for path in (stored, header))
    assert alone["cards"] == whole["cards"] == profile(stored, "-n", 8)["cards"]
    for model in (header, moe / "config.json"):  # the kernels are timed on blank weights
        summary = shared_hotrow("profile", "-m", model, "--plan-only", "-t", 1).stdout
        assert "predicted" in summary and "were timed on this machine" in summary


PLANNED_PC = ("--plan-only", "--gpu", "rtx4090")


def test_the_first_line_says_whether_it_runs_and_names_a_size_that_would(profile, shared_hotrow, browser, write):
    config = write("70b.json", json.dumps(LLAMA_70B))
    page = config.with_suffix(".html")
    small = profile(config, *PLANNED_PC, "--ram", 8, "--html", page)
    assert not small["fits"] and small["verdict"].startswith("No: with RTX 4090 it needs")
    browser.open(page)
    assert browser.text("#verdict") == small["verdict"] and browser.text(".tile strong") == "Too big"
    bits = small["bits_that_fit"]
    assert f"--bits {bits} would fit" in small["verdict"]
    fitting = [profile(config, *PLANNED_PC, "--ram", 8, "--bits", size)["fits"] for size in (bits, bits + 0.3)]
    assert fitting == [True, False]
    assert "No pack of it would fit" in profile(config, "--plan-only", "--device", "cpu", "--ram", 8)["verdict"]
    summary = shared_hotrow("profile", "-m", config, *PLANNED_PC, "--ram", 64, "--cpu-bandwidth", 40).stdout
    assert summary.startswith("Yes: with RTX 4090 it fits in 64.00 GiB of RAM")


def test_prompts_depth_clients_and_drafts_are_predicted_beside_experts_by_layer(profile, write):
    shape = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "intermediate_size": 6144}
    rest = {"model_type": "qwen3_moe", "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
    config = write("30b.json", json.dumps(shape | experts | rest))
    study = profile(config, "--plan-only", "--gpu", "rtx3060", "--ram", 64, "-c", 8192, "--parallel", 4)
    rate, alone = study["predicted_tok_s"], study["cpu_only"]
    assert study["predicted_deep_tok_s"] < rate < study["predicted_parallel_tok_s"] < 4 * rate
    assert rate <= study["predicted_drafted_tok_s"] * 1.001 < 2.4 * rate
    assert study["predicted_prefill_tok_s"] > alone["predicted_prefill_tok_s"] > alone["predicted_tok_s"]
    by_layer = study["experts_by_layer"]
    assert by_layer["layers_led_by_gpu"] == 48 and by_layer["vram_bytes"] <= study["gpu"]["budget_bytes"]
    assert by_layer["cpu_bytes_per_token"] < study["whole_layers"]["cpu_bytes_per_token"]
    assert study["cache_bytes"] >= 4 * 8192 * 48 * 2 * 512 * 2


def test_the_page_works_offline_and_keeps_a_name_as_text(profile, browser, write, tmp_path):
    name = "<script>alert(1)<!--<img src=x> {data} &amp;"
    page = tmp_path / "page.html"
    study = profile(write(f"{name}.json", json.dumps(LLAMA_70B)), *PLANNED_PC, "--ram", 64, "--html", page)
    assert page.stat().st_size < 3e6
    browser.open(page)
    assert browser.text("h1") == name and browser.evaluate("document.scripts.length + document.images.length") == 2

    def shown():
        return float(browser.text(".tile strong").removesuffix("tok/s")), browser.text("#budget")

    picture = "document.querySelector('canvas').toDataURL() + document.querySelector('#split').innerHTML"
    before = browser.evaluate(picture)
    assert shown() == (pytest.approx(study["predicted_tok_s"], abs=0.006), "23.0 GiB")
    browser.click("#vram", 0.002)
    assert shown() == (pytest.approx(study["cpu_only"]["predicted_tok_s"], abs=0.006), "0 B")
    browser.click("#vram", 0.998)
    assert shown()[0] > 5 * study["predicted_tok_s"] and browser.evaluate(picture) != before
    assert browser.requests() == [page.as_uri()] and browser.complaints() == []
    browser.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))")
    assert browser.evaluate("typeof ran") == "undefined" and browser.complaints() != []


@pytest.mark.parametrize(("model", "flags"), KINDS)
def test_the_page_of_each_kind_of_model_fits_a_phone(request, shared_hotrow, browser, tmp_path, model, flags):
    page = tmp_path / "page.html"
    shared_hotrow("profile", "-m", request.getfixturevalue(model), "-t", 1, "-n", 32, "--html", page, *flags)
    browser.open(page, width=360, scheme="dark")
    for tab in range(browser.evaluate("document.querySelectorAll('#tabs button').length")):
        browser.click(f"#tabs button:nth-child({tab + 1})")
        browser.click("canvas", down=0.75)
        assert browser.text("#tip").startswith("Layer 1")
    assert browser.evaluate("document.documentElement.scrollWidth") == 360 and browser.complaints() == []
    text = browser.evaluate("document.querySelector('main').innerHTML")
    assert "NaN" not in text and "undefined" not in text and str(tmp_path.parent) not in page.read_text()


@pytest.mark.parametrize("model_type", ["nemotron_h", "lfm2", "deepseek_v3", "gemma4_text"])
def test_the_table_and_the_page_list_every_matrix(profile, shared_hotrow, browser, tmp_path, model_type):
    model, page = save_model(tmp_path / "model", model_type), tmp_path / "page.html"
    matrices = profile(model, "-n", 32)["matrices"]
    table = shared_hotrow("profile", "-m", model, *QUICK, "-n", 32, "--html", page).stdout
    assert set(matrices) <= {line.split(" ")[0] for line in table.splitlines()}
    browser.open(page, width=360, scheme="dark")
    assert browser.evaluate("document.querySelectorAll('#matrices tr').length") == 1 + len(matrices)
    assert "undefined" not in browser.evaluate("document.querySelector('main').innerHTML")
    assert browser.complaints() == []


def lanes_of(path):
    """Each lane's spans by its name, checked to be in order and apart."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    lanes = {name: [e for e in events if e["ph"] == "X" and e["tid"] == tid] for tid, name in names.items()}
    for spans in lanes.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-4 for a, b in pairwise(spans))
    return lanes


def test_a_trace_shows_each_step_and_changes_no_token(shared_hotrow, moe, tmp_path):
    run = ["run", "-m", moe, "-p", PROSE[:9], "-n", 4, "--temp", 0, "-t", 1]
    assert shared_hotrow.json(*run, "--trace", tmp_path / "t.json")["tokens"] == shared_hotrow.json(*run)["tokens"]
    lanes = lanes_of(tmp_path / "t.json")
    assert [span["name"] for span in lanes["Tokens"]] == ["prefill", "decode", "decode", "decode"]
    assert [span["args"]["layer"] for span in lanes["CPU"] if span["name"] == "router"] == [0, 1] * 4


def test_a_trace_shows_the_gpu_and_the_waits_for_it(shared_hotrow, gpu, tmp_path):
    path = save_powerinfer(make_powerinfer("llama", width=256, neurons=4096), tmp_path, counts=np.ones((2, 4096)))
    run = ["run", "-m", path, "-p", "a", "-n", 3, "-c", 16, "--temp", 0, "-t", 1]
    for budget, step in (("4MiB", "add the CPU's share"), ("1GiB", "the token's graph")):
        traced = shared_hotrow.json(*run, "--vram-budget", budget, "--trace", tmp_path / "t.json", env=gpu)
        assert traced["tokens"] == shared_hotrow.json(*run, "--vram-budget", budget, env=gpu)["tokens"]
        lanes = lanes_of(tmp_path / "t.json")
        assert any(span["name"] == step and span["dur"] > 0 for span in lanes["GPU: Simulated GPU"])
        assert "wait for the GPU" in [span["name"] for span in lanes["CPU"]]
