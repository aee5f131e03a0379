"""The `api_client` of a test cluster."""

from __future__ import annotations

from typing import Any

from informer._config.login import chosen_api_clients
from informer._runtime import fork


class OfficialClient:
    """Holds an ApiClient of the kubernetes package, and gives a forked child connections of its own."""

    def __init__(self, configuration: Any) -> None:
        from kubernetes.client import ApiClient

        configuration.proxy = None  # one from the environment could not reach our loopback
        self.api_client = ApiClient(configuration)
        chosen_api_clients.add(self.api_client)
        fork.register(self)

    def after_fork(self) -> None:
        # Two processes on one kept-alive connection would read each other's replies.
        client = self.api_client
        client.rest_client = type(client.rest_client)(client.configuration)

    def close(self) -> None:
        self.api_client.close()
        self.api_client.rest_client.pool_manager.clear()
