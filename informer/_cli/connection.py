"""From kubectl's flags to a cluster and a namespace."""

from __future__ import annotations

from informer._cli.arguments import Options
from informer._client.client import Client


def connect(options: Options) -> Client:
    if options.kubeconfig or options.context:
        return Client.from_kubeconfig(options.kubeconfig or None, options.context or None)
    return Client()


def namespace_of(options: Options, client: Client) -> str | None:
    """None for all. As with kubectl, -A wins over -n."""
    return None if options.all_namespaces else options.namespace or client.namespace
