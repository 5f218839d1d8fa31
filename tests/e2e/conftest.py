import functools
import os
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from browser import PROGRAM, Browser
from cli import STANDIN, Hotrow
from hub_user import User
from huggingface_hub import constants, try_to_load_from_cache
from logits import MAX_KL, LlamaCpp, first_tokens, hotrow_logits, mean_kl, transformers_logits
from mock_hub import MockHub
from tiny_models import byte_tokenizer, save, save_model
from variants import CONTEXT, VARIANTS

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def hotrow(tmp_path_factory) -> Hotrow:
    return Hotrow(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def shared_hotrow(tmp_path_factory) -> Hotrow:
    """One pack cache for all the tests that use it."""
    return Hotrow(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def gpu(shared_hotrow) -> dict[str, str]:
    """The environment in which the stand-in driver plays a GPU."""
    if not shared_hotrow.json("doctor")["gpu_code"]:
        pytest.skip("hotrow was built without nvcc")
    return STANDIN


@pytest.fixture(scope="session")
def smollm(shared_hotrow) -> Path:
    """hotrow fetches it by name into the user's own Hub cache, so that it is downloaded only once."""
    env = {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_TOKEN_PATH": constants.HF_TOKEN_PATH}
    shared_hotrow("run", "-m", SMOLLM, "--exact", "-p", "a", "-n", 1, env=env)
    return Path(try_to_load_from_cache(SMOLLM, "config.json")).parent


@pytest.fixture(scope="session")
def smollm_pack(shared_hotrow, smollm):
    return shared_hotrow.json("pack", "-m", smollm)


@pytest.fixture(scope="session")
def llama_cpp() -> LlamaCpp:
    programs = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hotrow" / "llama.cpp" / "bin"
    if not programs.exists() and not shutil.which("micromamba"):
        pytest.skip("llama.cpp comes from conda-forge, and micromamba is missing")
    assert programs.exists(), "llama.cpp is missing; scripts/test installs it"
    return LlamaCpp(programs)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory) -> Path:
    return save_model(tmp_path_factory.mktemp("models") / "tiny llama")


@pytest.fixture(scope="session")
def tiny_sharded(tmp_path_factory) -> Path:
    return save_model(tmp_path_factory.mktemp("models") / "sharded", saving={"max_shard_size": "100KB"})


@pytest.fixture(scope="session")
def tiny_packed(shared_hotrow, tiny_llama, tmp_path_factory) -> Path:
    path = tmp_path_factory.mktemp("models") / "tiny.hotrow"
    shared_hotrow("pack", "-m", tiny_llama, "-o", path)
    return path


@pytest.fixture(scope="session")
def packed_variant(shared_hotrow, tmp_path_factory):
    """Packs one of VARIANTS, once, to a tight budget: in random experts, rounding alone can cost more than 0.02."""

    @functools.cache
    def pack(name: str) -> Path:
        folder = save(VARIANTS[name].model(), tmp_path_factory.mktemp("variant"))
        path, work = folder / "model.hotrow", tmp_path_factory.mktemp("work")
        for budget in (0.015, 0.03, 0.05):
            report = shared_hotrow.start(
                "pack", "-m", folder, "--max-kl", budget, "--work", work, "-o", path
            ).communicate()[1]
            if path.exists():
                return path
        raise AssertionError(report)

    return pack


@pytest.fixture
def own_llama(tiny_llama, tmp_path) -> Path:
    """A copy that the test may change."""
    return shutil.copytree(tiny_llama, tmp_path / "own llama")


@pytest.fixture
def hub(tiny_llama: Path) -> Iterator[MockHub]:
    mock = MockHub()
    mock.publish(tiny_llama)
    yield mock
    mock.close()


@pytest.fixture
def user(hotrow: Hotrow, hub: MockHub, tmp_path: Path) -> User:
    home = tmp_path / "hugging face"
    home.mkdir()
    return User(hotrow, hub, home)


@pytest.fixture(scope="session")
def texts(tmp_path_factory) -> dict[str, Path]:
    """Prose and code from Python's standard library, which packing has never seen."""
    prose = tmp_path_factory.mktemp("texts") / "prose.txt"
    prose.write_text(" ".join(topics["execmodel"].split()), encoding="utf-8")
    return {"prose": prose, "code": Path(textwrap.__file__)}


@pytest.fixture(scope="session")
def ids(texts) -> list[int]:
    return first_tokens(byte_tokenizer(), texts["prose"], CONTEXT)


@pytest.fixture
def assert_matches(hotrow, texts, ids):
    def check(path, model, *flags):
        expected = transformers_logits(model, ids)
        for batch in [(), ("-b", 1)]:
            actual, _ = hotrow_logits(hotrow, path, texts["prose"], CONTEXT, "--exact", *batch, *flags)
            assert mean_kl(expected, actual) < MAX_KL

    return check


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if PROGRAM is None:
        pytest.skip("needs Chromium or Google Chrome, not as a snap")
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()
