"""Installing and uninstalling kinds, accounts with few rights, and a `setup` that keeps a diary."""

import contextlib
import uuid

from informer import Client, NotFound
from tests.support.objects import Recorder, Widgets
from tests.support.waiting import eventually

RBAC = "rbac.authorization.k8s.io"


def own_label():
    """A label that no other test's CRD has."""
    return {"example.com/set": uuid.uuid4().hex}


def filled(client, *names, **options):
    widgets = Widgets(**options).install(client)
    for name in names:
        client.create(widgets.body(name))
    return widgets


def uninstall(client, widgets):
    client.delete(widgets.crd)

    def is_gone():
        try:
            client.get("customresourcedefinitions", widgets.name)
        except NotFound:
            return True

    eventually(is_gone)


def relabel(client, widgets, labels):
    client.patch(widgets.crd, {"metadata": {"labels": labels}})


def serve_only(client, widgets, version):
    versions = [{**each, "served": each["name"] == version} for each in widgets.crd["spec"]["versions"]]
    client.patch(widgets.crd, {"spec": {"versions": versions}})
    widgets.version = version


def recorded(view):
    recorder = Recorder()
    view.add_handler(recorder).wait_for_sync()
    return recorder


def names(objects):
    return sorted(obj.name for obj in objects)


def kinds_of(informer_set):
    return [str(resource) for resource in informer_set.resources]


class Account:
    """A ServiceAccount on a real cluster, with only the rights that it is granted."""

    def __init__(self, cluster):
        self._admin, self._endpoint = cluster.client, cluster._running.apiserver.endpoint
        self._name = f"account-{uuid.uuid4().hex[:10]}"
        self.kubeconfig = cluster.kubeconfig_for("default", self._name)
        self.client = Client.from_kubeconfig(self.kubeconfig)

    def grant(self, kind, namespace=None, verbs=("list", "watch")):
        """Returns the binding, once it has taken effect."""
        plural, _, group = kind.partition(".")
        role = "Role" if namespace else "ClusterRole"
        metadata = {
            "name": f"right-{uuid.uuid4().hex[:10]}",
            **({"namespace": namespace} if namespace else {}),
        }
        head = {"apiVersion": f"{RBAC}/v1", "metadata": metadata}
        rules = [{"apiGroups": [group], "resources": [plural], "verbs": list(verbs)}]
        self._admin.create({**head, "kind": role, "rules": rules})
        subjects = [{"kind": "ServiceAccount", "namespace": "default", "name": self._name}]
        role_ref = {"apiGroup": RBAC, "kind": role, "name": metadata["name"]}
        binding = self._admin.create(
            {**head, "kind": f"{role}Binding", "subjects": subjects, "roleRef": role_ref}
        )
        eventually(lambda: self.may(verbs[0], kind, namespace))
        return binding

    def may(self, verb, kind, namespace=None):
        plural, _, group = kind.partition(".")
        attributes = {"verb": verb, "group": group, "resource": plural, "namespace": namespace or ""}
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SubjectAccessReview",
            "spec": {"user": f"system:serviceaccount:default:{self._name}", "resourceAttributes": attributes},
        }
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return self._endpoint.call("POST", path, review)["status"]["allowed"]


class Children:
    """A `setup` whose context holds a handler. `diary` has each entry, and each exit with what was left."""

    def __init__(self):
        self.diary = []
        self.recorders = {}

    @contextlib.contextmanager
    def __call__(self, informer):
        name, recorder = str(informer.resource), Recorder()
        with informer.add_handler(recorder) as subscription:
            subscription.wait_for_sync()
            self.recorders[name] = recorder
            self.diary.append(("enter", name))
            yield
        self.diary.append(("exit", name, sorted(recorder.objects)))

    def wait_for(self, count):
        eventually(lambda: len(self.diary) >= count, timeout=40)
        return self.diary
