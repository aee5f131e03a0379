import pytest

from informer import set_condition


@pytest.mark.parametrize("filler", ["x", "é", "\U0001f600", "\udcff"])
def test_a_long_message_and_reason_are_cut_to_what_the_server_takes(real_cluster, namespace, filler):
    client, metadata = real_cluster.client, {"name": "a", "namespace": namespace}
    budget = client.create({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata})
    arguments = "Ready", False, "Abc:" * 300, f"Traceback {filler * 40_000} KeyError"
    conditions = set_condition(None, *arguments)

    stored = client.patch(budget, {"status": {"conditions": conditions}}, subresource="status")

    message = stored.at("status.conditions[0].message")
    assert message.startswith("Traceback") and message.endswith("KeyError") and "[cut]" in message
    assert set_condition(stored.at("status.conditions"), *arguments) == conditions


def test_a_message_that_just_fits_is_not_cut():
    assert set_condition(None, "Ready", True, "A", "é" * 16_384)[0]["message"] == "é" * 16_384


@pytest.mark.parametrize("change", [(False, "A"), (True, "B"), (True, "A", "why")])
def test_an_observed_generation_does_not_outlive_what_was_observed(change):
    conditions = set_condition(None, "Ready", True, "A", observed_generation=3)
    del conditions[0]["message"]  # as the server leaves out an empty one

    assert set_condition(conditions, "Ready", True, "A")[0]["observedGeneration"] == 3
    assert "observedGeneration" not in set_condition(conditions, "Ready", *change)[0]
