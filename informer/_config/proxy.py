"""The URLs of servers and proxies, and the choice of the proxy that leads to a server.

The variables HTTPS_PROXY, HTTP_PROXY and NO_PROXY are read by the rules of Go's httpproxy package, which
kubectl follows.
"""

from __future__ import annotations

import copy
import ipaddress
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from urllib3 import PoolManager
from urllib3.util import make_headers, parse_url

from informer._model.errors import ConfigError

_DEFAULT_PORTS = {"http": 80, "https": 443}
_SOCKS_PORT = 1080
_SCHEMES = ("http", "https", "socks5", "socks5h")
_ENTRY_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):(\d*)")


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


def host_and_port(url: str) -> tuple[str, int]:
    """The host and the port for a socket. The host is lower-case ASCII, with no IPv6 brackets."""
    parts = parse_url(url)
    return (parts.host or "").strip("[]"), parts.port or _DEFAULT_PORTS.get(parts.scheme or "", _SOCKS_PORT)


def _is_loopback(url: str) -> bool:
    host = host_and_port(url)[0]
    address = ip_address(host)
    return host == "localhost" or (address is not None and address.is_loopback)


def ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parse an IP address, or return None for a name. An IPv4-mapped address becomes an IPv4 address."""
    with suppress(ValueError):
        address = ipaddress.ip_address(text.partition("%")[0])
        return getattr(address, "ipv4_mapped", None) or address
    return None


@dataclass(frozen=True)
class Proxy:
    scheme: str
    address: str  # host[:port], which is safe to show
    login: str = field(repr=False)  # name[:password], quoted as in the URL

    @classmethod
    def parse(cls, url: str) -> Proxy:
        url = url.strip()
        scheme, _, rest = url.partition("://") if "://" in url else ("http", "", url)
        login, _, address = rest.rpartition("@")
        scheme, address = scheme.lower(), address.partition("/")[0]
        with suppress(ValueError):
            if scheme in _SCHEMES and host_and_port(f"http://{address}")[0]:
                # To Go, socks5 means that the proxy resolves names. Python's libraries call that socks5h.
                return cls("socks5h" if scheme == "socks5" else scheme, address, login)
        raise ConfigError(
            "The proxy's URL is not usable. Write it as http://host:port, https://host:port or "
            "socks5://host:port."
        )

    @property
    def is_socks(self) -> bool:
        return self.scheme.startswith("socks")

    @property
    def url(self) -> str:
        """The proxy's URL, with its name and password. It must not be logged."""
        return f"{self.scheme}://{self.login}{'@' if self.login else ''}{self.address}"

    @property
    def name_and_password(self) -> tuple[str | None, str | None]:
        name, _, password = self.login.partition(":")
        return unquote(name) or None, unquote(password) or None

    @property
    def headers(self) -> dict[str, str]:
        """The Proxy-Authorization header, if this is an HTTP proxy whose URL has a login."""
        if self.is_socks or not self.login:
            return {}
        name, _, password = self.login.partition(":")
        return make_headers(proxy_basic_auth=unquote(f"{name}:{password}", "latin-1"))

    def socks_pool(self, **options: Any) -> PoolManager:
        """A urllib3 pool that connects through this SOCKS proxy."""
        from urllib3.contrib.socks import SOCKSProxyManager

        return SOCKSProxyManager(self.url, *self.name_and_password, **options)


def set_proxy(configuration: Any, proxy_url: str | None) -> None:
    """Set a Configuration's proxy to `proxy_url`, or else to the proxy that the environment names."""
    proxy_url = proxy_url or proxy_from_variables(configuration.host)
    configuration.proxy = None
    # If `no_proxy` were empty, the kubernetes package would read NO_PROXY itself, and could skip the proxy.
    configuration.no_proxy = "none.invalid"
    if proxy_url:
        proxy = Proxy.parse(proxy_url)
        # urllib3 ignores the login in an HTTP proxy's URL, so the login is sent in a header.
        configuration.proxy = proxy.url if proxy.is_socks else f"{proxy.scheme}://{proxy.address}"
        configuration.proxy_headers = {**proxy.headers, **(configuration.proxy_headers or {})} or None


def proxy_of(configuration: Any) -> Proxy | None:
    """The proxy that the kubernetes package would use with this Configuration."""
    from kubernetes.client.rest import RESTClientObject

    if not configuration.proxy:
        return None
    # Versions of the kubernetes package read `no_proxy` differently, so build the package's HTTP client and
    # see whether that client has a proxy. This opens no connection. The URL is a stand-in, because older
    # versions refuse a SOCKS URL.
    probe = copy.copy(configuration)
    probe.proxy = "http://proxy.invalid"
    return Proxy.parse(configuration.proxy) if RESTClientObject(probe).pool_manager.proxy else None


def proxy_from_variables(server: str) -> str | None:
    """The URL of the proxy that the environment names for this server, or None for no proxy."""
    scheme = urlsplit(server).scheme
    proxy = _variable(f"{scheme}_proxy")
    if not proxy or _is_exempt(server, _variable("no_proxy")):
        return None
    if scheme == "http" and os.environ.get("REQUEST_METHOD"):
        raise ConfigError(
            "HTTP_PROXY is not trusted under CGI, where any visitor can set it. Use an https:// server, or "
            "set proxy-url in the kubeconfig."
        )
    return proxy


def is_safe_for_credentials(configuration: Any) -> bool:
    """Whether requests with this Configuration use TLS, or else never leave this machine."""
    server = plain_url(configuration.host)
    if server.startswith("https:"):
        return True
    proxy = proxy_of(configuration)
    return _is_loopback(server) and (proxy is None or _is_loopback(f"http://{proxy.address}"))


def credentials_in_clear(server: str) -> ConfigError:
    return ConfigError(
        f"The credentials for {plain_url(server)} would cross the network in plain HTTP, where anybody could "
        "read them. Write the server's address with https://, or remove the credentials."
    )


def _variable(name: str) -> str:
    return os.environ.get(name.upper()) or os.environ.get(name, "")


def _is_exempt(server: str, no_proxy: str) -> bool:
    """Whether this server is reached without a proxy: it is on loopback, or NO_PROXY covers it."""
    if _is_loopback(server):
        return True
    host, port = host_and_port(server)
    return any(_matches(entry.strip(), host, port) for entry in no_proxy.lower().split(","))


def _matches(entry: str, host: str, port: int) -> bool:
    """Whether one entry of NO_PROXY covers this server."""
    if entry == "*":
        return True
    address = ip_address(host)
    if "/" in entry:
        with suppress(ValueError):
            return address is not None and address in ipaddress.ip_network(entry, strict=False)
        return False
    if with_port := _ENTRY_WITH_PORT.fullmatch(entry):
        if with_port[2] not in ("", str(port)):
            return False
        entry = with_port[1].strip("[]")
    if address is not None:
        return address == ip_address(entry)
    # "corp" covers that host and its subdomains. ".corp" and "*.corp" cover only the subdomains.
    only_subdomains = entry.startswith((".", "*."))
    domain = entry.partition(".")[2] if only_subdomains else entry
    with suppress(UnicodeError):
        domain = domain.encode("idna").decode()
    return bool(domain) and (host.endswith(f".{domain}") or (host == domain and not only_subdomains))
