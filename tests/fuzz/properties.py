"""What must hold of our parsers for any input. Both the property tests and the fuzzer call these."""

import contextlib
import itertools
import json

import msgspec

from informer._client.list_watch import EventFramer
from informer._model import rawjson
from informer._model.rawjson import MISSING, Malformed, compile_path
from informer._model.selectors import field_selector, label_selector


def selectors_are_refused_or_survive_being_written_out(text):
    for parse in (label_selector, field_selector):
        try:
            selector = parse(text)
        except ValueError as error:
            assert "selector" in str(error)
        else:
            assert parse(str(selector)) == selector


def plainly_at(value, steps):
    if not steps:
        return value
    step, rest = steps[0], steps[1:]
    if step == "[*]" and isinstance(value, list):
        found = [each for each in (plainly_at(item, rest) for item in value) if each is not MISSING]
        return list(itertools.chain(*found)) if "[*]" in rest else found
    if step != "[*]" and isinstance(value, list if isinstance(step, int) else dict):
        with contextlib.suppress(LookupError):
            return plainly_at(value[step], rest)
    return MISSING


def a_path_is_refused_or_reads_what_plain_indexing_does(path, document):
    try:
        compiled = compile_path(path)
    except ValueError as error:
        assert "path" in str(error)
        return
    right = plainly_at(document, compiled.steps)
    for text in (msgspec.json.encode(document), json.dumps(document).encode()):  # the second escapes more
        assert compiled.read(text) == right
        assert compiled.walk(msgspec.Raw(text)) == right


def framed(pieces):
    events, framer = [], EventFramer()
    try:
        for batch in itertools.chain(
            itertools.chain.from_iterable(map(framer.feed, pieces)), framer.finish()
        ):
            events += [(each.type, {name: bytes(raw) for name, raw in each.object.items()}) for each in batch]
    except Malformed:
        events.append("junk")
    return events


def framing_does_not_depend_on_where_a_stream_is_cut(stream, cuts):
    edges = [0, *sorted(cut % (len(stream) + 1) for cut in cuts), len(stream)]
    events = framed(stream[start:end] for start, end in itertools.pairwise(edges))
    assert events == framed([stream])
    return events


def the_splitter_agrees_with_msgspec(text):
    """It may let junk inside a member pass, but it raises nothing but Malformed, and is right on JSON."""
    for split, shape in (
        (rawjson._deep_members, rawjson.Members),
        (rawjson._deep_elements, list[msgspec.Raw]),
    ):
        try:
            right = msgspec.json.decode(text, type=shape)
        except (ValueError, RecursionError):
            with contextlib.suppress(Malformed):
                split(text)
        else:
            assert split(text) == right
