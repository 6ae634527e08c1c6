"""An imported model's calls and key go where LiteLLM sent them, and never to a guessed address."""

import re

import pytest
import yaml

from gateway.policy.litellm import draft_from_litellm
from gateway.policy.litellm_config import PROVIDERS
from gateway.policy.problems import PolicyError
from gateway.settings import Settings
from tests.support.policies import parse

pytest_plugins = ["tests.support.command"]

HOUSE = "http://house.test/v1"
CREDENTIAL = (
    "credential_list: [{credential_name: house, credential_values: "
    f"{{api_base: '{HOUSE}', api_key: os.environ/HOUSE_KEY}}}}]"
)
OWN_KEY = "OPENAI_API_KEY: os.environ/HOUSE_KEY"
KEYS = {f"{name}_KEY": name.lower() for name in ("HOUSE", "OPENAI_API", "ANTHROPIC_API")}


@pytest.fixture(autouse=True)
def clean_shell(monkeypatch):
    for provider in PROVIDERS.values():
        for name in provider.url_variables:
            monkeypatch.delenv(name, raising=False)


@pytest.fixture
def imported(tmp_path):
    def read(params, rest=""):
        path = tmp_path / "config.yaml"
        path.write_text(f"model_list: [{{model_name: m, litellm_params: {{{params}}}}}]\n{rest}")
        draft = draft_from_litellm(path, Settings())
        text = draft.text({"a": "key-a"}, "key-admin")
        draft.check(text, tmp_path / "policy.yaml", Settings())
        return text, "\n".join(draft.notes)

    return read


def endpoint(text, **environ):
    backend = parse(text, **KEYS | environ).models["m"].backend
    key = backend.spec.api_key
    return str(backend.replicas[0]), key and key.get_secret_value()


@pytest.mark.parametrize(
    ("params", "rest", "key"),
    [
        ("litellm_credential_name: house", CREDENTIAL, "house"),
        (f"litellm_credential_name: house, api_base: '{HOUSE}/'", CREDENTIAL, "house"),
        (f"base_url: '{HOUSE}', api_base: 'http://other.test'", "", None),
        ("", f"environment_variables: {{OPENAI_BASE_URL: '{HOUSE}'}}", "openai_api"),
        ("", f"environment_variables: {{OPENAI_API_BASE: '{HOUSE}'}}", "openai_api"),
        ("", f"environment_variables: {{OPENAI_API_BASE: '{HOUSE}', {OWN_KEY}}}", "house"),
        ("api_base: os.environ/AT", f"environment_variables: {{AT: '{HOUSE}'}}", None),
        ("", f"litellm_settings: {{api_base: '{HOUSE}', api_key: os.environ/HOUSE_KEY}}", "house"),
        ("", f"router_settings: {{default_litellm_params: {{api_base: '{HOUSE}'}}}}", None),
        (
            "use_litellm_proxy: true",
            f"environment_variables: {{LITELLM_PROXY_API_BASE: '{HOUSE}'}}",
            None,
        ),
    ],
)
@pytest.mark.parametrize("model", ["openai/house-model", "gpt-4o"])
def test_an_address_anywhere_in_the_config_is_carried_over(imported, model, params, rest, key):
    text, _ = imported(f"model: {model}, {params}", rest)
    assert endpoint(text, OPENAI_BASE_URL="http://other.test") == (HOUSE, key)
    assert "api.openai.com" not in text


@pytest.mark.parametrize(
    ("seller", "name"), [(s, name) for s, p in PROVIDERS.items() for name in p.url_variables]
)
def test_a_variable_in_the_shell_becomes_one_that_must_be_set(imported, monkeypatch, seller, name):
    monkeypatch.setenv(name, "http://house.test")
    text, notes = imported(f"model: {seller}/gpt-4o, api_key: none")
    assert endpoint(text, **{name: "http://server.test"})[0].startswith("http://server.test")
    assert name in notes
    with pytest.raises(PolicyError, match=f"{name} is not set"):
        endpoint(text)


