"""Writes the table in docs/rights.md from the table that `monitoring.rbac_rules` uses."""

import re

from informer._client.rights import FEATURES, KIND
from tests.docs import pages

PAGE = pages.ROOT / "docs/rights.md"
_HEAD = "| Feature | Resource | Verbs |\n|---|---|---|\n"


def _row(feature, grant):
    verbs = ", ".join(f"`{verb}`" for verb in grant.verbs.split())
    resource = grant.resource.replace(KIND, feature.kind)
    return f"| {feature.title} | `{resource}`{', by name' * grant.is_named} | {verbs} |\n"


def render():
    """Return the page, with its table made afresh."""
    before, after = re.split(re.escape(_HEAD) + r"(?:\|.*\n)*", pages.read(PAGE))
    return before + _HEAD + "".join(_row(each, grant) for each in FEATURES for grant in each.grants) + after


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
