"""A first policy, from a backend or from a LiteLLM config, and keys and live checks for it."""

import re
from pathlib import Path

import pytest

from tests.support.backend import Reply
from tests.support.gateway import free_port, levers
from tests.support.policies import parse, policy_text

CONFIGS = Path(__file__).parent / "litellm"
pytest_plugins = ["tests.support.command"]

POLICY = Path("policy.yaml")


@pytest.fixture
def run(gateway_command):
    return gateway_command


def keys_in(output):
    return dict(re.findall(r"^(.+): (gw-\w+)$", output, re.M))


def test_from_a_backend_to_a_request_and_a_second_key(run, backend, serve, monkeypatch):
    names = ["qwen3:8b", "1.5", "no", "a: {b}", "${HOME}"]
    backend.routes["/models"] = Reply(
        {"data": [{"id": name, "owned_by": "vllm"} for name in names]}
    )
    monkeypatch.setenv("GATEWAY_UPSTREAM_KEY", "upstream-secret")
    status, said = run("init", "--upstream", backend.url, "--team", "support", "--team", "2026")
    keys = keys_in(said)
    assert (status, list(keys)) == (0, ["support", "2026", "admin"])
    assert run("check", POLICY, "--strict")[0] == 0
    before = POLICY.read_text()
    keys |= keys_in(run("key", "search", "--policy", POLICY)[1])
    text = POLICY.read_text()
    assert set(before.splitlines()) < set(text.splitlines())
    assert not any(secret in text for secret in [*keys.values(), "upstream-secret"])
    policy = parse(text, GATEWAY_UPSTREAM_KEY="k")
    assert (list(policy.models), policy.backends["main"].kind) == (names, "vllm")
    gateway = serve(text=text)
    for team in ("support", "2026", "search"):
        reply = gateway.chat(model=names[0], key=keys[team])
        assert (reply.status_code, reply.headers["x-gateway-team"], levers(reply)) == (
            200,
            team,
            {},
        )
    assert backend.model_calls[-1].headers["authorization"] == "Bearer upstream-secret"
    assert len(gateway.get("/gateway/report", keys["admin"]).json()["teams"]) == 3
    assert "exists already" in run("init", "--upstream", backend.url)[1]
    assert POLICY.read_text() == text


def test_nothing_is_written_without_a_backend_and_no_password_ever(run, backend):
    status, said = run("init", "--upstream", f"http://127.0.0.1:{free_port()}")
    assert (status, "gave no list of models" in said, POLICY.exists()) == (1, True, False)
    assert "give --upstream" in run("init")[1]
    status, said = run("init", "--upstream", backend.url.replace("//", "//me:hunter2@"))
    assert (status, list(keys_in(said))) == (0, ["default", "admin"])
    assert "hunter2" not in said + POLICY.read_text()


@pytest.fixture
def imported(run, serve, backend, monkeypatch):
    def start(name):
        status, said = run("init", "--from-litellm", CONFIGS / f"{name}.yaml", "--team", "a")
        assert status == 0, said
        for variable in re.search("environment: (.*).", said)[1].split(", "):
            is_url = variable.endswith("URL")
            value = backend.url + "/2/v1" * ("SECOND" in variable) if is_url else variable.lower()
            monkeypatch.setenv(variable, value)
        assert run("check", POLICY)[0] == 0
        gateway = serve(text=POLICY.read_text())
        gateway.http.headers["authorization"] = f"Bearer {keys_in(said)['a']}"
        return gateway, said

    return start


def test_litellm_with_two_providers_and_secrets_in_the_file(imported, backend):
    gateway, said = imported("basic")
    assert "sk-" not in said + POLICY.read_text()
    for lost in ("[2].litellm_params.model", "drop_params", "success_callback", "master_key"):
        assert re.search(f"{re.escape(lost)}: .*not carried over", said)
    assert [gateway.chat(model=m).status_code for m in ("gpt-4o", "claude", "titan")] == [
        200,
        200,
        404,
    ]
    first, second = backend.model_calls
    assert first.headers["authorization"] == "Bearer openai_api_key"
    assert (second.path, second.json["model"]) == ("/v1/messages", "claude-sonnet-4-5")


