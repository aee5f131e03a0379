"""Requests that `Client` would refuse to make, or would tidy first."""

from informer._transport.channel import BlockingChannel, run_inline
from informer._transport.request import Request


def send(client, method, path, query=None, body=None):
    """Returns the body of the reply."""
    return run_inline(BlockingChannel(client._rest.transport).fetch(Request(method, path, query, body)))
