import pytest

from informer import Delta, DeltaType, Object
from informer.predicates import annotations_changed, changed, generation_changed, labels_changed


def update(old, new):
    def make(spec=None, **metadata):
        return Object.from_dict({"metadata": {"name": "a", **metadata}, "spec": spec})

    return Delta(DeltaType.MODIFIED, make(**new), make(**old))


def test_each_predicate_sees_its_own_change_only():
    predicates = [generation_changed, labels_changed, annotations_changed, changed("spec.size")]
    changes = [{"generation": 2}, {"labels": {"a": "b"}}, {"annotations": {"a": "b"}}, {"spec": {"size": 1}}]

    for number, change in enumerate(changes):
        delta = update({"generation": 1}, {"generation": 1, **change})
        assert [test(delta) for test in predicates] == [each == number for each in range(4)]


def test_generation_changed_is_true_for_a_kind_with_no_generation():
    assert generation_changed(update({}, {}))


def test_predicates_combine_with_each_other_and_with_functions():
    delta = update({"generation": 1}, {"generation": 2})

    assert (generation_changed | labels_changed)(delta)
    assert not (generation_changed & labels_changed)(delta)
    assert ((lambda delta: True) & ~labels_changed)(delta)
    with pytest.raises(TypeError, match="combine predicates with"):
        _ = generation_changed or labels_changed
