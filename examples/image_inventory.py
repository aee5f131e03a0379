"""Prints the container images that run in all the clusters of a kubeconfig, with a count of their Pods.

python examples/image_inventory.py [CONTEXT...]
"""

import sys
from collections import Counter

from informer import Fleet


def main(contexts: list[str]) -> int:
    with Fleet.from_kubeconfig(contexts=contexts or None) as fleet:
        pods = fleet.informer("pods", field_selector="status.phase=Running")
        pods.add_index("image", "spec.containers[*].image")
        for image in sorted(pods.index_values("image")):
            counts = Counter(pod.cluster for pod in pods.by_index("image", image))
            print(f"{image}:", ", ".join(f"{counts[name]} in {name}" for name in fleet if name in counts))
        skipped = pods.skipped
    for name, reason in skipped.items():
        print(f"{name} could not be read: {reason}", file=sys.stderr)
    return 1 if skipped else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
