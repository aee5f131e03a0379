"""Calls that many of these tests make."""

import asyncio
import subprocess
import sys

PATH = "/api/v1/namespaces/shop/configmaps/a"


def get(client, name="a", **options):
    return client.get("configmaps", name, "shop", **options)


def cancel_when(call, wait):
    """Run the coroutine `call`, cancel it once `wait()` has returned, and return what `wait` did."""

    async def main():
        task = asyncio.create_task(call)
        waited = await asyncio.to_thread(wait)
        task.cancel()
        await asyncio.wait([task], timeout=5)
        assert task.cancelled()
        return waited

    return asyncio.run(main())


def run_program(program, *arguments, timeout=60):
    """What a Python program prints. It must succeed, and write nothing to stderr."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert not done.returncode and not done.stderr, done.stdout + done.stderr[-3000:]
    return done.stdout.strip()
