"""`informer stuck`: lists the objects that finalizers keep from being deleted, and can remove a finalizer."""

from __future__ import annotations

import json
import logging
import sys
from dataclasses import dataclass
from datetime import UTC, datetime

from informer._cli import terminal
from informer._cli.arguments import Options
from informer._client.client import Client
from informer._model.errors import ApiError, Forbidden, NotFound
from informer._model.object import Object, group_kind
from informer._model.selectors import Selection
from informer.finalizers import find_stuck, remove

_COMMON_FIELDS = ("metadata.name", "metadata.namespace")


@dataclass(frozen=True)
class _StuckObject:
    """An object that is being deleted, and the seconds that have passed since its deletionTimestamp."""

    obj: Object
    seconds: int

    @classmethod
    def of(cls, obj: Object) -> _StuckObject:
        # During a grace period the deletionTimestamp is in the future, which counts as 0 seconds.
        held = datetime.now(UTC) - datetime.fromisoformat(obj.at("metadata.deletionTimestamp"))
        return cls(obj, max(0, int(held.total_seconds())))

    @property
    def kind(self) -> str:
        group, kind = group_kind(self.obj)
        return f"{kind}.{group}" if group else kind

    @property
    def waits_for_contents(self) -> bool:
        """Whether this is a Namespace that the cluster has not finished emptying.

        Until it is empty, a Namespace has `spec.finalizers`, which are separate from `metadata.finalizers`.
        """
        return self.kind == "Namespace" and not self.obj.partial and bool(self.obj.at("spec.finalizers"))

    def __str__(self) -> str:
        return f"{self.kind} {self.obj.key}"


def run(options: Options) -> int:
    selection = Selection.of(None, options.selector or None, options.field_selector or None)
    _check_fields(selection)
    client = options.connect()
    namespace = options.chosen_namespace(client)
    with terminal.library_log(logging.WARNING):
        found = [each for each in _search(client, namespace) if _is_selected(each, selection)]
    if options.remove is None:
        found = [each for each in found if each.seconds >= options.older_than]
    held = [each for each in found if options.remove in (None, *each.obj.finalizers)]
    shown = [each for each in held if each.seconds >= options.older_than]
    if options.output:
        print(json.dumps([_as_dict(each) for each in shown], indent=2))
    elif shown:
        print(_table(shown))
    sys.stdout.flush()
    if younger := len(held) - len(shown):
        terminal.tell(
            f"Left out {_count_of_objects(younger)} that {options.remove} has held for less than "
            f"{terminal.age(options.older_than)}, counted from the end of any grace period, because the "
            "clean-up may still be running. To include every age, pass --older-than 0."
        )
    elif not shown:
        where = "the cluster" if namespace is None else f'namespace "{namespace}" (-A looks everywhere)'
        terminal.tell(f"Nothing is held by {options.remove or 'a finalizer'} in {where}.")
    for each in found:
        if each.waits_for_contents and options.remove in (None, *each.obj.at("spec.finalizers")):
            terminal.tell(_explain_terminating_namespace(each.obj))
    return 0 if options.remove is None or not shown else _remove(client, shown, options.remove, options.yes)


def _check_fields(selection: Selection) -> None:
    """Refuse a field selector on any field that not all kinds have."""
    for requirement in selection.fields.requirements:
        if requirement.field not in _COMMON_FIELDS:
            raise ValueError(
                f"stuck searches every kind, so it cannot select by {requirement.field}: "
                f"use {' or '.join(_COMMON_FIELDS)}"
            )


def _count_of_objects(count: int) -> str:
    return f"{count} object{'s' * (count > 1)}"


def _is_selected(held: _StuckObject, selection: Selection) -> bool:
    return selection.labels.matches(held.obj.labels) and selection.fields.matches(
        lambda field: held.obj.at(field, "")
    )


def _search(client: Client, namespace: str | None) -> list[_StuckObject]:
    """Find the objects that finalizers keep from being deleted, and Terminating namespaces, oldest first."""
    objects = {obj.uid: obj for obj in find_stuck(client, namespace, older_than=0)}
    objects |= {obj.uid: obj for obj in _namespaces(client, namespace) if obj.deleting}
    return sorted(map(_StuckObject.of, objects.values()), key=lambda each: (-each.seconds, str(each)))


def _namespaces(client: Client, name: str | None) -> list[Object]:
    """Read the Namespace `name`, or all Namespaces if `name` is None. Return [] on a 404 or a 403."""
    try:
        return client.list("namespaces") if name is None else [client.get("namespaces", name)]
    except NotFound:
        terminal.tell(f'warning: there is no namespace "{name}"')
    except Forbidden:
        pass  # Many accounts may read the objects in a namespace, but not the Namespace itself.
    return []


def _explain_terminating_namespace(obj: Object) -> str:
    conditions = obj.at("status.conditions") or ()
    reasons = [each.get("message", "").rstrip(".") for each in conditions if each.get("status") == "True"]
    return (
        f'Namespace "{obj.name}" goes by itself once the cluster has emptied it; --remove does not force it.'
        + "".join(f" {reason}." for reason in reasons if reason)
    )


def _as_dict(held: _StuckObject) -> dict[str, object]:
    obj = held.obj
    return {
        "apiVersion": obj.api_version,
        "kind": obj.kind,
        "namespace": obj.namespace,
        "name": obj.name,
        "uid": obj.uid,
        "finalizers": list(obj.finalizers),
        "deletionTimestamp": obj.at("metadata.deletionTimestamp"),
        "heldSeconds": held.seconds,
    }


def _table(found: list[_StuckObject]) -> str:
    rows = [["NAMESPACE", "KIND", "NAME", "HELD", "FINALIZERS"]]
    for each in found:
        holders = ",".join([*each.obj.finalizers, *["(its contents)"] * each.waits_for_contents])
        age = terminal.age(each.seconds)
        rows.append([each.obj.namespace or "-", each.kind, each.obj.name, age, holders or "-"])
    return terminal.table(rows)


def _remove(client: Client, found: list[_StuckObject], finalizer: str, confirmed: bool) -> int:
    """Take the finalizer off each object, after asking unless `confirmed`. Return the exit status."""
    plan = f"{finalizer} from {_count_of_objects(len(found))}"
    if not confirmed and not (sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()):
        terminal.tell(f"Nothing was changed: there is no terminal to ask on. Add --yes to remove {plan}.")
        return 1
    if not confirmed and not _ask(f"Remove {plan}? The clean-up that it stands for will be skipped."):
        terminal.tell("Nothing was changed.")
        return 1
    failed = False
    for each in found:
        try:
            left = remove(client, each.obj, finalizer)
        except ApiError as error:
            terminal.tell(f"error: {each} keeps {finalizer}: {error}")
            failed = True
        else:
            holders = "" if left is None else ", ".join(left.finalizers)
            outcome = (
                "it is gone" if left is None else f"still held by {holders}" if holders else "it is going"
            )
            terminal.tell(f"Removed {finalizer} from {each}: {outcome}.")
    return int(failed)


def _ask(question: str) -> bool:
    print(f"{terminal.escape(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
