"""A LiteLLM proxy's config as LiteLLM reads it: its providers, and where each model's calls go.

The variables and the order of precedence are those of LiteLLM 1.115.
"""

import os
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from gateway.policy.document import Document
from gateway.policy.problems import Location, PolicyError, path_of
from gateway.policy.values import EMPTY, as_boolean

REFERENCE = re.compile(r"os\.environ/(\w+)|\$\{(\w+)\}", re.ASCII)


class Provider(NamedTuple):
    kind: str
    url_variables: tuple[str, ...]  # which LiteLLM reads, in order, unless it is given an address
    url: str | None = None  # where calls go if none of those is set
    key_variable: str | None = None  # which LiteLLM reads unless it is given a key
    # When `litellm_settings.api_base` counts: before the variables, after them, or not at all.
    global_url: Literal["first", "last", "never"] = "first"
    own_models: str = ""  # a pattern for its own models; others are served elsewhere


def _hosted(kind: str, stem: str, url: str, **facts: Any) -> Provider:
    return Provider(kind, (f"{stem}_API_BASE",), url, f"{stem}_API_KEY", **facts)


_OLLAMA = Provider("ollama", ("OLLAMA_API_BASE",), "http://localhost:11434")
PROVIDERS = {
    "openai": Provider(
        "openai",
        ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        own_models=r"(responses/)?(ft:)?(gpt-(?!oss)|o\d|chatgpt-|codex-|text-embedding-(3|ada)"
        r"|(omni|text)-moderation|whisper-1|tts-1|dall-e-|davinci-|babbage-|computer-use-)",
    ),
    "azure": Provider("azure", ("AZURE_API_BASE",), None, "AZURE_API_KEY"),
    "anthropic": Provider(
        "anthropic",
        ("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
        "https://api.anthropic.com",
        "ANTHROPIC_API_KEY",
        own_models="claude-",
    ),
    "gemini": _hosted("gemini", "GEMINI", "https://generativelanguage.googleapis.com"),
    "deepseek": _hosted("deepseek", "DEEPSEEK", "https://api.deepseek.com", global_url="never"),
    "openrouter": _hosted("openrouter", "OPENROUTER", "https://openrouter.ai/api/v1"),
    "groq": _hosted("generic", "GROQ", "https://api.groq.com/openai/v1", global_url="never"),
    "mistral": _hosted("generic", "MISTRAL", "https://api.mistral.ai/v1", global_url="never"),
    "together_ai": Provider(
        "generic",
        ("TOGETHER_AI_API_BASE",),
        "https://api.together.xyz/v1",
        "TOGETHERAI_API_KEY",
        global_url="never",
    ),
    "xai": _hosted("generic", "XAI", "https://api.x.ai/v1", global_url="never"),
    "ollama": _OLLAMA,
    "ollama_chat": _OLLAMA,
    "hosted_vllm": Provider("vllm", ("HOSTED_VLLM_API_BASE",), global_url="last"),
    "llamafile": Provider(
        "generic", ("LLAMAFILE_API_BASE",), "http://127.0.0.1:8080/v1", global_url="never"
    ),
    **{
        name: Provider("generic", (f"{name.upper()}_API_BASE",), global_url="last")
        for name in ("lm_studio", "litellm_proxy", "openai_like")
    },
}


class Fields:
    """A mapping in the config. Keys that are never taken are reported as not carried over."""

    def __init__(self, document: Document, at: Location, data: Any) -> None:
        if not (isinstance(data, dict) or data is EMPTY or data is None):
            raise PolicyError([document.problem(at, "should be a section of keys and values")])
        self.at, self._document = at, document
        self._values = data if isinstance(data, dict) else {}
        self._left = dict(self._values)
        self._inner: list[Fields] = []

    def take(self, key: str, kind: type = str) -> Any:
        self._left.pop(key, None)
        value = self._values.get(key)
        if value is EMPTY or value is None:
            return None
        if not isinstance(value, kind):
            raise self.error(key, f"should be {'a list' if kind is list else 'a single value'}")
        return value

    def peek(self, key: str) -> Any:
        return self._values.get(key)

    def number(self, key: str) -> float | None:
        text = self.take(key)
        if text is not None and not re.fullmatch(r"\d[\d_]{0,15}(\.\d+)?([eE]-\d\d?)?", text):
            if REFERENCE.fullmatch(text):
                self._left[key] = text
                return None
            raise self.error(key, "should be a number")
        return float(text.replace("_", "")) if text else None

    def section(self, key: str) -> "Fields":
        self._inner.append(
            found := Fields(self._document, (*self.at, key), self._left.pop(key, None))
        )
        return found

    def sections(self, key: str) -> list["Fields"]:
        items = enumerate(self.take(key, list) or ())
        found = [Fields(self._document, (*self.at, key, at), item) for at, item in items]
        self._inner += found
        return found

    def names(self) -> list[str]:
        return list(self._left)

    def error(self, key: str, message: str) -> PolicyError:
        return PolicyError([self._document.problem((*self.at, key), message)])

    def discard(self) -> None:
        self._left, self._inner = {}, []

    def left_over(self) -> Iterator[Location]:
        yield from ((*self.at, key) for key in self._left)
        for inner in self._inner:
            yield from inner.left_over()


class Setting(NamedTuple):
    text: str  # a value, or a reference to a variable
    at: Location


class ModelEndpoint(NamedTuple):
    url: Setting
    key: Setting | None
    usual_url: str | None = None  # for when `url` is a variable that need not be set
    note: str | None = None  # for an address that is not in the config


class Endpoints:
    """The sections from which a model can take its address and its key."""

    def __init__(self, root: Fields, settings: Fields, router: Fields) -> None:
        self._settings = settings
        self._for_every_call = router.section("default_litellm_params")
        self._variables = root.section("environment_variables")
        self._is_partial = "include" in root.names()
        self._credentials = {
            entry.take("credential_name"): entry.section("credential_values")
            for entry in root.sections("credential_list")
        }

    def is_proxied(self, given: Fields) -> bool:
        """Whether LiteLLM sends this model to another LiteLLM proxy, whatever its provider."""
        name = "USE_LITELLM_PROXY"
        flags = (given.take(name.lower()), self._settings.take(name.lower()))
        in_environment = self._variables.take(name) or os.environ.get(name)
        return any(map(as_boolean, (*flags, in_environment)))

    def of(self, given: Fields, provider: Provider, model: str) -> ModelEndpoint:
        """`given` is the model's `litellm_params`."""
        credential = _setting(given, "litellm_credential_name")
        values = self._credentials.get(credential.text) if credential else None
        sources = [source for source in (values, self._for_every_call, given) if source]
        urls = [url for source in sources if (url := _setting(source, "base_url", "api_base"))]
        keys = [key for source in sources if (key := _setting(source, "api_key"))]
        if provider is _OLLAMA and (url := _setting(self._settings, "api_base")):
            urls.append(url)  # which there wins over the model's own
        urls, key = list(map(self._resolved, urls)), next(iter(keys), None)
        # LiteLLM's versions differ in which of them wins.
        for other in urls[1:]:
            if other.text.rstrip("/") != urls[0].text.rstrip("/"):
                places = " and ".join(path_of(url.at) for url in (urls[0], other))
                raise given.error("model", f"has two addresses, in {places}; remove one")
        if credential and not values:
            return _in_database(credential, next(iter(urls), None), key)
        endpoint = ModelEndpoint(urls[0], None) if urls else self._implied(given, provider, model)
        if key is None and provider.global_url == "first":
            key = _setting(self._settings, "api_key") if provider.key_variable else None
        if key is None and provider.key_variable and _gets_usual_key(provider, urls):
            key = _reference(provider.key_variable, (*given.at, "api_key"))
        return endpoint._replace(key=key and self._resolved(key))

    def _implied(self, given: Fields, provider: Provider, model: str) -> ModelEndpoint:
        """The endpoint of a model that has no address of its own."""
        at, names = (*given.at, "model"), provider.url_variables
        is_set = (n for n in names if self._variables.take(n) or os.environ.get(n, "").strip())
        name = next(is_set, None)
        uses_global = provider.global_url == "first" or (provider.global_url == "last" and not name)
        if uses_global and (url := _setting(self._settings, "api_base")):
            return ModelEndpoint(self._resolved(url), None)
        url = self._resolved(_reference(name or names[0], at))
        if url.at != at:
            return ModelEndpoint(url, None)
        note = f"has no api_base, so its address is read from {name or names[0]}"
        if not name and names[1:]:
            note += f" (LiteLLM also reads {names[1]})"
        # LiteLLM may have run with variables that this shell lacks, or with an included file.
        is_own_model = "*" in model or re.match(provider.own_models, model)
        if name or self._is_partial or not (provider.url and is_own_model):
            return ModelEndpoint(url, None, note=f"{note}, which must be set")
        return ModelEndpoint(url, None, provider.url, f"{note}, and is {provider.url} without it")

    def _resolved(self, given: Setting) -> Setting:
        """A variable that the config itself sets has that value, whatever the environment says."""
        reference = REFERENCE.fullmatch(given.text)
        return (reference and _setting(self._variables, reference[1] or reference[2])) or given


def _in_database(credential: Setting, url: Setting | None, key: Setting | None) -> ModelEndpoint:
    stem = variable_name(credential.text)
    names = [f"{stem}_API_BASE"] * (url is None) + [f"{stem}_API_KEY"] * (key is None)
    note = "has a credential that is not in credential_list"
    return ModelEndpoint(
        url or _reference(names[0], credential.at),
        key or _reference(names[-1], credential.at),
        note=f"{note}; put its values in {' and '.join(names)}" if names else note,
    )


def _gets_usual_key(provider: Provider, urls: list[Setting]) -> bool:
    """Many servers speak OpenAI's API, and OpenAI's key is not for one that a model names."""
    if provider.kind != "openai" or not urls:
        return True
    reference = REFERENCE.fullmatch(urls[0].text)
    return is_openai(urls[0].text) or bool(reference and reference[1] in provider.url_variables)


def is_openai(url: str) -> bool:
    return bool(re.match(r"(?i)https://([\w-]+\.)?api\.openai\.com(:443)?(/|$)", url))


def variable_name(stem: str) -> str:
    return "LITELLM_" + re.sub(r"\W+", "_", stem, flags=re.ASCII).upper()


def _setting(section: Fields, *keys: str) -> Setting | None:
    """The first of these keys that has a value."""
    for key in keys:
        if text := (section.take(key) or "").strip():
            return Setting(text, (*section.at, key))
    return None


def _reference(name: str, at: Location) -> Setting:
    return Setting(f"os.environ/{name}", at)
