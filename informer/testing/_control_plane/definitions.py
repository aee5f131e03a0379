"""Installing a CustomResourceDefinition on the real API server."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from informer._model.errors import AlreadyExists, ApiError, Conflict, InformerError, Unreachable
from informer._model.validation import path_segment
from informer.testing._control_plane.endpoint import JsonEndpoint

_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_PATIENCE, _POLL_INTERVAL = 60.0, 0.02


def install(endpoint: JsonEndpoint, manifest: dict[str, Any]) -> None:
    """Create or replace it, and wait until each of its served versions is in discovery."""
    metadata = {
        key: value for key, value in manifest["metadata"].items() if key not in ("uid", "resourceVersion")
    }
    path = f"{_CRDS}/{path_segment(metadata.get('name', ''), 'name')}"

    def read() -> Any:
        crd = endpoint.call("GET", path)
        if "deletionTimestamp" in crd["metadata"]:
            raise Conflict(
                f"{metadata['name']} is still being deleted. Remove the finalizers that hold it", 409
            )
        return crd

    def is_replaced() -> bool:
        version = {"resourceVersion": read()["metadata"]["resourceVersion"]}
        with suppress(Conflict):  # the server has just written its status
            return bool(endpoint.call("PUT", path, {**manifest, "metadata": metadata | version}))
        return False

    def is_established() -> bool:
        conditions = {each["type"]: each for each in read()["status"].get("conditions") or ()}
        if (names := conditions.get("NamesAccepted", {})).get("status") == "False":
            raise Conflict(f"{metadata['name']} is not served: {names.get('message')}", 409)
        return bool(conditions.get("Established", {}).get("status") == "True")

    def is_discovered(version: str) -> bool:
        with suppress(ApiError, Unreachable):  # its 404 is plain text
            listed = endpoint.call("GET", f"/apis/{spec['group']}/{version}")["resources"]
            return any(each["name"] == spec["names"]["plural"] for each in listed)
        return False

    def wait_until(done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not done():
            if time.monotonic() > deadline:
                raise InformerError(
                    f"{metadata['name']} was not served within {_PATIENCE:g} s: see its status"
                )
            time.sleep(_POLL_INTERVAL)

    try:
        endpoint.call("POST", _CRDS, {**manifest, "metadata": metadata})
    except AlreadyExists:
        wait_until(is_replaced)
    spec = manifest["spec"]
    served = [each["name"] for each in spec["versions"] if each.get("served")]
    wait_until(lambda: is_established() and all(map(is_discovered, served)))
