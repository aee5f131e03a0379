"""Object: one Kubernetes object as compact JSON bytes, decoded only where it is read.

A dict and a list that refuse changes, yet compare and serialise as the plain ones do.

One copy of the short texts that many objects have in common, such as the labels of a workload's Pods.

There is no lock: each use of the dict is a single atomic step, and a race costs only a second copy.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, overload

import msgspec

from informer._model import models, rawjson, write_checks
from informer._model.compression import Block
from informer._model.rawjson import (
    MISSING,
    FieldPath,
    Malformed,
    Members,
    compile_path,
    decode_head,
    head_of,
    repair,
)
from informer._model.rawjson import Head as Head
from informer._model.validation import split_api_version


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("an Object's metadata is read-only: edit obj.to_dict() and write that")


class ReadOnlyDict(dict[str, Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class ReadOnlyList(list[Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


_MAX_TEXTS = 4096
_MAX_BYTES = 1024


class _SharedTexts(dict[bytes, bytes]):
    def __missing__(self, text: bytes) -> bytes:
        if len(text) <= _MAX_BYTES:
            if len(self) >= _MAX_TEXTS:
                self.clear()
            self[text] = text
        return text


shared = _SharedTexts()  # `shared[text]` is equal to `text`


T = TypeVar("T")

_PICKLE_FORMAT = 1
_NO_LABELS = b"{}"
_TYPE_FIELDS = ("apiVersion", "kind")

_encode = msgspec.json.Encoder().encode
_decode_labels = msgspec.json.Decoder(dict[str, Any]).decode


class Extent(Enum):
    """How much of the server's object is held. The values are stored in pickles."""

    WHOLE = "whole"
    TRANSFORMED = "transformed"
    METADATA = "metadata"


_METADATA = Extent.METADATA  # Looking a member up on its enum is slow enough to show in `at`.


class ObjectType(NamedTuple):
    """What many Objects share, and so do not hold in their bodies."""

    api_version: str
    kind: str
    extent: Extent
    group_kind: tuple[str, str]
    from_server: bool  # False for what the program has made. Equality and pickles leave it out.


@functools.lru_cache(maxsize=4096)
def object_type(api_version: str, kind: str, extent: Extent, from_server: bool = True) -> ObjectType:
    return ObjectType(api_version, kind, extent, (split_api_version(api_version)[0], kind), from_server)


def read_head(fields: Members) -> Head:
    """An object's name and version, for when nothing else of it is needed."""
    try:
        return decode_head(fields["metadata"])
    except (KeyError, ValueError, RecursionError):
        return head_of(rawjson.members(repair(fields)[0]["metadata"]))


