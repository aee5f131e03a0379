"""A server's URL."""

from __future__ import annotations

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from urllib3.util import parse_url

from informer._model.errors import ConfigError

_DEFAULT_PORTS = {"http": 80, "https": 443}
_SOCKS_PORT = 1080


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
    """As a socket takes them: the host in ASCII and lower case, an IPv6 address without its brackets."""
    parts = parse_url(url)
    return (parts.host or "").strip("[]"), parts.port or _DEFAULT_PORTS.get(parts.scheme or "", _SOCKS_PORT)


def is_loopback(url: str) -> bool:
    host = host_and_port(url)[0]
    address = ip_address(host)
    return host == "localhost" or (address is not None and address.is_loopback)


def ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        address = ipaddress.ip_address(text.partition("%")[0])
        return getattr(address, "ipv4_mapped", None) or address
    return None
