"""Reaching the probes of a run() on loopback."""

import http.client
import os

import psutil


def listening_ports(pid=None):
    connections = psutil.Process(pid or os.getpid()).net_connections("tcp")
    return {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}


def fetch(port, path):
    """The status and the text."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()
