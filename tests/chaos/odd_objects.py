"""Objects that the server stores and serves, though they trouble a JSON parser."""

import itertools

import urllib3

from tests.chaos.subject import NAMESPACE, ODD_KIND
from tests.support.control_plane import admin_token, ca_path

# The server keeps a ControllerRevision's data byte for byte. Each has the text that a reader should get.
ODDITIES = {
    "half-a-pair": (rb'{"text": "a\ud83db"}', "a\ufffdb"),
    "pair-reversed": (rb'{"text": "\ude00\ud83d"}', "\ufffd\ufffd"),
    "half-a-pair-in-a-key": (rb'{"\udc00": 1, "text": "a"}', "a"),
    "not-utf-8": (b'{"text": "a\xffb"}', "a\ufffdb"),
    "control-characters": (rb'{"text": "\u0000\u2028\n"}', "\x00\u2028\n"),
    "huge-number": (b'{"number": 1%b, "text": "a"}' % (b"0" * 300), "a"),
    "like-a-message": (b'{"kind": "Status", "type": "ERROR", "metadata": 1, "items": [], "text": "a"}', "a"),
    "large": (b'{"text": "a", "filler": "%b"}' % (b"x" * 200_000), "a"),
    # Too deep for Python to parse. It may be left out, but it must not stop the others.
    "deep": (b'{"text": "a", "nest": %b%b}' % (b"[" * 3000, b"]" * 3000), None),
}


class OddObjects:
    def __init__(self, cluster):
        self._cluster = cluster
        self._rounds = itertools.count()

    def replace(self):
        """Put a fresh one of each in place of the last, and after them an ordinary one."""
        number = next(self._rounds)
        self._send("DELETE")
        for name, (data, _) in {**ODDITIES, "ordinary": (b'{"text": "a"}', "a")}.items():
            self._send("POST", b'{"metadata": {"name": "%b.%d"}, "data": %b}' % (name.encode(), number, data))

    def right_view(self):
        view = {}
        for item in self._send("GET")["items"] or ():
            metadata = item["metadata"]
            _, text = ODDITIES.get(metadata["name"].partition(".")[0], (None, "a"))
            if text is not None:
                view[metadata["name"]] = [metadata["uid"], metadata["resourceVersion"], text]
        return view

    def _send(self, method, body=None):
        """Not through the library, which is under test. The reply holds only metadata, so it is not odd."""
        cluster, form = self._cluster, "PartialObjectMetadata" + ("" if body else "List")
        headers = {
            "Authorization": f"Bearer {admin_token(cluster)}",
            "Content-Type": "application/json",
            "Accept": f"application/json;as={form};g=meta.k8s.io;v=v1",
        }
        with urllib3.connection_from_url(cluster.url, ca_certs=ca_path(cluster)) as pool:
            reply = pool.request(
                method, f"/apis/apps/v1/namespaces/{NAMESPACE}/{ODD_KIND}", body=body, headers=headers
            )
        assert reply.status < 300, (body and body[:60], reply.data[:500])
        return reply.json()
