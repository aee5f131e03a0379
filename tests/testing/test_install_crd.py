"""install_crd with paths, on both clusters."""

import json

import pytest
import yaml

from informer import ApiError
from tests.support.objects import Widgets, config_map


def test_every_crd_in_a_folder_is_served_on_return_however_its_file_was_saved(cluster, tmp_path):
    kinds = a, b, c, d = [Widgets() for _ in range(4)]
    several = "---\n# comment\n" + yaml.safe_dump_all([a.crd, None, config_map("not-a-crd"), b.crd])
    (tmp_path / "several.yaml").write_bytes(several.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "list.yml").write_text(yaml.safe_dump({"kind": "List", "items": [c.crd]}), encoding="utf-16")
    (tmp_path / "one.json").write_text(json.dumps(d.crd, indent="\t"))
    (tmp_path / "kustomization.yaml").write_text("resources: [several.yaml]")
    (tmp_path / "README.md").write_text("{{ not YAML")

    cluster.install_crd(tmp_path)

    assert [cluster.client.list(each.name) for each in kinds] == [[]] * 4
    assert not cluster.client.list("configmaps", field_selector="metadata.name=not-a-crd")


def test_a_file_replaces_the_crd_and_is_read_as_kubectl_reads_it(cluster, tmp_path):
    widgets, file = Widgets(), tmp_path / "crd.yaml"
    cluster.install_crd(widgets.crd)
    widgets.crd["metadata"]["annotations"] = {"sign": "SIGN", "day": "DAY"}
    file.write_text(yaml.safe_dump(widgets.crd).replace("SIGN", "=").replace("DAY", "2020-01-02"))

    cluster.install_crd(str(file))

    assert cluster.client.get("crds", widgets.name).annotations == {"sign": "=", "day": "2020-01-02"}


def test_what_cannot_be_installed_is_an_error_that_says_why(cluster, tmp_path):
    with pytest.raises(FileNotFoundError):
        cluster.install_crd(tmp_path / "missing.yaml")
    with pytest.raises(ValueError, match="holds no CustomResourceDefinition"):
        cluster.install_crd(tmp_path)
    (tmp_path / "crd.yaml").write_text("{{- if .Values.crds }}\nkind: CustomResourceDefinition")
    with pytest.raises(ValueError, match=r"crd\.yaml is not YAML"):
        cluster.install_crd(tmp_path)
    with pytest.raises(ApiError, match=r"metadata\.name"):
        cluster.install_crd({**Widgets().crd, "metadata": {"name": "wrong"}})
