"""Requests that `Client` would refuse to make, or would tidy first."""

from informer._http.channel import BlockingChannel
from informer._http.inline import run_inline
from informer._http.request import Request
from informer._runtime.fronts import inner


def send(client, method, path, query=None, body=None):
    """Returns the body of the reply."""
    return run_inline(BlockingChannel(inner(client).transport).fetch(Request(method, path, query, body)))
