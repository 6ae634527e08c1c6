"""How the gateway reaches out: corporate proxies and private certificate authorities."""

import ssl
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from gateway.policy.addresses import is_loopback
from gateway.settings import Settings


def tls_context(settings: Settings) -> ssl.SSLContext | bool:
    """True stands for the system's trust store, to which a private CA is added."""
    if settings.ca_bundle is None:
        return True
    context = ssl.create_default_context()
    context.load_verify_locations(settings.ca_bundle)
    return context


def proxy_for(url: URL, settings: Settings) -> URL | None:
    if proxy_bypass(f"{url.host}:{url.port}"):
        return None
    if settings.proxy:
        proxy: str | None = settings.proxy.get_secret_value()
    else:  # a company-wide HTTP_PROXY is never meant for a model on this machine
        proxy = None if is_loopback(url.host or "") else getproxies().get(url.scheme)
    return URL(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