class Object(Mapping[str, Any]):
    """An immutable Kubernetes object: a Mapping in wire spelling, with its metadata as attributes.

    Each value read from it is a private copy. To change an object, edit one `to_dict()` and write that.
    Objects are equal when their contents are, and sort by key.
    """

    __slots__ = (
        "_body",
        "_created",
        "_deleting",
        "_generation",
        "_key",
        "_labels",
        "_ties",
        "_type",
        "_uid",
        "_version",
    )

    # Without apiVersion and kind. A Packer may at any moment put another form of the same text here.
    _body: bytes | Block
    _created: bytes
    _deleting: bool
    _generation: int | None
    _key: str
    _labels: bytes
    _ties: bytes  # its owners and finalizers
    _type: ObjectType
    _uid: str
    _version: str

    def __init__(self) -> None:
        raise TypeError("Objects come from a Client or an Informer; for a test, use Object.from_dict()")

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Object:
        """Make an Object from a dict in wire spelling, which needs `metadata.name`."""
        if isinstance(body, Object):
            return body
        if not isinstance(body, Mapping):
            raise TypeError(f"from_dict takes a dict, not {type(body).__name__}")
        extent = Extent.TRANSFORMED if write_checks.is_partial_copy(body) else Extent.WHOLE
        kind = object_type(str(body.get("apiVersion") or ""), str(body.get("kind") or ""), extent, False)
        try:
            obj = build(rawjson.members(_checked_json(body)[0]), kind)
        except Malformed as error:
            raise ValueError(f"this dict is not a Kubernetes object: {error}") from None
        if not obj.name:
            raise ValueError("this dict is not a Kubernetes object: it has no metadata.name")
        return obj

    @property
    def key(self) -> str:
        """`namespace/name`, or the name alone if cluster-scoped."""
        return self._key

    @property
    def name(self) -> str:
        return self._key.rpartition("/")[2]

    @property
    def namespace(self) -> str | None:
        """None if cluster-scoped."""
        return self._key.rpartition("/")[0] or None

    @property
    def uid(self) -> str:
        return self._uid

    @property
    def resource_version(self) -> str:
        return self._version

    @property
    def generation(self) -> int | None:
        """None for kinds that have none, such as ConfigMaps."""
        return self._generation

    @property
    def kind(self) -> str:
        return self._type.kind

    @property
    def api_version(self) -> str:
        return self._type.api_version

    @property
    def labels(self) -> Mapping[str, str]:
        try:
            return ReadOnlyDict(_decode_labels(self._labels))
        except (ValueError, RecursionError):
            # A selector reads every object's labels, so a value that Python cannot build must not raise.
            texts = {key: bytes(value) for key, value in rawjson.members(self._labels).items()}
            return ReadOnlyDict({key: rawjson.decode(v) for key, v in texts.items() if v[:1] == b'"'})

    @property
    def annotations(self) -> Mapping[str, str]:
        return ReadOnlyDict(self.at("metadata.annotations") or ())

    @property
    def finalizers(self) -> Sequence[str]:
        return ReadOnlyList(self._tie("finalizers"))

    @property
    def owner_references(self) -> Sequence[Mapping[str, Any]]:
        """In wire spelling: `apiVersion`, `kind`, `name`, `uid`, `controller`."""
        return ReadOnlyList(map(ReadOnlyDict, self._tie("ownerReferences")))

    @property
    def deleting(self) -> bool:
        """Whether it has a `deletionTimestamp`."""
        return self._deleting

    @property
    def creation_timestamp(self) -> datetime | None:
        """An aware datetime. None for an object that the server has not stored."""
        return _moment(rawjson.decode(self._created))

    @property
    def deletion_timestamp(self) -> datetime | None:
        """An aware datetime, or None unless it is being deleted."""
        return _moment(self.at("metadata.deletionTimestamp")) if self._deleting else None

    def condition(self, type: str) -> dict[str, Any] | None:
        """The entry of `status.conditions` that has this `type`, or None."""
        conditions = self.at("status.conditions")
        entries = conditions if isinstance(conditions, list) else ()
        return next((each for each in entries if isinstance(each, dict) and each.get("type") == type), None)

    @property
    def partial(self) -> bool:
        """Whether it is metadata-only or transformed, so that writing it back would wipe fields."""
        return self._type.extent is not Extent.WHOLE

    def at(self, path: FieldPath, default: Any = None) -> Any:
        """One field, without decoding the others, or `default` if it is absent.

        `[0]` picks from a list, and `[*]` maps over one, leaving out items that lack the field. The last
        key may have dots, as in `metadata.labels.a.b/c`. For any other, write `spec["a.b"].c` or a tuple.
        """
        compiled = compile_path(path)
        field = compiled.steps[0]
        if field in _TYPE_FIELDS:
            value = compiled.walk(self._type_fields())
        else:
            if self._type.extent is _METADATA:
                self._require_metadata(field)
            value = compiled.read(self._text())
        return default if value is MISSING else value

    def to_json(self, *, partial: bool = False) -> bytes:
        """The whole object as compact JSON. A partial Object needs `partial=True`."""
        if self.partial and not partial:
            raise ValueError(
                f"{self!r} is partial, and writing it back would wipe the fields that it lacks: "
                "pass partial=True to read it, and use Client.patch or Client.get to change it"
            )
        head = _encode(self._type_fields())
        return self._text() if head == b"{}" else b"%b,%b" % (head[:-1], self._text()[1:])

    def to_dict(self, *, partial: bool = False) -> dict[str, Any]:
        """The whole object as a new dict. A partial Object needs `partial=True`."""
        body: dict[str, Any] = rawjson.decode(self.to_json(partial=partial))
        return write_checks.mark_partial(body) if self.partial else body

    @overload
    def to_model(self, cls: None = None, *, partial: bool = False) -> Any: ...
    @overload
    def to_model(self, cls: type[T], *, partial: bool = False) -> T: ...
    def to_model(self, cls: type[Any] | None = None, *, partial: bool = False) -> Any:
        """The official model, such as `V1Pod`; or `cls`: a msgspec Struct, dataclass or pydantic model.

        `cls` describes the whole object. A field that it misses by its spelling or its level is a ValueError.
        """
        text = self.to_json(partial=partial)
        cls = cls or models.model_for(self.api_version, self.kind)
        try:
            model = models.build_model(cls, text)
        except Exception as error:
            if self.kind != "Secret":
                if isinstance(error, ValueError) and not models.is_model(cls):
                    error.add_note(models.HOW_FIELDS_ARE_READ)
                raise
        else:
            models.check(model, text)
            write_checks.mark_model(model, partial=self.partial)
            return model
        # Raised out here, so that the error which quotes the data is not even its context.
        raise ValueError(
            f"{self!r} does not fit {cls.__name__}: compare their fields and types. "
            + models.HOW_FIELDS_ARE_READ
        )

    def _text(self) -> bytes:
        body = self._body
        return body if isinstance(body, bytes) else body.body(id(self))

    def _tie(self, field: str) -> Any:
        found = compile_path(field).read(self._ties)
        return found if found and found is not MISSING else ()

    def _type_fields(self) -> dict[str, str]:
        fields = {"apiVersion": self.api_version, "kind": self.kind}
        return {field: value for field, value in fields.items() if value}

    def _require_metadata(self, field: object) -> None:
        if field != "metadata":
            raise ValueError(
                f"{self!r} has only its metadata, so {field!r} is unknown: it was read with "
                "metadata_only=True, or its transform failed. Client.get reads all of it"
            )

    def __getitem__(self, field: str) -> Any:
        value = self.at((field,), MISSING) if isinstance(field, str) else MISSING
        if value is MISSING:
            raise KeyError(field)
        return write_checks.PARTIAL_METADATA.put_on(value) if field == "metadata" and self.partial else value

    def __iter__(self) -> Iterator[str]:
        fields = [*self._type_fields(), *rawjson.members(self._text())]
        return iter(write_checks.PARTIAL_BODY.keys(fields) if self.partial else fields)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Object):
            return NotImplemented
        if self._version != other._version or self._key != other._key:
            return False
        if self._type is not other._type and self._type[:-1] != other._type[:-1]:
            return False
        if self is other:
            return True
        mine, theirs = self._text(), other._text()
        try:
            return mine == theirs or bool(rawjson.decode(mine) == rawjson.decode(theirs))
        except (Malformed, RecursionError):
            return False

    def __lt__(self, other: Object) -> bool:
        return self._key < other._key if isinstance(other, Object) else NotImplemented

    def __hash__(self) -> int:
        return hash((self._key, self._uid, self._version))

    def __sizeof__(self) -> int:
        body = self._body
        return object.__sizeof__(self) + (
            len(body) if isinstance(body, bytes) else len(body.frame) // body.count
        )

    def __repr__(self) -> str:
        return f"<{self.kind or 'Object'} {self._key} rv={self._version}>"

    def __copy__(self) -> Object:
        return self

    def __deepcopy__(self, memo: object) -> Object:
        return self

    def __getstate__(self) -> tuple[int, str, str, str, bytes]:
        return _PICKLE_FORMAT, self.api_version, self.kind, self._type.extent.value, self._text()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _PICKLE_FORMAT:
            raise ValueError(
                f"this Object was pickled in format {state[0]}: upgrade kube-informer to read it"
            )
        _, api_version, kind, extent, text = state
        built = build(rawjson.members(rawjson.mend(text)), object_type(api_version, kind, Extent(extent)))
        for slot in Object.__slots__:
            setattr(self, slot, getattr(built, slot))

    if not TYPE_CHECKING:  # so that type checkers still catch a misspelled attribute

        @property
        def metadata(self):
            raise AttributeError('write obj["metadata"], or obj.name, obj.labels and so on, not obj.metadata')

        @property
        def spec(self):
            raise AttributeError('write obj["spec"] or obj.at("spec.field"), not obj.spec')

        @property
        def status(self):
            raise AttributeError('write obj["status"] or obj.at("status.field"), not obj.status')

        @property
        def data(self):
            raise AttributeError('write obj["data"] or obj.at("data.key"), not obj.data')


