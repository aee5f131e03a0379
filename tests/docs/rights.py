"""Writes the table in docs/rights.md from the table that `monitoring.rbac_rules` uses."""

import re
from collections import defaultdict

from informer._client.rights import FEATURES, KIND
from tests.docs import pages

PAGE = pages.ROOT / "docs/rights.md"
_HEAD = "| Feature | Resource | Verbs |\n|---|---|---|\n"


def _rows():
    """Return one row for each title and resource. Features with the same title share their rows."""
    verbs = defaultdict(list)
    for feature in FEATURES:
        for grant in feature.grants:
            resource = f"`{grant.resource.replace(KIND, feature.kind)}`{', by name' * grant.is_named}"
            verbs[feature.title, resource] += [f"`{verb}`" for verb in grant.verbs.split()]
    return [
        f"| {title} | {resource} | {', '.join(sorted(own))} |\n" for (title, resource), own in verbs.items()
    ]


def render():
    """Return the page, with its table made afresh."""
    before, after = re.split(re.escape(_HEAD) + r"(?:\|.*\n)*", pages.read(PAGE))
    return before + _HEAD + "".join(_rows()) + after


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
