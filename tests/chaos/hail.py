"""Small faults without pause, for a dense run.

They fall on the requests for many namespaces' Secrets, and on the lists and watches of the sweeper.
"""

from collections import Counter

from tests.chaos.faults import HTML
from tests.chaos.subject import HAIL_KIND, HAIL_LABEL
from tests.chaos.sweeper import is_for_the_sweeper

NAMESPACES = [f"hail-{number}" for number in range(60)]
_CHANCE = 0.04  # of each kind of fault, for each request
_ALWAYS = 10**9


class Hail:
    def __init__(self, client, proxy, random):
        self.struck = Counter()
        self._proxy, self._random = proxy, random
        for name in NAMESPACES:
            client.create(
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": HAIL_LABEL}}
            )

    def let_up(self):
        self._proxy.forget_faults(lambda match: getattr(match, "is_hail", False))

    def fall(self):
        """Call it again after any other fault, which may have withdrawn all that the proxy had planned."""
        self.let_up()
        proxy = self._proxy
        for status in (410, 429, 500, 503, 504):
            proxy.fail_next(status, times=_ALWAYS, match=self._by_chance(str(status)))
        proxy.fail_next(502, times=_ALWAYS, match=self._by_chance("html_page"), body=HTML)
        proxy.fail_next(200, times=_ALWAYS, match=self._by_chance("junk"), body=b"\x00{junk]\n")
        proxy.fail_next(200, times=_ALWAYS, match=self._by_chance("empty_reply"), body="")
        proxy.cut_next(0, self._by_chance("cut"), times=_ALWAYS)

    def _by_chance(self, fault):
        def strikes(request):  # the proxy asks under its lock
            hit = "/hail-" in request.path and request.path.endswith(HAIL_KIND)
            hit = hit or (is_for_the_sweeper(request) and request.method == "GET")
            hit = hit and self._random.random() < _CHANCE
            self.struck[fault] += hit
            return hit

        strikes.is_hail = True
        return strikes