def test_litellm_with_fallbacks_limits_and_an_alias(imported, backend):
    gateway, said = imported("balanced")
    backend.routes["/openai/v1/chat/completions"] = Reply({}, status=503)
    for name in ("chat", "gpt-4"):
        backend.received.clear()
        assert levers(gateway.chat(model=name))["fallback"] == "backup"
    assert [call.json["model"] for call in backend.model_calls] == [
        "chat-eu",
        "chat-ca",
        "gpt-4o-mini",
    ]
    text = POLICY.read_text()
    assert all(kept in text for kept in ("requests_per_minute: 700", "2.5s", "timeout: 60s"))
    assert "context_window_fallbacks: was not carried over" in said


def test_litellm_with_replicas_prices_and_a_wildcard(imported, backend):
    gateway, said = imported("self_hosted")
    assert [gateway.chat(model=m).status_code for m in ("llama", "smol", "other")] == [200] * 3
    sent = [call.json["model"] for call in backend.model_calls]
    assert sent == ["meta-llama/Llama-3.1-8B-Instruct", "smollm2:360m", "other"]
    policy = parse(POLICY.read_bytes(), LOCAL_URL="http://a", SECOND_URL="http://b")
    llama = policy.models["llama"]
    assert (len(llama.backend.replicas), llama.backend.spec.concurrency) == (2, 16)
    assert llama.price == (0.2, 0.2, 0.2, 0.6)
    assert "temperature: was not carried over" in said


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("- a", "has a 'model_list:'"),
        ("model_list: gpt", "should be a list"),
        ("model_list: [{model_name: a}]", "litellm_params.model: is missing"),
        ("model_list: [{model_name: a, litellm_params: {model: bedrock/b}}]", "no model that can"),
        ("model_list: [{model_name: a, litellm_params: {model: gpt-5, rpm: lots}}]", "be a number"),
    ],
)
def test_a_config_that_cannot_be_read_is_named(run, config, said):
    Path("config.yaml").write_text(config)
    status, output = run("init", "--from-litellm", "config.yaml")
    assert (status, said in output, POLICY.exists()) == (1, True, False)


def test_a_live_check_says_what_each_model_does(run, backend):
    def answer(request):
        if request.json["model"] == "small-upstream":
            return Reply({"error": {"message": "no such model"}}, status=404)
        usage = {
            "prompt_tokens": 300,
            "completion_tokens": 99,
            "prompt_tokens_details": {"cached_tokens": 290},
        }
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": "Hi"},
            "finish_reason": "stop",
        }
        return Reply({"choices": [choice], "usage": usage})

    backend.routes["/chat/completions"] = answer
    POLICY.write_text(policy_text(backend.url))
    status, said = run("check", POLICY, "--live")
    assert status == 1
    assert "answers, and lists 1 model" in said
    assert "model big: answers, does NOT stream, IGNORES the limit, caches" in said
    assert re.search("model small: FAILS: .*no such model", said)


def test_init_and_a_live_check_find_the_apis_that_a_server_lacks(run, backend):
    backend.routes["/responses"] = backend.routes["/messages"] = Reply(b"No", status=404)
    backend.will_answer({"error": {"message": "No messages."}}, status=400)
    assert "lacks responses and messages" in run("init", "--upstream", backend.url)[1]
    assert "messages" not in parse(POLICY.read_text()).model("served").profile.apis
    POLICY.write_text(policy_text(backend.url))
    backend.will_answer({"error": {"message": "No messages."}}, status=400)
    assert "responses and messages" in run("check", POLICY, "--live")[1]


def test_windows_takes_one_worker(run, backend, monkeypatch):
    monkeypatch.setattr("gateway.cli.serve.sys", type("sys", (), {"platform": "win32"}))
    status, said = run("serve", "--upstream", backend.url, "--workers", 2)
    assert (status, "Windows takes one worker" in said) == (1, True)
