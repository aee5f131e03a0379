"""Each property as a function of bytes, with a few inputs for the fuzzer to start from."""

import msgspec

from tests.fuzz import properties


def selectors(data):
    properties.selectors_are_refused_or_survive_being_written_out(data.decode(errors="replace"))


def paths(data):
    path, _, text = data.partition(b"\n")
    try:
        document = msgspec.json.decode(text[:400])  # too short to be nested beyond Python's reach
    except ValueError:
        document = {}
    properties.a_path_is_refused_or_reads_what_plain_indexing_does(path.decode(errors="replace"), document)


def framing(data):
    properties.framing_does_not_depend_on_where_a_stream_is_cut(data[4:], data[:4])


def splitter(data):
    properties.the_splitter_agrees_with_msgspec(data)


_EVENT = b'{"type":"ADDED","object":{"metadata":{"name":"a"},"data":%b}}\n'

SEEDS = {
    selectors: [b"a=b,c!=d,e in (f, g),h notin (),!i,example.com/j,k>1,l<2", rb"metadata.name==a\,b\=\\,c!="],
    paths: [
        b'a.b[*].c[-1]\n{"a":{"b":[{"c":[1,2]},{"c":null},3]}}',
        b"""a["b.c"]['d'][*][*]\n{"a":{"b.c":{"d":[[1.5],[],"e"]}}}""",
    ],
    framing: [
        b"\1\20\50\70" + _EVENT % b"{}" + b" \r\n" + _EVENT % b'"\\n"',
    ],
    splitter: [rb'{"a":[1,{"b":"}\"\\"}], "c" : null}', b'[[],{},"],",-1.5e3 ]'],
}
