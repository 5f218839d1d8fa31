"""The server's guards and limits, on a tiny model."""

import os
import random
import select
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from gguf_conversion import convert
from gguf_files import Type
from serving import Response, Server, eventually, wire
from test_gpu import STANDIN
from tiny_models import make_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "hello", "max_tokens": 4, "temperature": 0}
ENDLESS = {"prompt": "hello", "max_tokens": -1}  # for as long as a test lasts, in a context this long
PATIENT = SHORT | {"max_tokens": 100}  # too long to be let past another request
LONG_CONTEXT = 200_000
MAX_BODY = 100_000
POSTED = [COMPLETIONS, "/v1/chat/completions", "/v1/responses", "/v1/responses/input_tokens", "/v1/embeddings"]
POSTED += ["/v1/messages", "/v1/messages/count_tokens", "/completion", "/infill", "/tokenize", "/detokenize"]
FETCHED = ["/metrics", "/v1/models", "/v1/models/long", "/props", "/activity"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "long", max_position_embeddings=LONG_CONTEXT)


@pytest.fixture
def serve(shared_hotrow, model):
    return lambda *flags, **options: Server(
        shared_hotrow, "-m", model, "--exact", "-c", LONG_CONTEXT, *flags, **options
    )


@pytest.fixture(scope="module")
def server(shared_hotrow, model):
    flags = ["--max-body", MAX_BODY, "--allow-host", "llm.example", "--allow-origin", "http://page.example:3000/"]
    with Server(shared_hotrow, "-m", model, "--exact", "-c", 64, "--alias", "a/b c,other", *flags) as running:
        yield running


def chunked(*parts: bytes) -> bytes:
    body = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])
    return wire(COMPLETIONS, body, Content_Length=None, Transfer_Encoding="chunked")


def test_it_listens_on_loopback_and_knows_its_endpoints(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert server("/health?x=1").json == {"status": "ok"}
    assert "/v1/chat/completions" in server("/v2/chat/completions", {}).error(404)
    assert "POST" in server(COMPLETIONS).error(405)
    assert "--chat-template" in server("/v1/chat/completions", {"messages": []}).error(400)
    assert server.client.models.retrieve("a/b c").id == "a/b c"
    assert server(COMPLETIONS, SHORT | {"model": "other"}).json["model"] == "a/b c"


def test_a_port_in_use_is_an_error(server, hotrow, model):
    assert f"port {server.port}: Address already in use" in hotrow.error("serve", "-m", model, "--port", server.port)


def test_a_chat_template_can_be_given(serve, tmp_path):
    template = tmp_path / "my template.jinja"
    template.write_text("{{ reasoning_effort }}{{ mood }}{{ messages[0].content }}")
    request = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    with serve("--chat-template", template) as server:
        for more, text in [({}, "hi"), ({"reasoning_effort": "low", "chat_template_kwargs": {"mood": "!"}}, "low!hi")]:
            assert server("/v1/chat/completions", request | more).json["usage"]["prompt_tokens"] == len(text)


def test_an_answer_ends_where_the_context_does(server):
    for length in (60, 64):
        answer = server(COMPLETIONS, {"prompt": "a" * length, "max_tokens": 100}).json
        assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", 65)
    assert server("/completion", {"prompt": "a"}).json["truncated"]
    assert "65 tokens, and the context holds 64" in server("/completion", {"prompt": "a" * 65}).error(400)


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.F16], ids=lambda kind: kind.name)
def test_a_cached_prefix_does_not_change_what_stored_experts_compute(hotrow, tmp_path, kind):
    model = make_model("mixtral", hidden_size=192, intermediate_size=128, num_local_experts=32, num_experts_per_tok=4)
    path = convert(model).with_types(kind).save(tmp_path / "experts.gguf")
    request = SHORT | {"prompt": "The river rises in the high hills, and runs to the sea past towns.", "logprobs": 5}
    with Server(hotrow, "-m", path) as server:
        cold, cached = (server(COMPLETIONS, request).json for _ in range(2))
    assert cached["usage"]["prompt_tokens_details"]["cached_tokens"] > 50 and cached["choices"] == cold["choices"]


