"""A spelling means what it means to kubectl, which comes with the control plane."""

import random
import re
import subprocess

import pytest

from informer import Client
from informer._model.resource import ResourceName
from tests.support.objects import Widgets
from tests.support.waiting import eventually

GROUP = "unlucky.example.com"
# Names that are another kind's too, in this group or a built-in one: (group, kind, plural, singular, short).
UNLUCKY = [
    (GROUP, "Setting", "settings", "setting", ["sets"]),
    (GROUP, "Settings", "allsettings", "onesettings", []),
    (GROUP, "Pod", "pods", "pod", ["po", "deploy"]),
    (GROUP, "Status", "statuses", "status", ["secrets"]),
    (GROUP, "Ing", "ings", "ing", []),
    (f"{GROUP}.au", "Setting", "settings", "setting", []),
    (f"{GROUP}.au", "Set", "sets", "set", ["stg"]),
    (f"v1.{GROUP}", "Setting", "settings", "setting", []),
]


@pytest.fixture
def mapper(real_cluster):
    client, crds = real_cluster.client, []
    for group, kind, plural, singular, short in UNLUCKY:
        crd = Widgets(versions=("v1", "v2")).crd
        crd["metadata"]["name"] = f"{plural}.{group}"
        names = {"kind": kind, "plural": plural, "singular": singular, "shortNames": short}
        crd["spec"].update(group=group, names=names)
        crds.append(client.create(crd))
    discovery = Client.from_kubeconfig(real_cluster.kubeconfig)._rest.discovery

    def served():
        return sum(GROUP in each.group for each in discovery.refresh().resources)

    eventually(lambda: served() == 2 * len(crds))
    real_cluster.kubectl("api-resources")  # renews what kubectl has cached
    yield discovery.refresh()
    for crd in crds:
        client.delete(crd)
    eventually(lambda: served() == 0)


def spellings_of(resource):
    group, version = resource.group, resource.version
    qualifiers = ["", ".", f".{version}.", f".{group}", f".{version}.{group}", f".{version}.{group[:4]}"]
    qualifiers += [f".{group.partition('.')[0]}", f".{group[:-1]}", f".{group[:2]}"]
    names = [
        resource.plural,
        resource.plural.upper(),
        resource.singular,
        resource.kind,
        *resource.short_names,
    ]
    return [name + qualifier for name in names for qualifier in qualifiers]


def asked_of_kubectl(cluster, spellings):
    """The path that kubectl requests for each spelling, or else its complaint."""
    wanted = [f"{spelling}/probe-{number}" for number, spelling in enumerate(spellings)]
    with pytest.raises(subprocess.CalledProcessError) as not_found:
        cluster.kubectl("get", "--v=6", *wanted)
    found = re.findall(r"(/api[^\s\"?]*?)(?:/namespaces/default)?(/\w+)/probe-(\d+)", not_found.value.stderr)
    return {
        spellings[int(number)]: root + plural for root, plural, number in found
    } or not_found.value.stderr[-300:]


def path_of(resource):
    return resource and f"/api{'s' * bool(resource.group)}/{resource.api_version}/{resource.plural}"


def is_beyond_kubectl(spelling, resource):
    """We take a kind with no group even if its singular is another word, a short name in any case, and a
    version after a short name, which kubectl ignores or refuses."""
    name, _, qualifier = spelling.lower().partition(".")
    if name in (resource.singular, resource.plural):
        return False
    if name in resource.short_names:
        return qualifier.startswith(f"{resource.version}.") or not spelling.islower()
    return qualifier not in (resource.group, f"{resource.version}.{resource.group}")


@pytest.fixture
def ours(mapper):
    """What we make of each spelling of each kind, but for those that other tests have installed."""
    kinds = [each for each in mapper.resources if "example" not in each.group or GROUP in each.group]
    spellings = dict.fromkeys(spelling for each in kinds for spelling in spellings_of(each))
    return {spelling: mapper.find(ResourceName.of(spelling)) for spelling in spellings}


def test_a_spelling_names_the_same_resource_as_for_kubectl_or_is_refused_by_both(real_cluster, ours):
    taken = [text for text, found in ours.items() if found and not is_beyond_kubectl(text, found)]
    unlucky = [text for text in taken if GROUP in ours[text].group]
    rng = random.Random(1)  # kubectl slows itself down after 300 requests
    chosen = [*rng.sample(unlucky, 150), *rng.sample(taken, 130), "storageclasses.storage", "roles.rbac"]

    theirs = asked_of_kubectl(real_cluster, chosen)

    assert {text: path_of(ours[text]) for text in chosen} == theirs

    refused = [text for text, found in ours.items() if not found]
    for spelling in [*rng.sample(refused, 12), "pods.apps", "roles.authorization"]:
        assert "doesn't have a resource type" in asked_of_kubectl(real_cluster, [spelling]), spelling