Object.__module__ = "informer"  # pickles name the class by its public path


def build(fields: Members, kind: ObjectType, keep_managed_fields: bool = True) -> Object:
    """Make an Object of an object's members, which this uses up. It keeps nothing that they point into."""
    fields.pop("apiVersion", None)
    fields.pop("kind", None)
    if "metadata" not in fields:
        raise Malformed("it has no metadata")
    metadata = rawjson.members(fields["metadata"])
    managed_fields = metadata.pop("managedFields", None)
    text = _encode(metadata)
    try:
        head = decode_head(text)
    except (ValueError, RecursionError):
        head = head_of(metadata)
    if type(metadata) is rawjson.Mended:  # the caller mends the whole object, and reports it
        raise Malformed("the JSON is not UTF-8")
    if managed_fields is not None and not keep_managed_fields:
        fields["metadata"] = msgspec.Raw(text)
    labels = shared[bytes(metadata.get("labels", _NO_LABELS))]
    ties = metadata.get("ownerReferences", b"[]"), metadata.get("finalizers", b"[]")
    body = _encode(fields)
    if not body.isascii() and not rawjson.is_utf8(body):
        raise Malformed("the JSON is not UTF-8")

    obj = object.__new__(Object)
    obj._body = memoryview(body).tobytes()  # the encoder's buffer is larger than its text
    obj._created = shared[bytes(metadata.get("creationTimestamp", b"null"))]
    obj._deleting = head.deletion_timestamp is not None
    obj._generation = head.generation
    obj._key = f"{head.namespace}/{head.name}" if head.namespace else head.name
    obj._labels = labels if labels[:1] == b"{" else _NO_LABELS
    obj._ties = shared[b'{"ownerReferences":%b,"finalizers":%b}' % ties]
    obj._type = kind
    obj._uid = head.uid or ""
    obj._version = head.resource_version or ""
    return obj