def test_host_and_origin_are_checked(server):
    for path in (*POSTED, *FETCHED, "/"):
        server(path, SHORT if path in POSTED else None, Host="other.example").error(403)
        server(path, SHORT if path in POSTED else None, Origin="http://other.example").error(403)
    for host in ("localhost:1", "LOCALHOST", "127.0.0.1:80", "[::1]:80", "llm.example:443", "host.docker.internal:1"):
        assert server("/health", Host=host).status == 200
    for host in ("other.example", "localhost.example", "127.0.0.1.example", "host.docker.internal.example", None):
        assert "--allow-host" in server(COMPLETIONS, SHORT, Host=host).error(403)
    assert server(COMPLETIONS, SHORT, Host="localhost:1", Origin="http://localhost:1").status == 200  # its own page
    for origin in ("http://other.example", "http://page.example:3001", "http://localhost:1", "null"):
        refused = server(COMPLETIONS, SHORT, Origin=origin)
        assert "--allow-origin" in refused.error(403) and "Access-Control-Allow-Origin" not in refused.headers
    page = "http://page.example:3000"
    preflight = server(COMPLETIONS, method="OPTIONS", Origin=page, Access_Control_Request_Headers="authorization")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    assert server(COMPLETIONS, SHORT | {"stream": True}, Origin=page).headers["Access-Control-Allow-Origin"] == page


@pytest.mark.parametrize("source", ["flag", "file", "environment"])
def test_a_key_guards_everything_but_health(serve, tmp_path, source):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfsesame\r\nanother\r\n")
    flags = {"flag": ["--api-key", "sesame"], "file": ["--api-key-file", tmp_path / "keys"]}.get(source, [])
    with serve(*flags, env=None if flags else {"HOTROW_API_KEY": "sesame"}) as server:
        assert server("/health").status == 200
        for given in (None, "Bearer ", "Bearer sesam", "Bearer sesame1", "sesame"):
            for path in (*POSTED, *FETCHED):
                server(path, SHORT if path in POSTED else None, Authorization=given).error(401)
        assert [server("/props", X_Api_Key=key).status for key in ("sesame", "sesam")] == [200, 401]
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        assert server.client.with_options(api_key="sesame").completions.create(model="long", **SHORT).choices


def test_an_empty_key_does_not_leave_the_server_open(hotrow, model, tmp_path):
    for text in ("", "\ufeff\r\n", "# revoked\n"):
        (tmp_path / "keys").write_text(text)
        assert "holds no key" in hotrow.error("serve", "-m", model, "--api-key-file", tmp_path / "keys", status=2)
    assert "holds no key" in hotrow.error("serve", "-m", model, "--api-key", ",", status=2)
    assert "holds no key" in hotrow.error("serve", "-m", model, "--api-key", " ", status=2)
    assert "holds no key" in hotrow.error("serve", "-m", model, env={"HOTROW_API_KEY": ""}, status=2)


def test_comments_in_a_key_file_are_not_keys(serve, tmp_path):
    text = "\ufeff# old-key\r\n#\r\n\r\n  #indented\n\ufeff#joined\none # Ann's\rt#o\t#Bo's\n  a,b  "
    (tmp_path / "keys").write_bytes(text.encode())
    with serve("--api-key-file", tmp_path / "keys", "--api-key", 'x, y,,"c,d"') as server:
        for key in ("one", "t#o", "a,b", "x", "y", "c,d"):
            assert server("/v1/models", Authorization=f"Bearer {key}").status == 200
        for key in ("# old-key", "old-key", "#", "", "#indented", "#joined", "one # Ann's", "t", "a", "c", "x, y"):
            server("/v1/models", Authorization=f"Bearer {key}").error(401)


