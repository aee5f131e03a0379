"""What the demos have in common."""

from __future__ import annotations

from informer._cli import terminal
from informer._client.client import Client
from informer._model.errors import InformerError
from informer._model.object import Object

NAMESPACE = "demo"
TIMEOUT = 30


def create(client: Client, name: str) -> Object:
    metadata = {"name": name, "namespace": NAMESPACE}
    return client.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"version": "1"}}
    )


def step(text: str) -> None:
    print(f"\n{terminal.paint(text, 'bold')}", flush=True)


def check(happened: bool, otherwise: str) -> None:
    if not happened:
        raise failure(otherwise)


def failure(what: str) -> InformerError:
    return InformerError(f"the demo went wrong: {what}")
