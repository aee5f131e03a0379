"""Which proxy leads to a server. The rules are those of Go's httpproxy package, which kubectl follows."""

from __future__ import annotations

import copy
import ipaddress
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from urllib3.util import make_headers

from informer._auth.address import host_and_port
from informer._model.errors import ConfigError
from informer._runtime.log import log

_SCHEMES = ("http", "https", "socks5", "socks5h", "socks4", "socks4a")
_ENTRY_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):(\d*)")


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
        """With the login."""
        return f"{self.scheme}://{self.login}{'@' if self.login else ''}{self.address}"

    @property
    def name_and_password(self) -> tuple[str | None, str | None]:
        name, _, password = self.login.partition(":")
        return unquote(name) or None, unquote(password) or None

    @property
    def headers(self) -> dict[str, str]:
        if self.is_socks or not self.login:
            return {}
        name, _, password = self.login.partition(":")
        return make_headers(proxy_basic_auth=unquote(f"{name}:{password}", "latin-1"))


def set_proxy(configuration: Any, proxy_url: str | None) -> None:
    """Record the choice on a Configuration: `proxy-url`, else the variables."""
    server = configuration.host
    if not proxy_url:
        proxy_url = proxy_from_variables(server)
        if proxy_url != _kubectls_proxy(server):
            log.warning(
                "The proxy variables send kubectl another way: it ignores ALL_PROXY, and lets upper case "
                "win. Set HTTPS_PROXY, HTTP_PROXY and NO_PROXY alike in both cases",
                server=server,
                proxy=Proxy.parse(proxy_url).address if proxy_url else "none",
            )
    configuration.proxy = None
    # Left empty, this would make the kubernetes package consult NO_PROXY, and overrule the choice.
    configuration.no_proxy = "none.invalid"
    if proxy_url:
        proxy = Proxy.parse(proxy_url)
        # urllib3 ignores the login in an HTTP proxy's URL, so that goes into a header.
        configuration.proxy = proxy.url if proxy.is_socks else f"{proxy.scheme}://{proxy.address}"
        configuration.proxy_headers = {**proxy.headers, **(configuration.proxy_headers or {})} or None


def proxy_of(configuration: Any) -> Proxy | None:
    """The proxy that the kubernetes package would use with this Configuration."""
    from kubernetes.client.rest import RESTClientObject

    if not configuration.proxy:
        return None
    # Its versions read `no_proxy` differently, so ask it. It opens no connection, and all take this URL.
    probe = copy.copy(configuration)
    probe.proxy = "http://proxy.invalid"
    return Proxy.parse(configuration.proxy) if RESTClientObject(probe).pool_manager.proxy else None


def proxy_from_variables(server: str) -> str | None:
    """As kubectl, except that lower case wins and ALL_PROXY is the fallback, as is usual in Python."""
    proxy = _lower_case_first(f"{urlsplit(server).scheme}_proxy") or _lower_case_first("all_proxy")
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    return proxy if proxy and not _is_exempt(server, no_proxy) else None


def _lower_case_first(name: str) -> str | None:
    # Under CGI, HTTP_PROXY is whatever the visitor has put in a header.
    if name in os.environ or (name == "http_proxy" and os.environ.get("REQUEST_METHOD")):
        return os.environ.get(name)
    return os.environ.get(name.upper())


def _kubectls_proxy(server: str) -> str | None:
    proxy, no_proxy = (
        os.environ.get(name.upper()) or os.environ.get(name, "")
        for name in (f"{urlsplit(server).scheme}_proxy", "no_proxy")
    )
    return proxy if proxy and not _is_exempt(server, no_proxy) else None


def _is_exempt(server: str, no_proxy: str) -> bool:
    host, port = host_and_port(server)
    if host == "localhost" or ((address := _ip(host)) and address.is_loopback):
        return True
    return any(_matches(entry.strip(), host, port) for entry in no_proxy.lower().split(","))


def _matches(entry: str, host: str, port: int) -> bool:
    """Whether one entry of NO_PROXY covers this server."""
    if entry == "*":
        return True
    address = _ip(host)
    if "/" in entry:
        with suppress(ValueError):
            return address is not None and address in ipaddress.ip_network(entry, strict=False)
        return False
    if with_port := _ENTRY_WITH_PORT.fullmatch(entry):
        if with_port[2] not in ("", str(port)):
            return False
        entry = with_port[1].strip("[]")
    if address is not None:
        return address == _ip(entry)
    # "corp" covers that name and those below it; ".corp" and "*.corp" only those below.
    below_only = entry.startswith((".", "*."))
    domain = entry.partition(".")[2] if below_only else entry
    with suppress(UnicodeError):
        domain = domain.encode("idna").decode()
    return bool(domain) and (host.endswith(f".{domain}") or (host == domain and not below_only))


def _ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        address = ipaddress.ip_address(text.partition("%")[0])
        return getattr(address, "ipv4_mapped", None) or address
    return None
