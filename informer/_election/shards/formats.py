"""What replicas of all versions must agree on. Everything here is a stored format, and never changes."""

from __future__ import annotations

import re
from hashlib import blake2b

GROUP_LABEL = "kube-informer/shards"  # on the Leases of shards and members
LAYOUT_ANNOTATION = "kube-informer/layout"  # on a member's Lease: the layout that it works in
# On a member's Lease: how often it has asked for its share. At "0" it is not given one.
ASKS_ANNOTATION = "kube-informer/asks"

MOST_SHARDS = 256
LONGEST_NAME = 253 - len("-member-") - 16


def shard_of(key: str, count: int, by: str) -> int:
    text = key if by == "key" else key.partition("/")[0]
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "big") % count


def layout_holder(count: int, by: str) -> str:
    return f"shards:{count}:{by}"


def parse_layout(holder: str) -> tuple[int, str] | None:
    found = re.fullmatch(r"shards:([1-9][0-9]{0,2}):(.+)", holder)
    return None if found is None else (int(found[1]), found[2])


def shard_lease(name: str, shard: int) -> str:
    return f"{name}-shard-{shard}"


def shard_number(name: str, lease: str) -> int | None:
    """None if `lease` is not the name of a shard's Lease."""
    digits = lease.removeprefix(f"{name}-shard-")
    return int(digits) if digits.isdecimal() and shard_lease(name, int(digits)) == lease else None


def member_lease(name: str, identity: str) -> str:
    return f"{name}-member-{_digest(identity)}"


def is_member_lease(name: str, lease: str) -> bool:
    return lease[:-16] == f"{name}-member-"


def group_label(name: str) -> str:
    """A label's value has 63 characters at most."""
    return name if len(name) <= 63 else f"{name[:46]}-{_digest(name)}"


def group_selector(name: str) -> str:
    return f"{GROUP_LABEL}={group_label(name)}"


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()
