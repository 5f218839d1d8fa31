"""The page at /, in Chromium."""

import pytest
from serving import Server, eventually
from test_serve_chat import save_scripted_model
from tiny_models import save_model

BARE = "{% for m in messages %}{{ m.content }}{% endfor %}{# <think></think> #}"
HTML = '<img src=x onerror="ran=1"><script>ran=1</script> [a](javascript:ran=1) ![b](http://127.0.0.1:1/b.png)'
MARKDOWN = "# Title\n**Bold** and `<b>`\n\n- one\n- two\n\n```html\n<i>" + "wide " * 40 + "</i>\n```\n"
ANSWER, NOTE = "article.assistant .answer", "article.assistant .note"


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    script = {len("Hi"): f"<think><b>Hm</b></think>{MARKDOWN}{HTML}"}
    return save_scripted_model(tmp_path_factory.mktemp("models") / "<b>.gguf", BARE, script)


def ask(browser, text="Hi") -> None:
    browser.type("#text", text)
    eventually(lambda: "tokens" in browser.text(NOTE))


def count(browser, selector: str) -> int:
    return browser.evaluate(f"document.querySelectorAll({selector!r}).length")


@pytest.mark.parametrize("width", [1200, 360])
def test_markdown_is_drawn_html_stays_text_and_all_fits_the_width(shared_hotrow, scripted, browser, width):
    with Server(shared_hotrow, "-m", scripted) as server:
        browser.open(server.url, width)
        ask(browser)
        assert browser.text("article.assistant details div") == "<b>Hm</b>" and browser.text("#model") == "<b>"
        assert [count(browser, f"{ANSWER} {tag}") for tag in ("strong", "li", "pre")] == [1, 2, 1]
        assert '<img src=x onerror="ran=1"><script>ran=1</script>' in browser.text(ANSWER)
        assert count(browser, "img, #log script, #log b, #log i, a[href^=javascript]") == 0
        assert browser.evaluate("typeof ran") == "undefined" and browser.complaints() == []
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
        assert all(url.startswith(server.url) for url in browser.requests())


def test_an_answer_streams_until_it_is_stopped_and_its_experts_show(hotrow, browser, tmp_path):
    model = save_model(tmp_path / "moe", "granitemoe", max_position_embeddings=200_000)
    (model / "chat_template.jinja").write_text(BARE)
    with Server(hotrow, "-m", model, "--exact", "-c", 200_000) as server:
        browser.open(server.url)
        eventually(lambda: "cpu" in browser.text("#devices").lower())
        picture = "document.querySelector('canvas').toDataURL()"
        before = browser.evaluate(picture)
        browser.type("#text", "Hi")
        eventually(lambda: browser.text(ANSWER) and browser.evaluate(picture) != before)
        assert server.metric("answers_running") == 1
        browser.click("#stop")
        eventually(lambda: server.metric("answers_running") == 0 and browser.text(NOTE) == "Stopped")
        layer = server("/activity").json["layers"][0]
        assert sum(layer["heat"]) == pytest.approx(200, abs=4)  # in percent: a token uses two experts


def test_the_page_asks_for_a_key_and_shows_only_that_keys_activity(shared_hotrow, scripted, browser):
    with Server(shared_hotrow, "-m", scripted, "--api-key", "mine,yours") as server:

        def tokens(key: str) -> int:
            return server("/activity", Authorization=f"Bearer {key}").json["tokens"]

        assert tokens("yours") == 0
        browser.open(server.url)
        eventually(lambda: not browser.evaluate("unlock.hidden"))
        browser.type("#key", "wrong")
        eventually(lambda: "wrong" in browser.text("#key-label"))
        browser.type("#key", "mine")
        eventually(lambda: browser.evaluate("unlock.hidden"))
        ask(browser)
        assert tokens("mine") > 100 and tokens("yours") == 0


def test_the_page_can_be_turned_off(shared_hotrow, scripted):
    with Server(shared_hotrow, "-m", scripted, "--no-webui") as server:
        assert [server(path).status for path in ("/", "/activity")] == [404, 404]


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_a_split_shows_what_each_device_holds_and_reads(shared_hotrow, packed_variant, gpu, browser, name):
    model = packed_variant(name)
    for flags, env in (([], None), (["-ngl", 1, "--device", "cuda"], gpu)):
        with Server(shared_hotrow, "-m", model, "-c", 64, *flags, env=env) as server:
            server("/activity")
            server("/completion", {"prompt": "Hi", "n_predict": 20, "ignore_eos": True})
            view = server("/activity").json
            browser.open(server.url)
            eventually(lambda: "GPU" in browser.text("#reads"))
        held = [share for layer in view["layers"] for share in layer["on_gpu"]]
        assert view["cpu_bytes"] > 0 and (view["gpu_bytes"] > 0) == (max(held) > 0) == bool(flags)
        assert 0 < max(view["layers"][0]["heat"]) <= 100
        assert browser.complaints() == []
