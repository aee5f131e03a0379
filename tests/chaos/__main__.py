"""Run chaos for a long time. The seed fixes the faults and the writes, but not how they fall together.

Informers, handlers, an elector and two controllers run in a process of their own, behind a proxy in front of
a real control plane. Writers change objects, and a fault strikes every few seconds. At random moments the
writers pause, and the cache, its indexes and every handler must then come to equal the server. The run also
fails if a reconcile acts on a cache that is known to be stale, or if memory, threads or sockets keep growing.
"""

import argparse
import random
import sys
import time

from informer.testing import ControlPlane
from tests.chaos.faults import ONE_SIDED, WEIGHTS
from tests.chaos.run import ALLOWED_GROWTH, APISERVER_ARGS, Run
from tests.leaderelection.fleet import FAULTS, Fleet, roll_from_the_released_elector_and_back
from tests.leaderelection.simulation import run_chaos
from tests.support import release
from tests.support.objects import new_namespace

_SECONDS_PER_FAULT = 4  # when behind this, as after a restart, faults come without a pause
_LEAST_PER_MINUTE = 10


def shuffled_for_ever(random):
    yield from ONE_SIDED  # first, so that even a short run has them
    while True:
        yield from random.sample(list(WEIGHTS), counts=WEIGHTS.values(), k=sum(WEIGHTS.values()))


def strike_for(run, seconds):
    began = time.monotonic()
    for count, fault in enumerate(shuffled_for_ever(run.random), 1):
        print(f"{time.monotonic() - began:6.0f} s  {count:4}  {fault}", flush=True)
        run.strike(fault)
        if run.hail:
            time.sleep(_SECONDS_PER_FAULT)
        if run.random.random() < (0.3 if run.hail else 0.5):  # otherwise the next may strike in mid-recovery
            run.check()
            print("          checked:", {name: run.samples[-1][name] for name in ALLOWED_GROWTH}, flush=True)
            time.sleep(max(min(count * _SECONDS_PER_FAULT, seconds) - (time.monotonic() - began), 0))
        if time.monotonic() - began >= seconds:
            break
    run.check()


def report(run):
    last = run.samples[-1]
    print(f"\nfaults: {run.struck.total()} {dict(run.struck)}")
    if run.hail:
        print(f"small faults: {run.hail.struck.total()} {dict(run.hail.struck)}")
    print(f"writes: {run.writers.writes}; terms of leadership: {last['terms']}")
    print(f"deltas: {sum(last['deltas'].values())} {last['deltas']}; faults of order: {len(last['faults'])}")
    print(f"checked for stale caches: {run.sweeps()}")
    print(f"checks that matched the server: {len(run.samples)}; the slowest took {run.slowest_check:.1f} s")
    print(f"the informer's CPU: {last['cpu']:.1f} s")
    for measure, (early, late) in run.levels().items():
        most = max(sample[measure] for sample in run.samples)
        print(f"{measure}: {early} in the second quarter, {late} in the last, {most} at most")


def simulate_shards(seed):
    print("shards: simulating 100 replicas and 256 shards", flush=True)
    run_chaos(seed, replicas=100, count=256, strikes=18, stall_chance=0.00005, retry_period=4)
    print("shards: no terms overlapped in the simulation, and its shares ended even", flush=True)


def roll_shards(cluster):
    with release.unpacked() as released:
        if released is None:
            print("shards: no rolling update, because this clone lacks the released commit", flush=True)
            return
        namespace = new_namespace(cluster.client)
        roll_from_the_released_elector_and_back(cluster, namespace, released, replicas=2, counts=[4, 6])
    print("shards: no terms overlapped in a rolling update from the released elector and back", flush=True)


def strike_shards(cluster, seed, seconds):
    began, choose = time.monotonic(), random.Random(seed)
    with Fleet(cluster, "default", seed) as fleet:

        def strike(fault):
            print(f"{time.monotonic() - began:6.0f} s  shards: {fault}", flush=True)
            fleet.strike(fault)

        fleet.start(5)
        fleet.check()
        for fault in FAULTS:  # Each fault strikes once first, so that even a short run has them all.
            strike(fault)
        assert fleet.check() >= 20
        while time.monotonic() - began < seconds:
            strike(choose.choice(FAULTS))
            if choose.random() < 0.2:
                fleet.check()
        print(f"shards: {fleet.check()} terms, none of them overlapping; every object is reconciled")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument(
        "--shard-minutes",
        type=float,
        default=5,
        help="for five sharded replicas, which go first. 0 also skips the other runs of shards",
    )
    parser.add_argument(
        "--dense",
        action="store_true",
        help="add a hail of small faults, and make the controllers async and sharded",
    )
    parser.add_argument("--busy", action="store_true", help="run a thread that computes beside the informers")
    args = parser.parse_args()
    if not __debug__:
        parser.error("the checks are assertions: run it without -O")
    print(f"seed {args.seed}", flush=True)
    if args.shard_minutes:
        simulate_shards(args.seed)
        with ControlPlane(controller_manager=False) as cluster:
            roll_shards(cluster)
            strike_shards(cluster, args.seed, args.shard_minutes * 60)
    if not args.minutes:
        return
    with (
        ControlPlane(controller_manager=False, apiserver_args=APISERVER_ARGS) as cluster,
        Run(cluster, args.seed, [mode for mode in ("dense", "busy") if getattr(args, mode)]) as run,
    ):
        strike_for(run, args.minutes * 60)
    report(run)
    if growth := run.growth():
        sys.exit(f"FAILED: not flat: {growth}")
    if not all(run.sweeps().values()):
        sys.exit(f"FAILED: the check for stale caches had nothing to judge: {run.sweeps()}")
    if not run.hail and run.struck.total() < args.minutes * _LEAST_PER_MINUTE:
        sys.exit(f"FAILED: recovery was so slow that fewer than {_LEAST_PER_MINUTE} faults a minute struck")
    print("passed")


main()
