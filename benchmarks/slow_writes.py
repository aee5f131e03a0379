"""A way to a FakeCluster on which each write is held for a while, as by a slow admission webhook."""

from __future__ import annotations

import asyncio
import contextlib
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from informer.testing import FakeCluster


@contextlib.contextmanager
def slow_writes(cluster: FakeCluster, seconds: float) -> Iterator[Path]:
    """Gives a kubeconfig."""
    host, port = cluster.url.removeprefix("http://").split(":")

    async def pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                if data.startswith(b"POST "):
                    await asyncio.sleep(seconds)
                writer.write(data)

    async def connect(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(host, port)
        await asyncio.gather(pass_on(from_client, to_server), pass_on(from_server, to_client))

    with asyncio.Runner() as runner, tempfile.TemporaryDirectory() as folder:
        server, done = runner.run(asyncio.start_server(connect, host, 0, backlog=1024)), asyncio.Event()
        kubeconfig, url = Path(folder, "kubeconfig"), f"http://{host}:{server.sockets[0].getsockname()[1]}"
        kubeconfig.write_text(cluster.kubeconfig.read_text().replace(cluster.url, url))
        (thread := threading.Thread(target=runner.run, args=(done.wait(),))).start()
        try:
            yield kubeconfig
        finally:
            runner.get_loop().call_soon_threadsafe(done.set)
            thread.join()
            server.close()
