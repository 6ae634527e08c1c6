"""What a LiteLLM config forbids stays forbidden, or the import fails."""

from pathlib import Path

import pytest

from tests.support.policies import parse, policy_text

pytest_plugins = ["tests.support.command"]

MODELS = """
model_list:
  - model_name: chat
    litellm_params: {model: azure/second, api_base: "https://b.openai.azure.com", order: 2}
    model_info: {base_model: azure/gpt-5, access_groups: [support]}
  - model_name: chat
    litellm_params: {model: azure/first, api_base: "https://a.openai.azure.com", order: 1}
    model_info: {base_model: azure/gpt-5, access_groups: [support]}
  - model_name: "claude-*"
    litellm_params: {model: "anthropic/claude-*", api_key: os.environ/K}
  - model_name: pro
    litellm_params: {model: openai/responses/gpt-5-pro, api_key: os.environ/K}
"""


@pytest.fixture
def imported(gateway_command):
    def run(more):
        Path("config.yaml").write_text(MODELS + more)
        return gateway_command("init", "--from-litellm", "config.yaml", "--team", "all")

    return run


def test_budgets_lists_order_and_wildcards_are_carried_over(imported):
    status, said = imported("litellm_settings: {max_budget: 100, budget_duration: 30d}")
    assert status == 0, said
    policy = parse(Path("policy.yaml").read_text(), K="key", AZURE_API_KEY="key")
    chat, team = policy.model("chat"), policy.team_specs["support"]
    assert (chat.backend_name, chat.price) == ("first", "azure/gpt-5")
    assert policy.rule_for("support", chat).levers.fallback == ("chat-2",)
    assert (team.models, team.limits.spend.amount, team.limits.spend.per) == (
        ("chat", "chat-2"),
        50,
        "month",
    )
    assert policy.allows("all", "pro")
    assert policy.model("claude-haiku-4-5").backend.kind == "anthropic"
    assert (policy.default_backend, policy.model("pro").backend_name) == (None, "gpt-5-pro")


@pytest.mark.parametrize(
    "guard",
    [
        "litellm_settings: {max_budget: 100}",
        "litellm_settings: {max_end_user_budget: 1}",
        "litellm_settings: {callbacks: [presidio]}",
        "guardrails: [{guardrail_name: pii}]",
        "general_settings: {allowed_ips: [192.0.2.1]}",
        "router_settings: {provider_budget_config: {openai: {budget_limit: 1}}}",
    ],
)
def test_a_guard_that_cannot_be_carried_over_is_an_error(imported, guard):
    status, said = imported(guard)
    assert (status, "config.yaml:13" in said, Path("policy.yaml").exists()) == (1, True, False)


def test_check_finds_a_teams_rule_that_a_models_rule_hides():
    rules = "rules: [{name: big, match: {model: big}}, {match: {team: a}, max_tokens: 9}]"
    (warning,) = parse(policy_text(extra=rules)).warnings
    assert "rule 'big' comes first" in warning.message
