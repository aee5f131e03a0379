"""The floor: it reads the JSON and drops it, parsing nothing and keeping nothing."""

from __future__ import annotations

import http.client
import re
import ssl
import threading
import zlib
from urllib.parse import urlencode, urlsplit

from benchmarks.contenders.protocol import Contender, login, serve
from benchmarks.data import GROUP

_READ = 1 << 16
_EDGE = 1024  # A list's own metadata is within so many bytes of one end.


class Floor(Contender):
    def connect(self, kubeconfig: str, kind: str) -> None:
        server, ca_file, token = login(kubeconfig)
        self.kind = kind
        self.headers = {"Authorization": f"Bearer {token}"}
        context = ssl.create_default_context(cafile=ca_file)
        self.connection = http.client.HTTPSConnection(urlsplit(server).netloc, context=context)
        self.connection.connect()

    def _get(self, *, gzip: bool = False, **query: object) -> http.client.HTTPResponse:
        headers = self.headers | ({"Accept-Encoding": "gzip"} if gzip else {})
        self.connection.request("GET", f"{self.path}?{urlencode(query)}", headers=headers)
        response = self.connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"{response.status}: {response.read(500)!r}")
        return response

    def sync(self, count: int, namespace: str | None = None, way: str = "gzip") -> None:
        prefix = f"/apis/{GROUP}/v1" if self.kind == "widgets" else "/api/v1"
        self.path = f"{prefix}/namespaces/{namespace}/{self.kind}" if namespace else f"{prefix}/{self.kind}"
        if way == "stream":
            self._stream(count)
            return
        token = self._page("", way == "gzip")
        while token:
            token = self._page(token, way == "gzip")
        if namespace:  # Only the parts on one namespace go on to watch.
            threading.Thread(target=self._watch, daemon=True).start()
        self.tally(0)

    def _page(self, token: str, gzip: bool) -> str:
        response = self._get(gzip=gzip, limit=500, **{"continue": token})
        inflater = zlib.decompressobj(wbits=31) if response.getheader("Content-Encoding") else None
        head = tail = b""
        while piece := response.read(_READ):
            piece = inflater.decompress(piece) if inflater else piece
            head, tail = head or piece[:_EDGE], (tail + piece[-_EDGE:])[-_EDGE:]
        self.version = re.findall(rb'"resourceVersion":"(\d+)"', head + tail)[0].decode()
        found = re.search(rb'"continue":"([^"]*)"', head + tail)
        return found[1].decode() if found else ""

    def _stream(self, count: int) -> None:
        options = {"resourceVersionMatch": "NotOlderThan", "allowWatchBookmarks": "true"}
        response = self._get(gzip=True, watch="true", sendInitialEvents="true", **options)
        piece = b""
        while count >= 0:  # One line for each object, and then the bookmark.
            last, piece = piece, response.read1(_READ)
            if not piece:
                raise RuntimeError(f"the streaming list ended early: {last[-500:]!r}")
            count -= piece.count(b"\n")

    def _watch(self) -> None:
        response = self._get(watch="true", resourceVersion=self.version)
        while piece := response.read1(_READ):
            for _ in range(piece.count(b"\n")):
                self.tallies[0]()


if __name__ == "__main__":
    serve(Floor())
