"""Keys, headers and lists of models, as real clients and backends use them."""

import openai
import pytest

from gateway.policy.problems import PolicyError
from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import HELLO, levers
from tests.support.policies import BACKEND_KEY, parse, policy_text

CODEX = {"session-id": "s", "x-codex-turn-state": "t", "originator": "codex_cli_rs"}
ACCOUNTS = {"anthropic-workspace-id": "w", "openai-organization": "o", "openai-project": "p"}
ACCOUNTS["anthropic-user-profile-id"] = "u"
NO_MODELS = "{models: {}, default_backend: main}"


def arrived(backend, headers):
    return headers.keys() & backend.model_calls[-1].headers.keys()


def test_a_stale_key_beside_a_valid_one_does_no_harm(serve):
    gateway = serve()
    assert gateway.chat(headers={"x-api-key": "stale"}).status_code == 200
    assert gateway.chat(headers={"x-api-key": "key-a"}, key="stale").status_code == 200
    assert gateway.chat(headers={"x-api-key": "stale"}, key="older").status_code == 401


def test_a_stored_prompt_needs_no_model(serve, backend):
    answer = serve().openai().responses.create(prompt={"id": "pmpt_1"}, input="Hello")
    assert (answer.output_text, "model" in backend.last) == ("Hello there", False)


def test_each_kind_of_backend_gets_the_headers_that_it_reads(serve, backend):
    sent = CODEX | ACCOUNTS | {"cookie": "c", "x-other": "x"}
    serve(kind="openai").post("/v1/responses", headers=sent)
    assert arrived(backend, sent) == CODEX.keys()
    serve(kind="anthropic").post("/v1/messages", headers=sent)
    assert arrived(backend, sent) == set()


@pytest.mark.parametrize("stream", [False, True])
def test_the_headers_that_clients_read_come_back(serve, backend, stream):
    read = dict.fromkeys(["x-codex-turn-state", "openai-model", "x-reasoning-included"], "1")
    read |= {"apim-request-id": "1", "x-added": "1"}
    private = {"set-cookie": "s", "openai-organization": "o", "x-other": "x"}
    backend.script.append(Reply(stream=events.responses_stream("Hi"), headers=read | private))
    response = serve(kind="azure", big="return_headers: X-Added").post(
        "/v1/responses", stream=stream
    )
    assert (read | private).keys() & response.headers.keys() == read.keys()


def test_a_glob_passes_no_key_and_selects_no_account(serve, backend):
    sent = ACCOUNTS | {"cookie": "c", "x-api-key": "key-a", "x-other": "x"}
    serve(big="pass_headers: ['*', anthropic-workspace-id]").chat(headers=sent)
    assert arrived(backend, sent) == {"anthropic-workspace-id", "x-other"}
    assert backend.model_calls[-1].headers["authorization"] == f"Bearer {BACKEND_KEY}"


def test_the_policys_own_header_wins_over_the_clients(serve, backend):
    serve(big="pass_headers: x-tier, headers: {x-tier: gold}").chat(headers={"x-tier": "mine"})
    assert backend.model_calls[-1].headers["x-tier"] == "gold"


@pytest.mark.parametrize("name", ["Authorization", "cookie", "host", "x-gateway-route", "a b"])
def test_a_header_that_cannot_pass_is_an_error_in_the_policy(name):
    with pytest.raises(PolicyError, match="pass_headers"):
        parse(policy_text(big=f"pass_headers: [{name}]"))


def test_one_accounts_cached_answer_is_not_anothers(serve):
    gateway = serve("cache: true", big="pass_headers: openai-project")
    asked = [{"openai-project": name, "session-id": str(n)} for n, name in enumerate("aba")]
    assert [levers(gateway.chat(headers=h))["cache"] for h in asked] == ["miss", "miss", "hit"]


def test_a_translated_answer_and_error_carry_the_id_where_the_sdk_looks(serve, backend):
    headers = {"request-id": "req_9"}
    backend.script.append(Reply(stream=events.messages_stream("Hi"), headers=headers))
    backend.will_answer({"error": {"message": "no"}}, 403, headers=headers)
    completions = serve(kind="anthropic").openai().chat.completions
    assert completions.create(model="big", messages=HELLO)._request_id == "req_9"
    with pytest.raises(openai.PermissionDeniedError) as refusal:
        completions.create(model="big", messages=HELLO)
    assert refusal.value.request_id == "req_9"


def test_every_page_of_a_backends_models_is_listed(serve, backend):
    def page(name, **more):
        return Reply({"data": [{"id": name, "type": "model"}], "last_id": name, **more})

    backend.routes = {"/models": page("one", has_more=True), "?after_id=one": page("two")}
    listed = serve(kind="anthropic", extra=NO_MODELS).anthropic().models.list()
    assert [model.id for model in listed] == ["one", "two"]


def test_an_alias_is_found_and_an_empty_server_lists_nothing(serve, backend):
    backend.routes = {
        "/models": Reply({"object": "list", "data": None}),
        "/models/latest": Reply({"id": "dated-1", "object": "model"}),
    }
    models = serve(kind="ollama", extra=NO_MODELS).openai().models
    assert (list(models.list()), models.retrieve("latest").id) == ([], "dated-1")
