"""Gemma 4's assistant drafts from the model's hidden state and KV cache."""

import json
from types import SimpleNamespace

import pytest
import torch
from draft_costs import CHEAP, MEASURED, keep_costs
from gguf_conversion import convert
from gguf_files import Gguf
from logits import MAX_KL, token_kl
from mock_hub import MODEL
from mtp_files import draft_logits
from tiny_models import SHAPE, make_model, random_weights, save
from transformers import AutoConfig, AutoModelForCausalLM
from variants import GEMMA4, KEYS_AS_VALUES, VARIANTS

KINDS = {"gemma4_text": {}, "gemma4_text, experts": KEYS_AS_VALUES}


def make_assistant(model, **changes):
    settings = SHAPE | GEMMA4 | {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 3} | changes
    settings |= {"layer_types": ["sliding_attention", *GEMMA4["layer_types"]], "num_kv_shared_layers": 3}
    settings |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text = make_model("gemma4_text", seed=2, shape={}, **settings)
    config = AutoConfig.for_model(
        "gemma4_assistant", text_config=text.config, backbone_hidden_size=model.config.hidden_size
    )
    assistant = AutoModelForCausalLM.from_config(config).eval()
    assistant.model.load_state_dict(text.model.state_dict())
    random = torch.Generator().manual_seed(3)
    for projection in (assistant.pre_projection, assistant.post_projection):
        projection.weight.data = random_weights("", "", torch.randn(projection.weight.shape, generator=random))
    return SimpleNamespace(whole=assistant, text=text)


def in_gguf(assistant) -> Gguf:
    config = assistant.whole.config
    content = convert(assistant.text).with_keys(
        {"embedding_length_out": config.backbone_hidden_size, "nextn_predict_layers": 3}
    )
    for name in ("pre_projection", "post_projection"):
        content.tensors[f"nextn.{name}.weight"] = getattr(assistant.whole, name).weight.detach().numpy()
    return Gguf("gemma4-assistant", content.keys, content.tensors)


@torch.no_grad()
def expected_logits(model, assistant, ids: list[int], count: int) -> torch.Tensor:
    """As transformers drafts after a decoded token. The last two of the `count` go on from the draft before."""
    seen, window = len(ids) - 3, model.config.sliding_window
    outputs = model.model(torch.tensor([ids[:seen]]), return_shared_kv_states=True, use_cache=False)
    logits = []
    for last in range(len(ids) - count, len(ids)):
        position = min(last, seen)
        if last <= seen:
            hidden = outputs.last_hidden_state[:, position - 1 : position]
        starts = {"full_attention": 0, "sliding_attention": max(0, position - window)}
        cache = {
            kind: tuple(part[:, :, start:position] for part in outputs.shared_kv_states[kind])
            for kind, start in starts.items()
        }
        inputs = torch.cat([model.get_input_embeddings()(torch.tensor([[ids[last]]])), hidden], -1)
        step = assistant.whole(inputs_embeds=inputs, position_ids=torch.tensor([[position]]), shared_kv_states=cache)
        hidden = step.last_hidden_state
        logits.append(step.logits[0, 0])
    return torch.stack(logits)


@pytest.mark.parametrize("name", KINDS)
def test_its_logits_are_transformers(hotrow, gpu, tmp_path, ids, name):
    model = VARIANTS[name].model(hidden_size=96, intermediate_size=160)
    assistant = make_assistant(model, **KINDS[name])
    folders = save(model, tmp_path / "model"), save(assistant.whole, tmp_path / "assistant")
    files = convert(model).save(tmp_path / "model.gguf"), in_gguf(assistant).save(tmp_path / "assistant.gguf")
    for (path, head), mode, limit in [(folders, "exact", MAX_KL), (files, "exact", MAX_KL), (files, "cuda", 1e-3)]:
        actual = draft_logits(hotrow, path, mode, ids, gpu, head)
        kl = token_kl(expected_logits(model, assistant, ids, len(actual)), actual)
        assert kl.median() < limit and kl[-2:].max() < 10 * limit


def test_it_drafts_for_any_form_of_the_model_on_each_device(user, hub, gpu, tmp_path):
    model = VARIANTS["gemma4_text"].model(hidden_size=96, intermediate_size=160)
    assistant = make_assistant(model)
    folders = save(model, tmp_path / "model"), save(assistant.whole, tmp_path / "assistant")
    files = convert(model).save(tmp_path / "m-F32.gguf"), in_gguf(assistant).save(tmp_path / "mtp-m-F32.gguf")
    hub.files = {path.name: path.read_bytes() for path in files}

    def answer(*flags):
        sampling = ("--temp", 50, "--top-k", 0, "--top-p", 1, "--min-p", 0, "-s", 1)  # so that the noise decides
        run = ("run", *flags, "-p", "Once", "-n", 70, *sampling, "--json")
        user.hotrow(*run, env=user.env | MEASURED | gpu)
        keep_costs(user.hotrow, *CHEAP)
        return json.loads(user.hotrow(*run, env=user.env | MEASURED | gpu).stdout)

    pack = ("-m", folders[0], "--bits", 32, "--device", "cpu")
    for flags, drafter in [(pack, ("-md", folders[1])), (("-m", MODEL, "--device", "cuda"), ())]:
        drafted = answer(*flags, *drafter)
        assert drafted["text"] == answer(*flags, "--no-speculation")["text"] and drafted["accepted_tokens"] > 25


def test_it_is_refused_alone_and_for_another_model(hotrow, tmp_path):
    model = VARIANTS["gemma4_text"].model()
    assistant = make_assistant(model)
    heads = save(assistant.whole, tmp_path / "assistant"), in_gguf(assistant).save(tmp_path / "assistant.gguf")
    for head in heads:
        assert "this one to -md" in hotrow.error("run", "-m", head, "-p", "a")
        assert "this one to -md" in hotrow.error("pack", "-m", head)
    others = {
        "not Gemma 4": VARIANTS["llama"].model(),
        "expects a width of 72": VARIANTS["gemma4_text"].model(hidden_size=96),
        "layer 2 reads a cache with 2 KV heads of 32": VARIANTS["gemma4_unified_text"].model(),
    }
    for problem, other in others.items():
        path = convert(other).save(tmp_path / "other.gguf")
        assert problem in hotrow.error("run", "-m", path, "-md", heads[1], "-p", "a")