@pytest.mark.parametrize("line", ["// secret", ";secret", "-----", "secret of Ann", "\u00a0#secret"])
def test_a_line_that_is_neither_key_nor_comment_is_refused(hotrow, model, tmp_path, line):
    (tmp_path / "keys").write_text(f"good\n{line}\n")
    error = hotrow.error("serve", "-m", model, "--api-key-file", tmp_path / "keys", status=2)
    assert "line 2 of" in error and "secret" not in error


def test_a_key_learns_nothing_of_another(serve, tmp_path):
    (tmp_path / "operator").write_text("operator\n")
    secret = SHORT | {"prompt": "The password of the day is swordfish. " * 3}

    def metrics(key):
        return server("/metrics", Authorization=f"Bearer {key}").text

    def cached(key):
        usage = server(COMPLETIONS, secret, Authorization=f"Bearer {key}").json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    with serve("--api-key", "ann,bo,cy", "--metrics-key-file", tmp_path / "operator") as server:
        assert cached("ann") == 0 and cached("ann") > 100
        assert metrics("bo") == metrics("cy") and "hotrow_sampled_tokens_total 0\n" in metrics("bo")
        assert cached("bo") == 0 and cached("bo") > 100
        result = server("/completion", {"prompt": secret["prompt"], "n_predict": 1}, Authorization="Bearer cy").json
        assert (result["tokens_cached"], result["slot_id"]) == (0, 0)
        assert "hotrow_sampled_tokens_total 8\n" in metrics("ann")
        assert "hotrow_sampled_tokens_total 17\n" in metrics("operator")


@pytest.mark.parametrize(("parallel", "n"), [(4, 32), (1, 32), (1, 1)])
def test_a_short_request_passes_an_endless_one(serve, parallel, n):
    with serve("--parallel", parallel) as server:
        alone = server(COMPLETIONS, SHORT).json["choices"]
        with server.send(wire(COMPLETIONS, ENDLESS | {"n": n})):
            eventually(lambda: server.metric("answers_running") == parallel)
            assert server(COMPLETIONS, SHORT).json["choices"] == alone
            assert server.metric("answers_suspended_total") == 1
            eventually(lambda: server.metric("answers_running") == parallel)


def test_the_log_holds_nothing_that_a_client_wrote(serve):
    with serve() as server:
        server(COMPLETIONS + "?secret", SHORT | {"prompt": "secret"}, Authorization="Bearer secret")
        server(COMPLETIONS, b'{"prompt": "secret').error(400)
        server(COMPLETIONS, SHORT | {"secret": 1, "temprature": "secret"}).error(400)
        server("/v1/models/secret", Authorization="Bearer secret")
        server("/secret", method="SECRET").error(404)
    log = "".join(server.log)
    assert "200 /v1/completions" in log and "prompt 6 tokens" in log and "secret" not in log.lower()


def test_malformed_requests_get_400(server):
    bodies = [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 50_000, b'{"prompt": [1e999]}']
    prompts = [None, 1, {}, [], [[]], [-1], [259], [1.5], [[["a"]]], ["a"] * 33]
    for body in bodies + [{"prompt": prompt} for prompt in prompts]:
        server(COMPLETIONS, body).error(400)
    for data in (
        b"nonsense\r\n\r\n",
        wire(COMPLETIONS, SHORT, Content_Length="ten"),
        wire(COMPLETIONS, SHORT, Transfer_Encoding="chunked"),
        wire(COMPLETIONS, SHORT, Content_Length=None, Transfer_Encoding="gzip"),
        wire(COMPLETIONS, b"zz\r\n", Content_Length=None, Transfer_Encoding="chunked"),
        wire("/health", host="other.example"),
    ):
        assert "malformed HTTP" in server.exchange(data).error(400)


