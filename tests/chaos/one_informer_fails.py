"""One of the sweeper's two informers fails, and when it is watching again its missed events come late."""

from tests.chaos.sweeper import MARK, SWEPT_NAMESPACE, is_for_the_sweeper, swept_object
from tests.support.waiting import eventually

_ROUNDS = 4  # of the witness, in each of the two phases
_STATUS = 507  # which no other fault gives


def create_marks(client):
    client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": SWEPT_NAMESPACE}})
    client.create(swept_object("configmaps", MARK, n="0", uses=MARK))
    client.create(swept_object("secrets", MARK, n="0"))


def fail_one_informer(kind, cluster, proxy, subject, patience):
    client = cluster.client

    def is_struck(request):
        return is_for_the_sweeper(request) and request.method == "GET" and request.path.endswith(kind)

    def status():
        return subject.ask("swept_status", kind)

    def report():
        return subject.ask("sweeps")

    def let_the_witness_look():
        goal = report()["counts"].get("rounds", 0) + _ROUNDS
        eventually(lambda: report()["counts"].get("rounds", 0) >= goal, patience)

    def secrets():
        return {each.name for each in client.list("secrets", SWEPT_NAMESPACE)}

    def wait_for_the_sweeper(is_done):
        try:
            eventually(is_done, patience)
        except AssertionError as error:
            raise AssertionError(
                f"the sweeper did not resume: {subject.ask('status')}, {report()}"
            ) from error

    proxy.fail_next(_STATUS, times=10**6, match=is_struck)
    # Only this fault's own error proves that no watch is open. Watches are renewed every two seconds.
    eventually(lambda: status() == {"state": "retrying", "code": _STATUS}, patience)
    user = client.create(swept_object("configmaps", "user", uses="in-use"))
    if kind == "secrets":  # the other watch may be behind with no error, which no controller can know
        eventually(lambda: subject.ask("sweeper_has_seen", user.key, user.uid), patience)
    for name in ("in-use", "unused"):
        client.create(swept_object("secrets", name))
    let_the_witness_look()

    proxy.hold_watches(is_struck)
    proxy.forget_faults(lambda match: match is is_struck)
    eventually(lambda: status()["state"] == "watching", patience)
    let_the_witness_look()
    proxy.heal()

    wait_for_the_sweeper(lambda: not report()["probes waiting"] and "unused" not in secrets())
    assert not (found := report())["violations"], f"reconciles began on a stale cache: {found}"
    assert "in-use" in secrets(), "the sweeper deleted a Secret that was in use"
    client.delete(user)
    wait_for_the_sweeper(lambda: secrets() == {MARK})
