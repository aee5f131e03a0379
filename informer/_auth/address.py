"""A server's URL, and the proxy that leads to it."""

from __future__ import annotations

import ipaddress
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from urllib3.util import make_headers, parse_url

from informer._model.errors import ConfigError


def plain_url(url: str) -> str:
    """A server's URL with no credentials, query or trailing slash."""
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            if parse_url(origin).host and " " not in origin:
                return origin + parts.path.rstrip("/")
    shown = url.rpartition("@")[2]
    raise ConfigError(f"The server address {shown!r} is not usable. Write it as https://host:port.")


def set_proxy(configuration: Any, proxy_url: str | None) -> None:
    """Choose as kubectl does, on every version of the kubernetes package: `proxy-url`, else the variables."""
    from requests.utils import get_environ_proxies, select_proxy

    url = configuration.host
    if not proxy_url and not _is_loopback(urlsplit(url).hostname or ""):
        proxy_url = select_proxy(url, get_environ_proxies(url))
    if proxy_url and "://" not in proxy_url:
        proxy_url = f"http://{proxy_url}"
    configuration.proxy = proxy_url or None
    # Left empty, this would make the package consult NO_PROXY, which must not overrule `proxy-url`.
    configuration.no_proxy = "none.invalid"
    add_proxy_login(configuration)


def rest_client(configuration: Any) -> Any:
    from kubernetes.client.rest import RESTClientObject

    with suppress(ValueError, ImportError):
        return RESTClientObject(configuration)
    raise ConfigError(
        "The proxy's URL is not usable. Write it as http://host:port or https://host:port; "
        "socks5:// needs the PySocks package and a kubernetes package that supports it, such as 37."
    )


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def add_proxy_login(configuration: Any) -> None:
    """urllib3 ignores the name and password in an HTTP proxy's URL."""
    scheme, _, rest = (configuration.proxy or "").partition("://")
    login, _, address = rest.rpartition("@")
    if login and scheme in ("http", "https"):
        header = make_headers(proxy_basic_auth=unquote(login, "latin-1"))
        configuration.proxy_headers = {**header, **(configuration.proxy_headers or {})}
        configuration.proxy = f"{scheme}://{address}"