def test_bodies_and_headers_are_limited(server):
    full = b'{"prompt": "a", "max_tokens": 1}'.ljust(MAX_BODY)
    assert server(COMPLETIONS, full).status == server.exchange(chunked(full[:9], full[9:])).status == 200
    for data in (wire(COMPLETIONS, full + b" "), wire(COMPLETIONS, full * 50), chunked(full, b" ")):
        assert str(MAX_BODY) in server.exchange(data).error(413)
    for path in POSTED:
        server(path, b"", Content_Length=10**15).error(413)
        server(path, b"[" * 50_000).error(400)
        assert server(path, {f"f{i}": 1 for i in range(2000)}).status == 400
    assert server("/health", Padding="a" * 30_000).status == 200
    server("/health", Padding="a" * 70_000).error(431)
    server("/health", **{f"H{i}": "a" * 50 for i in range(1000)}).error(431)


def test_connections_are_kept_and_older_clients_understood(server):
    with server.send() as connection:
        for data in (wire(COMPLETIONS, SHORT | {"stream": True}), wire(COMPLETIONS, SHORT), wire("/health")):
            connection.sendall(data)
            assert Response(connection).status == 200
    head, body = wire(COMPLETIONS, SHORT, Expect="100-continue").split(b"\r\n\r\n")
    with server.send(head + b"\r\n\r\n") as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert Response(connection).status == 200
    old = server(COMPLETIONS, SHORT | {"stream": True}, version="1.0")
    assert old.text.endswith("data: [DONE]\n\n") and "Transfer-Encoding" not in old.headers


def test_slow_clients_are_dropped(serve):
    with serve("--timeout", 0.5) as server:
        request = wire(COMPLETIONS, SHORT)
        with server.send() as idle, server.send(request[:20]) as in_head, server.send(request[:-30]) as in_body:
            for byte in request[-30:-20]:  # steady progress does not extend the time
                in_body.sendall(bytes([byte]))
                time.sleep(0.06)
            assert idle.recv(1) == b""
            Response(in_head).error(408)
            Response(in_body).error(408)
        with server.send(wire(COMPLETIONS, ENDLESS | {"stream": True, "logprobs": 20, "n": 4})):  # and never reads
            eventually(lambda: server.metric("requests_abandoned_total") == 1)


def test_connections_are_limited(serve):
    with serve("--max-connections", 2) as server:
        endless = wire(COMPLETIONS, ENDLESS | {"stream": True})
        with server.send(endless) as first, server.send(endless) as second:
            assert first.recv(1) == second.recv(1) == b"H"
            assert "--max-connections" in server("/health").error(503)
        eventually(lambda: server("/health").status == 200)


@pytest.mark.parametrize("sent", [0, 20, -5], ids=["idle", "in the head", "in the body"])
def test_connections_that_wait_for_their_client_give_way(serve, sent):
    with serve("--max-connections", 4, "--timeout", 600) as server, ExitStack() as stack:
        stream = stack.enter_context(server.send(wire(COMPLETIONS, ENDLESS | {"stream": True})))
        assert stream.recv(1) == b"H"
        slow = [stack.enter_context(server.send(wire(COMPLETIONS, SHORT)[:sent])) for _ in range(10)]
        assert server("/health").status == server(COMPLETIONS, SHORT).status == 200
        assert "--max-connections" in Response(slow[0]).error(503)
        assert server.metric("answers_running") == 1


def test_connections_that_were_used_or_are_not_read_give_way(serve):
    with serve("--max-connections", 1, "--timeout", 600) as server:
        with server.send(wire("/health")) as used:
            assert Response(used).status == 200
            eventually(lambda: server("/health").status == 200)
            assert used.recv(1) == b""
        eventually(lambda: server("/health").status == 200)
        with server.send(wire(COMPLETIONS, ENDLESS | {"stream": True, "logprobs": 20, "n": 4})) as unread:
            assert unread.recv(1) == b"H"
            eventually(lambda: server("/health").status == 200)


