"""Seeded sequences of create, own, finalize and delete leave the same objects in both clusters.

The real collector has many workers, so some shapes have more than one right outcome. The sequences avoid
them: ownership never joins two objects that are already related, every reference blocks, no Foreground
deletion starts above an object that is being deleted, and none that is under way gains new dependents.
test_deletion.py covers cycles and references that do not block.
"""

import random
import uuid

import pytest

from tests.conformance.harness import HOLD, MERGE, Api, named, owner
from tests.support.waiting import eventually

STEPS = 60


def state(api):
    found = {}
    for item in api.send("GET", api.config_maps)["items"]:
        metadata = item["metadata"]
        found[metadata["name"]] = {
            "deleting": "deletionTimestamp" in metadata,
            "finalizers": sorted(metadata.get("finalizers", ())),
            "owners": sorted(reference["name"] for reference in metadata.get("ownerReferences", ())),
        }
    return found


def descendants(objects, name):
    children = [child for child, obj in objects.items() if name in obj["owners"]]
    return children + [below for child in children for below in descendants(objects, child)]


def is_waiting(objects, name):
    return name in objects and "foregroundDeletion" in objects[name]["finalizers"]


class Sequence:
    """Chooses each step from the objects that there are."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.family = {}  # of every name that was ever used

    def next_step(self, objects):
        action = self.random.choice(["create"] * 4 + ["own", "finalize", "delete", "delete"])
        if action == "create" or not objects:
            name = f"o{len(self.family)}"
            self.family[name] = name
            owners = [self.new_owner(name, objects) for _ in range(self.random.choice([0, 1, 1, 1, 2]))]
            return "create", name, [*filter(None, owners)], self.random.random() < 0.35
        name = self.random.choice(sorted(objects))
        if action == "own" and (other := self.new_owner(name, objects)):
            return "own", name, [*objects[name]["owners"], other]
        if action == "delete":
            name = max(name, self.random.choice(sorted(objects)), key=lambda n: len(descendants(objects, n)))
            calm = not any(objects[below]["deleting"] for below in descendants(objects, name))
            return "delete", name, self.random.choice(["Background", "Orphan"] + ["Foreground"] * 2 * calm)
        return "finalize", name, sorted({*objects[name]["finalizers"]} ^ {HOLD})

    def new_owner(self, name, objects):
        pool = self.family if self.random.random() < 0.15 else objects  # now and then one that is gone
        candidates = [
            other
            for other in pool
            if self.family[other] != self.family[name]
            and not any(is_waiting(objects, o) for o in (other, *objects.get(other, {}).get("owners", ())))
        ]
        if not candidates:
            return None
        other = self.random.choice(candidates)
        joined = self.family[name]
        self.family = {
            key: self.family[other] if family == joined else family for key, family in self.family.items()
        }
        return other


def perform(api, references, action, name, *arguments):
    path = f"{api.config_maps}/{name}"
    if action == "create":
        owners, held = arguments
        body = named(name, ownerReferences=[references[other] for other in owners], finalizers=[HOLD] * held)
        answer = api.send("POST", api.config_maps, body)
        references[name] = owner(answer.body, blockOwnerDeletion=True)
    elif action == "delete":
        answer = api.send("DELETE", path, {"propagationPolicy": arguments[0]})
    else:
        (values,) = arguments
        change = (
            {"ownerReferences": [references[v] for v in values]}
            if action == "own"
            else {"finalizers": values}
        )
        answer = api.send("PATCH", path, {"metadata": change}, content_type=MERGE)
    return answer.code


@pytest.mark.parametrize("seed", range(4))
def test_a_random_sequence_leaves_the_same_objects_after_every_step(seed, fake_cluster, real_cluster):
    tag, sequence = uuid.uuid4().hex[:10], Sequence(seed)
    with Api(fake_cluster, tag) as fake, Api(real_cluster, tag) as real:
        fake_references, real_references, objects, collected = {}, {}, {}, 0
        for _ in range(STEPS):
            step = sequence.next_step(objects)
            print(step)
            assert perform(fake, fake_references, *step) == perform(real, real_references, *step)
            fake_cluster.settle()
            before, objects = objects, state(fake)
            collected += len(before.keys() - objects.keys() - {step[1]})
            try:
                eventually(lambda expected=objects: state(real) == expected)
            except AssertionError:
                assert objects == state(real)
            if step[0] != "create" or objects.get(step[1], {}).get("deleting", True):
                real.wait_for_collector(real.config_maps)  # or it might act on the next step with old news
        real.wait_for_collector(real.config_maps)
        assert objects == state(real)
    assert collected, "this seed never makes the collector delete anything"