def _to_wire(value: object) -> Any:
    if isinstance(value, Object):
        return msgspec.Raw(value.to_json())
    if isinstance(value, Mapping):
        return dict(value)
    if models.is_model(type(value)):
        return models.model_to_wire(value)
    if models.is_pydantic(type(value)):
        return models.dump_pydantic(value, keep_nones=True)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON: use dicts, lists and models")


def to_wire_json(value: object) -> bytes:
    """JSON for dicts and lists, and for Objects and official models anywhere inside them."""
    try:
        return msgspec.json.encode(value, enc_hook=_to_wire)
    except UnicodeEncodeError:
        pass  # That error holds the string, which may be Secret data, so it must not become the context.
    raise ValueError(
        "a string holds half a surrogate pair, which UTF-8 cannot carry: "
        "decode its source with errors='replace', or send it as base64"
    )


def _checked_json(value: object) -> tuple[bytes, Any]:
    """JSON for what a program is about to write, and that JSON decoded, or MISSING if Python cannot."""
    if models.is_model(type(value)):  # As dicts, it can pass the quick test below.
        value = models.model_to_wire(value)
    try:
        text = to_wire_json(value)
    except (TypeError, ValueError) as error:
        failure = error
    else:
        try:
            decoded = rawjson.decode(text)
        except Malformed:
            decoded = MISSING
        if not write_checks.is_plain(value, text, decoded):
            write_checks.check(value, skip=Object)
        return text, decoded
    # The check names the field. It runs out here, so that an error which quotes data is not its context.
    write_checks.check(value, skip=Object)
    raise failure


def wire_copy(value: object) -> Any:
    """A copy in plain dicts and lists, for a write. Raises for a value that JSON would not keep as it is."""
    text, decoded = _checked_json(value)
    return rawjson.decode(text) if decoded is MISSING else decoded  # Decoding again raises the reason.


def _moment(text: object) -> datetime | None:
    if text is None:
        return None
    moment = msgspec.convert(text, datetime)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def group_kind(obj: Object) -> tuple[str, str]:
    return obj._type.group_kind  # noqa: SLF001 - not a public name, and too often needed to be parsed


def is_from_server(obj: Object) -> bool:
    """A pickle does not say, so an unpickled Object counts if it has a resourceVersion."""
    return obj._type.from_server and bool(obj.resource_version)  # noqa: SLF001 - not a public name


def raw_labels(obj: Object) -> bytes:
    return obj._labels  # noqa: SLF001 - lets a selector be tested once for all objects with equal labels


def held_body(obj: Object) -> bytes | Block:
    return obj._body  # noqa: SLF001 - for the Packer


def move_into(block: Block, objects: Iterable[Object]) -> None:
    for obj in objects:
        obj._body = block  # noqa: SLF001 - for the Packer


def share_key(obj: Object, old: Object) -> None:
    """A dict keeps the first string of a key, so each later state would hold a second."""
    obj._key = old.key  # noqa: SLF001 - an equal string


def ends_deletion(obj: Object) -> bool:
    """Whether a write that replied with `obj` removed it: it is being deleted, and nothing holds it."""
    return (
        obj.deleting
        and not obj.finalizers
        and not obj.at("metadata.deletionGracePeriodSeconds")
        and not (group_kind(obj) == ("", "Namespace") and (obj.partial or obj.at("spec.finalizers")))
    )