def test_a_large_request_passes_larger_ones(serve, tmp_path):
    template = tmp_path / "slow.jinja"
    template.write_text(
        "{% if slow %}{% for i in range(500) %}{% for j in range(1000) %}{% endfor %}{% endfor %}{% endif %}"
        "{{ messages[0].content }}"
    )

    def request(size, slow):
        body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "user": "u" * size}
        return wire("/v1/chat/completions", body | {"chat_template_kwargs": {"slow": slow}})

    with serve("--chat-template", template) as server, ExitStack() as stack:
        data = request(1_000_000, True)
        larger = [stack.enter_context(server.send(data[:-1])) for _ in range(30)]
        for connection in larger:  # so that they arrive together
            connection.sendall(data[-1:])
        assert server.exchange(request(200_000, False)).status == 200
        assert len(select.select(larger, [], [], 0)[0]) < 20


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_until_clients_leave(serve, stream):
    endless = wire(COMPLETIONS, ENDLESS | {"stream": stream})
    with serve("--parallel", 1, "--queue", 1) as server:
        with server.send(endless):
            eventually(lambda: server.metric("answers_running") == 1)
            with server.send(endless):
                eventually(lambda: server.metric("answers_waiting") == 1)
                with pytest.raises(openai.RateLimitError) as refusal:
                    server.client.completions.create(model="long", stream=stream, **SHORT)
                assert refusal.value.response.headers["Retry-After"] == "1"
            eventually(lambda: server.metric("answers_waiting") == 0)
            patient = server.send(wire(COMPLETIONS, PATIENT))
            eventually(lambda: server.metric("answers_waiting") == 1)
        with patient:
            assert Response(patient).status == 200
        assert server.metric("requests_abandoned_total") == 2


def refuses_connections(server) -> bool:
    try:
        server.send().close()
    except ConnectionError:
        return True
    return False


def test_sigterm_lets_running_and_queued_requests_finish(serve):
    with serve("--parallel", 1) as server, server.send() as idle:
        with server.send(wire(COMPLETIONS, ENDLESS | {"stream": True})) as running:
            eventually(lambda: server.metric("answers_running") == 1)
            queued = server.send(wire(COMPLETIONS, PATIENT))
            eventually(lambda: server.metric("answers_waiting") == 1)
            server.process.terminate()
            eventually(lambda: refuses_connections(server))
            assert idle.recv(1) == b"" and running.recv(1) == b"H" and server.process.poll() is None
        with queued:
            response = Response(queued)
        assert (response.json["usage"]["completion_tokens"], response.headers["Connection"]) == (100, "close")
        server.process.wait(60)


def test_a_second_signal_ends_it_at_once(serve):
    with serve(status=-signal.SIGTERM) as server:
        connection = server.send(wire(COMPLETIONS, ENDLESS))
        eventually(lambda: server.metric("answers_running") == 1)
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: refuses_connections(server))
    connection.close()


