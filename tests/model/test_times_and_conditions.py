from datetime import UTC, datetime

import pytest

from informer import Object
from tests.support.objects import config_map


def test_the_servers_timestamps_are_aware_datetimes(real_cluster, namespace):
    client, began = real_cluster.client, datetime.now(UTC).replace(microsecond=0)
    obj = client.create(config_map("a", namespace, finalizers=["example.com/hold"]))

    deleting = client.delete(obj)

    assert obj.deletion_timestamp is Object.from_dict(config_map("a")).creation_timestamp is None
    assert began <= obj.creation_timestamp <= deleting.deletion_timestamp <= datetime.now(UTC)


READY = {"type": "Ready", "status": "True"}


@pytest.mark.parametrize(
    ("status", "found"),
    [
        ({"conditions": [{"type": "Other"}, "junk", READY]}, READY),
        ({"conditions": [{"type": "ready"}]}, None),
        ({"conditions": {"Ready": READY}}, None),
        ({"conditions": None}, None),
        ("Running", None),
    ],
)
def test_a_condition_is_found_by_its_exact_type_whatever_else_the_status_holds(status, found):
    assert Object.from_dict(config_map("a") | {"status": status}).condition("Ready") == found
