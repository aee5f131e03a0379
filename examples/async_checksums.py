"""An asyncio program: it stamps each ConfigMap labelled `checksum=yes` with a checksum of its data.

python examples/async_checksums.py [NAMESPACE]
"""

import asyncio
import hashlib
import json
import sys

from informer import AsyncEventHandler, Controller, InformerFactory, Object, run_async

CHECKSUM = "example.com/checksum"


class Stamp(Controller):
    async def reconcile(self, key: str, obj: Object | None) -> None:
        if obj is None:
            return
        checksum = hashlib.sha256(json.dumps(obj.get("data"), sort_keys=True).encode()).hexdigest()[:12]
        if obj.annotations.get(CHECKSUM) != checksum:
            await self.client.patch_async(obj, {"metadata": {"annotations": {CHECKSUM: checksum}}})


class Report(AsyncEventHandler):
    async def on_update(self, old: Object, new: Object) -> None:
        if old.annotations.get(CHECKSUM) != new.annotations.get(CHECKSUM):
            print(new.key, "has checksum", new.annotations.get(CHECKSUM), flush=True)


async def main(namespace: str | None = None) -> None:
    factory = InformerFactory()
    config_maps = await factory.informer_async(
        "configmaps", namespace=namespace, label_selector="checksum=yes"
    )
    await run_async(factory, config_maps.add_handler(Report()), Stamp(config_maps, workers=4))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
