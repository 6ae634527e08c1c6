"""The example policies and the docs stay true to the code."""

import json
import re
from collections import defaultdict
from pathlib import Path

import jsonschema
import pytest
import yaml

from gateway.cli.main import _COMMANDS, main
from gateway.policy.loader import parse_policy
from gateway.policy.schema import PolicySpec
from gateway.settings import Settings
from gateway.telemetry.metrics import FAMILIES

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "policies").glob("*.yaml"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SCHEMA = json.loads((ROOT / "policies/policy.schema.json").read_text())
VALIDATOR = jsonschema.validators.validator_for(SCHEMA)(SCHEMA)
# What a fragment in the docs may take for granted.
SURROUNDINGS = """
version: 1
backends: {main: {url: "http://127.0.0.1:8080"}}
models: {big: {}, small: {}, backup: {}}
teams: {support: {keys: one}}
sources: {handbook: {kind: http, url: "http://127.0.0.1:9200"}}
"""


def checked(text, path):
    environ = defaultdict(
        str, {name: f"whsec_{name.encode().hex() * 4}" for name in re.findall(r"\$\{(\w+)\}", text)}
    )
    VALIDATOR.validate(yaml.safe_load(text))
    return parse_policy(text.encode(), path, Settings(), environ)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_is_valid_with_no_warning(path):
    assert checked(path.read_text(), path).warnings == ()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```yaml" in p.read_text()], ids=lambda p: p.name
)
def test_every_policy_in_the_docs_is_valid(page):
    for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL):
        fragment = yaml.safe_load(block)
        if not fragment.keys() <= PolicySpec.model_fields.keys():
            fragment = {"defaults": fragment}
        whole = fragment if "version" in fragment else yaml.safe_load(SURROUNDINGS) | fragment
        assert checked(yaml.safe_dump(whole), ROOT / "policies/example.yaml").hash


def test_the_committed_schema_is_current_and_catches_a_misspelt_key(capsys):
    main(["schema"])
    assert json.loads(capsys.readouterr().out) == SCHEMA, (
        "run: gateway schema > policies/policy.schema.json"
    )
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(SURROUNDINGS) | {"rules": [{"max_tokns": 1}]}, SCHEMA)


def test_every_setting_has_a_row_in_a_table():
    first_cells = re.findall(r"^\|([^|]+)\|", "".join(page.read_text() for page in PAGES), re.M)
    listed = set(re.findall(r"`(GATEWAY_\w+)`", "".join(first_cells)))
    assert {f"GATEWAY_{name.upper()}" for name in Settings.model_fields} - listed == set()


def keys_within(schema, parent=None):
    """Each key of the policy, with the nearest key above it. A rule's own keys have none."""
    schema = SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    for key, inner in schema.get("properties", {}).items():
        yield parent, key
        yield from keys_within(inner, None if key in ("defaults", "rules") else key)
    others = (schema.get("items"), schema.get("additionalProperties"))
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *others):
        if isinstance(inner, dict):
            yield from keys_within(inner, parent)


def keys_shown(section):
    examples = re.findall(r"```yaml\n(.*?)```", section, re.S)
    spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", section, flags=re.S))
    spans = [span.replace("[]", "") for span in spans]
    names = {n for span in spans if re.fullmatch(r"[\w.]+", span) for n in span.split(".")}
    return names | set(re.findall(r"(\w+):\s", " ".join(examples + spans)))


def undocumented(pages):
    """A key counts where a section shows it as a key, and the key above it or its page's title."""
    shown = []
    for page in pages:
        title = page.partition("\n")[0].removeprefix("# ").lower()
        shown += [{None, title, *keys_shown(part)} for part in re.split(r"^##+ ", page, flags=re.M)]
    pairs = set(keys_within(SCHEMA))
    # A model can override its backend's keys, which the manual describes once.
    pairs -= {("models", key) for parent, key in pairs if parent == "backends"}
    return {pair for pair in pairs if not any(set(pair) <= keys for keys in shown)}


def test_every_policy_key_is_documented_beside_the_key_above_it():
    assert undocumented([page.read_text() for page in PAGES]) == set()


def test_a_mention_of_a_keys_name_is_not_its_documentation():
    page = "## One\n`cache` has a ttl: an hour.\n## Two\n`ttl`, and `prefix.move_volatile`."
    assert ("cache", "ttl") in undocumented([page])
    assert ("prefix", "move_volatile") not in undocumented([page])


def test_every_command_and_metric_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in _COMMANDS if f"gateway {name}" not in manual] == []
    assert [name for name in FAMILIES if not re.search(f"`{name}(_total)?`", manual)] == []


def test_links_between_pages_lead_somewhere():
    def exists(page, link):
        path, _, heading = link.partition("#")
        target = page.parent / path if path else page
        titles = re.findall("^#+ (.*)", target.read_text(), re.M) if heading else ()
        anchors = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}
        return heading in anchors if heading else target.exists()

    links = [(p, link) for p in PAGES for link in re.findall(r"\]\((?!http)([^)]+)", p.read_text())]
    assert [link for page, link in links if not exists(page, link)] == []