@pytest.mark.parametrize(
    ("params", "rest", "name"),
    [
        ("model: openai/house-model", "", "OPENAI_BASE_URL"),
        ("model: openai/gpt-oss-120b", "", "OPENAI_BASE_URL"),
        ("model: anthropic/glm-5", "", "ANTHROPIC_API_BASE"),
        ("model: hosted_vllm/llama", "", "HOSTED_VLLM_API_BASE"),
        ("model: gpt-4o", "include: [more.yaml]", "OPENAI_BASE_URL"),
        ("model: gpt-4o", "environment_variables: {OPENAI_BASE_URL: os.environ/AT}", "AT"),
        ("model: gpt-4o, litellm_credential_name: in-db", "", "LITELLM_IN_DB_API_BASE"),
    ],
)
def test_an_unknown_address_has_no_default(imported, params, rest, name):
    text, _ = imported(f"{params}, api_key: os.environ/HOUSE_KEY", rest)
    assert endpoint(text, **{name: HOUSE}) == (HOUSE, "house")
    with pytest.raises(PolicyError, match=f"{name} is not set"):
        endpoint(text)


def test_a_providers_own_model_goes_to_it_unless_the_variable_says_otherwise(imported):
    text, notes = imported("model: gpt-4o")
    assert endpoint(text) == ("https://api.openai.com/v1", "openai_api")
    assert parse(text, **KEYS).backends["openai"].kind == "openai"
    assert endpoint(text, OPENAI_BASE_URL=HOUSE)[0] == HOUSE
    assert re.search("OPENAI_BASE_URL.*OPENAI_API_BASE.*api.openai.com", notes)


def test_the_global_address_is_not_for_a_provider_that_ignores_it(imported):
    text, _ = imported(
        "model: groq/llama, api_key: none", f"litellm_settings: {{api_base: '{HOUSE}'}}"
    )
    assert endpoint(text)[0] == "https://api.groq.com/openai/v1"


def test_a_host_that_only_looks_like_openai_does_not_get_its_key(imported):
    text, _ = imported("model: gpt-4o, api_base: 'https://proxy.test/api.openai.com/v1'")
    assert endpoint(text)[1] is None


@pytest.mark.parametrize(
    ("path", "kept"), [("/", ""), ("/openai/deployments/x", ""), ("/team/openai", "/team")]
)
def test_a_proxy_in_front_of_azure_keeps_its_path(imported, path, kept):
    text, _ = imported(f"model: azure/x, api_key: none, api_base: 'https://apim.test{path}'")
    assert endpoint(text)[0] == f"https://apim.test{kept}/openai/v1"


def test_two_addresses_for_one_model_are_refused(imported):
    with pytest.raises(
        PolicyError, match=r"two addresses, in credential_list\[0\].* and model_list"
    ):
        imported(
            "model: gpt-4o, litellm_credential_name: house, api_base: 'http://other.test'",
            CREDENTIAL,
        )


def test_models_that_share_a_credential_are_served_by_its_backend(
    gateway_command, tmp_path, backend, serve, monkeypatch
):
    params = {"model": "openai/house-model", "litellm_credential_name": "house"}
    values = {"api_base": backend.url, "api_key": "sk-left-in-the-file"}
    config = {
        "model_list": [{"model_name": name, "litellm_params": dict(params)} for name in "mn"],
        "credential_list": [{"credential_name": "house", "credential_values": values}],
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    status, said = gateway_command("init", "--from-litellm", "config.yaml")
    text = (tmp_path / "policy.yaml").read_text()
    assert (status, "sk-" in said + text, said.count("may be a secret")) == (0, False, 1)
    monkeypatch.setenv("LITELLM_OPENAI_API_KEY", "house-key")
    gateway, key = serve(text=text), re.search(r"default: (\S+)", said)[1]
    assert [gateway.chat(model=name, key=key).status_code for name in "mn"] == [200, 200]
    assert {call.headers["authorization"] for call in backend.model_calls} == {"Bearer house-key"}
