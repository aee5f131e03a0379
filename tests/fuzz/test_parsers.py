"""Property tests of the parsers. `python -m tests.fuzz` tries the same properties for longer."""

import json

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from informer._model import rawjson
from informer._model.rawjson import MISSING, Malformed, compile_path
from informer._model.selectors import FieldRequirement, field_selector, label_selector
from tests.fuzz import properties, targets

steady = settings(
    max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def strung(*tokens):
    return st.lists(st.sampled_from(tokens), max_size=8).map("".join)


awkward = strung(*'"\\{}[],:=!<. \n\0é\U0001f600a')
keys = st.sampled_from("ab") | st.sampled_from("ab") | awkward
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | awkward
)
values = st.recursive(
    scalars, lambda each: st.lists(each, max_size=3) | st.dictionaries(keys, each, max_size=3), max_leaves=10
)
documents = st.dictionaries(keys, values, max_size=3)
words = st.sampled_from(["a", "b", "in", "notin", "1", "A_b.c"])


def deep(levels, inside=b"1"):
    return b"[" * levels + inside + b"]" * levels


@steady
@given(strung(*"ab1=!,()<> \\/\0", "==", "!=", " in ", " notin ", "a=b", "a in (b") | st.text())
def test_a_selector_is_refused_or_survives_being_written_out(text):
    properties.selectors_are_refused_or_survive_being_written_out(text)


@steady
@given(
    st.lists(
        st.tuples(words, st.booleans(), st.lists(words | st.just(""), max_size=3)), min_size=1, max_size=3
    ),
    st.dictionaries(words, words | st.just("")),
)
def test_match_expressions_mean_the_same_as_a_dict_and_as_text(terms, labels):
    operators = {(1, 1): "In", (0, 1): "NotIn", (1, 0): "Exists", (0, 0): "DoesNotExist"}
    expressions = [{"key": k, "operator": operators[wanted, bool(v)], "values": v} for k, wanted, v in terms]
    right = all((labels.get(k) in v if v else k in labels) == wanted for k, wanted, v in terms)

    selector = label_selector({"matchExpressions": expressions})

    assert selector.matches(labels) == right
    assert label_selector(str(selector)) == selector


@steady
@given(awkward)
def test_no_field_value_can_add_a_term_to_its_selector(value):
    written = str(field_selector({"metadata.name": value}))
    assert field_selector(written).requirements == (FieldRequirement("metadata.name", True, value),)


@steady
@given(st.data(), documents)
def test_a_path_reads_what_plain_indexing_does(data, document):
    steps, value = [], document
    while isinstance(value, dict | list) and value:
        step = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(-1, len(value))))
        steps.append("[*]" if isinstance(step, int) and data.draw(st.booleans()) else step)
        value = value[step]
    steps += data.draw(st.lists(st.sampled_from(["a", 0, 5, "[*]"]), max_size=1))
    properties.a_path_is_refused_or_reads_what_plain_indexing_does(tuple(steps), document)


@steady
@given(strung(*"ab.[]*\"'-0", "[0]", "[*]", '["a"]', ".a") | st.text())
def test_any_text_is_a_path_or_is_refused(path):
    properties.a_path_is_refused_or_reads_what_plain_indexing_does(path, {"a": [{"a": [1]}, {"b": 2}]})


@pytest.mark.parametrize(
    ("path", "right"),
    [
        ("a[0].b", 1),
        ("a[-1].b", 2),
        ("a[*].b", [1, 2]),
        ("a[2]", MISSING),
        ("a[*].c[*]", [3]),
        ("a.b", MISSING),
    ],
)
def test_a_very_deep_neighbour_does_not_hide_a_field(path, right):
    text = b'{"a":[{"b":1,"c":[3]},{"deep":%b,"b":2}]}' % deep(11_000)
    assert compile_path(path).read(text) == right


@steady
@given(st.lists(documents, max_size=4), st.sampled_from([b"\n", b"\r\n", b"\n\n"]), st.lists(st.integers()))
def test_events_come_out_whole_however_the_stream_is_cut(objects, newline, cuts):
    stream = newline.join(json.dumps({"type": "ADDED", "object": each}).encode() for each in objects)

    events = properties.framing_does_not_depend_on_where_a_stream_is_cut(stream, cuts)

    assert [{name: json.loads(raw) for name, raw in fields.items()} for _, fields in events] == objects


@steady
@given(st.binary(max_size=30).filter(bytes.strip), st.lists(st.integers()))
def test_junk_ends_a_stream_after_the_events_before_it(junk, cuts):
    good = b'{"type":"ADDED","object":{}}\n'
    events = properties.framing_does_not_depend_on_where_a_stream_is_cut(good + junk + b"\n" + good, cuts)
    assert events == [("ADDED", {}), "junk"]


@steady
@given(documents | st.lists(values, max_size=3), st.sampled_from([None, 1]), st.booleans())
@example({}, None, False)
@example([], None, False)
def test_the_splitter_agrees_with_msgspec(value, indent, escaped):
    properties.the_splitter_agrees_with_msgspec(
        json.dumps(value, indent=indent, ensure_ascii=escaped).encode()
    )


@pytest.mark.parametrize(
    "shape",
    [
        b'{"a":%b',
        b'{"a",%b}',
        b'{"a":%b:"b":1}',
        b'{"a":%b,}',
        b'{"a":%b,"b":}',
        b'{"a":[%b}}',
        b'{"a":%b}{}',
        b'{"a":%b,1:2}',
    ],
)
def test_deep_json_of_the_wrong_shape_is_refused(shape):
    with pytest.raises(Malformed):
        rawjson.members(shape % deep(11_000))


def test_the_fuzzer_starts_from_inputs_that_pass():
    assert all(target(seed) is None for target, seeds in targets.SEEDS.items() for seed in seeds)


@pytest.mark.parametrize(
    ("path", "right"),
    [
        ("a.é", 1),
        ("a.ü", MISSING),
        ("a.é.b", MISSING),
        ("a.b.é", 3),
        ("a.c.é", MISSING),
        ("a.list[*].ü", []),
    ],
)
def test_a_key_that_is_not_ascii_finds_its_own_field_and_never_the_empty_key(path, right):
    text = '{"a":{"é":1,"":2,"b.é":3,"list":[{"":4}]}}'.encode()
    assert compile_path(path).read(text) == right