@pytest.mark.parametrize("weights", ["exact", "packed"])
def test_32_unruly_clients_get_their_own_answers_in_flat_memory(hotrow, tiny_llama, tiny_packed, tmp_path, weights):
    """HOTROW_SOAK_SECONDS=600 makes this a soak test."""
    seconds = float(os.environ.get("HOTROW_SOAK_SECONDS", 3))
    flags = ["-m", tiny_llama, "--exact"] if weights == "exact" else ["-m", tiny_packed]
    flags += ["--queue", 12, "--max-body", MAX_BODY, "--timeout", 600]  # a busy machine may stall a client
    (tmp_path / "bare.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    flags += ["--chat-template", tmp_path / "bare.jinja"]

    # Each client may say only its own two letters, and with source weights, batching does not change which it says.
    def letters(client):
        return [2 * client, 2 * client + 1]

    def request(client, variant, stream=False) -> bytes:
        prompt = "The start that all share. " * (variant % 3) + f"Client {client}, request {variant}."
        either = " | ".join(f"<[{token}]>" for token in letters(client))
        biased = {"logit_bias": dict.fromkeys(letters(client), 100)}
        path, fields = [
            (COMPLETIONS, {"prompt": prompt} | biased),
            ("/v1/responses", {"input": prompt} | biased),
            ("/v1/messages", {"messages": [{"role": "user", "content": prompt}]} | biased),
            ("/completion", {"prompt": prompt, "grammar": f"root ::= ({either}){{30}}"}),
        ][variant]
        return wire(path, {"max_tokens": 24, "seed": client, "temperature": 2, "stream": stream} | fields)

    def text_of(response, variant, stream=False) -> str:
        if variant == 1:
            return (response.events[-1]["response"] if stream else response.json)["output"][0]["content"][0]["text"]
        parts = response.events if stream else [response.json]
        if variant == 2:
            blocks = [part.get("delta", {}) for part in parts] if stream else parts[0]["content"]
            return "".join(block.get("text", "") for block in blocks)
        return "".join(part["content"] if variant == 3 else part["choices"][0]["text"] for part in parts)

    def run(client):
        rng, answered = random.Random(client), 0
        while time.monotonic() < end:
            variant, stream, action = rng.randrange(4), rng.random() < 0.5, rng.random()
            data = request(client, variant, stream)
            if action < 0.2:
                with server.send(data[: rng.choice([len(data), rng.randrange(len(data))])]) as connection:
                    time.sleep(rng.random() * 0.01)
                    if rng.random() < 0.5:  # a reset
                        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
            elif action < 0.35:
                status, bad = rng.choice(refused)
                server.exchange(bad).error(status)
            elif (response := server.exchange(data)).status != 429:
                text = text_of(response, variant, stream)
                assert len(text) == 24 and set(text) <= {chr(ord("!") + token) for token in letters(client)}
                assert weights == "packed" or text == expected[client, variant]
                answered += 1
            time.sleep(rng.random() * 0.1)
        return answered

    refused = [
        (400, b"\0\1 garbage\r\n\r\n"),
        (400, wire(COMPLETIONS, b'{"prompt": [1, 2')),
        (400, wire(COMPLETIONS, {"prompt": "long " * 10_000})),
        (413, wire(COMPLETIONS, b" " * 3 * MAX_BODY)),
        (400, wire("/completion", {"prompt": "a", "grammar": "root ::= root"})),
        (400, wire("/v1/responses", {"input": [{"type": "item_reference"}]})),
        (400, wire("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]})),
        (413, chunked(*[b" " * 9000] * 20)),
        (431, wire("/health", Padding="a" * 50_000)),
    ]
    with Server(hotrow, *flags) as server, ThreadPoolExecutor(32) as pool:
        keys = [(client, variant) for client in range(32) for variant in range(4)]
        expected = {key: text_of(server.exchange(request(*key)), key[1]) for key in keys}
        end, resident = time.monotonic() + seconds, []
        answers = pool.map(run, range(32))
        for _ in range(10):
            time.sleep(seconds / 10)
            resident.append(round(server.resident_mib(), 1))
        answered = sum(answers)
        print(f"{answered} answers; resident MiB: {resident}")
        assert answered >= 32 and resident[-1] < resident[2] + 8
        eventually(lambda: server.metric("answers_running") + server.metric("answers_waiting") == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_gpu_gives_errors_and_ends_the_server(shared_hotrow, tiny_packed, stream):
    if not shared_hotrow.json("doctor")["gpu_code"]:
        pytest.skip("hotrow was built without nvcc")
    env = STANDIN | {"STANDIN_FAULT": "cuGraphLaunch:719@3"}
    with Server(shared_hotrow, "-m", tiny_packed, "--device", "cuda", env=env, status=1) as server:
        with pytest.raises(openai.APIError, match="CUDA_ERROR_LAUNCH_FAILED"):
            list(server.client.completions.create(model=server.model, prompt="hello", stream=stream))
        server.process.wait(60)
