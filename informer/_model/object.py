"""Object: one Kubernetes object, held as compact JSON and decoded only where it is read.

1. `build` makes an Object from JSON that has been split into its top-level fields. It copies the most used
   metadata, such as the key and the resourceVersion, into slots. The apiVersion and kind go into a shared
   ObjectType.
2. The JSON stays as bytes in `_body`. The cache may later replace those bytes with a compressed Block.
3. Reading a field decodes only that field, and gives the caller a private copy.

The end of the module goes the other way, and encodes the dicts and models that a program writes.

There is no lock. An Object never changes, except that `_body` can be replaced by its compressed form. That
replacement is a single assignment.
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
    """A dict that refuses changes. It compares, serialises and pickles as a plain dict."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class ReadOnlyList(list[Any]):
    """A list that refuses changes. It compares, serialises and pickles as a plain list."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


_MAX_TEXTS = 4096
_MAX_BYTES = 1024


class _SharedTexts(dict[bytes, bytes]):
    """Saves memory by keeping one copy of short texts that many objects have, such as a workload's labels.

    Looking up a text returns an equal text, which is the shared copy if there is one. There is no lock,
    because a race costs only a second copy.
    """

    def __missing__(self, text: bytes) -> bytes:
        if len(text) <= _MAX_BYTES:
            if len(self) >= _MAX_TEXTS:
                self.clear()
            self[text] = text
        return text


shared = _SharedTexts()


T = TypeVar("T")

_NO_LABELS = b"{}"
_TYPE_FIELDS = ("apiVersion", "kind")

_encode = msgspec.json.Encoder().encode
_decode_labels = msgspec.json.Decoder(dict[str, Any]).decode


class Extent(Enum):
    """How much of the server's object an Object holds. The values are stored in pickles, so keep them."""

    WHOLE = "whole"
    TRANSFORMED = "transformed"
    METADATA = "metadata"


_METADATA = Extent.METADATA  # Looking up the enum's member on each call would slow `Object.at` down.


class ObjectType(NamedTuple):
    """The facts that many Objects have in common. To save memory, those Objects share one ObjectType."""

    api_version: str
    kind: str
    extent: Extent
    group_kind: tuple[str, str]
    cluster: str | None
    from_server: bool  # False for an Object made by `from_dict`. Equality and pickles ignore this field.


@functools.lru_cache(maxsize=4096)
def object_type(
    api_version: str, kind: str, extent: Extent, cluster: str | None = None, from_server: bool = True
) -> ObjectType:
    group = split_api_version(api_version)[0]
    return ObjectType(api_version, kind, extent, (group, kind), cluster, from_server)


def read_head(fields: Members) -> Head:
    """Read only the name, the version and a few other metadata fields, without building an Object."""
    try:
        return decode_head(fields["metadata"])
    except (KeyError, ValueError, RecursionError):
        return head_of(rawjson.members(repair(fields)[0]["metadata"]))


class Object(Mapping[str, Any]):
    """An immutable Kubernetes object.

    The metadata is available as attributes. An Object is also a Mapping with the field names of a manifest,
    as in `obj["spec"]`.

    Each read decodes a new copy of the value. In a tight loop, read a field once and keep the value. To
    change an object, edit the result of `to_dict()` and write that dict.

    Objects are equal when their contents and their `cluster` are equal. They sort by key and then by cluster,
    and can be hashed and pickled.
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

    # The object's JSON, without apiVersion and kind. At any moment, another thread may replace the bytes
    # with a compressed Block that holds the same JSON.
    _body: bytes | Block
    _created: bytes
    _deleting: bool
    _generation: int | None
    _key: str
    _labels: bytes
    # The ownerReferences and the finalizers as a JSON object, so that reading them does not decompress
    # `_body`.
    _ties: bytes
    _type: ObjectType
    _uid: str
    _version: str

    def __init__(self) -> None:
        raise TypeError("Objects come from a Client or an Informer; for a test, use Object.from_dict()")

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Object:
        """Make an Object from a dict with the field names of a manifest. The dict needs `metadata.name`."""
        if isinstance(body, Object):
            return body
        if not isinstance(body, Mapping):
            raise TypeError(f"from_dict takes a dict, not {type(body).__name__}")
        extent = Extent.TRANSFORMED if write_checks.is_partial_copy(body) else Extent.WHOLE
        kind = object_type(
            str(body.get("apiVersion") or ""), str(body.get("kind") or ""), extent, None, False
        )
        try:
            obj = build(rawjson.members(_checked_json(body)[0]), kind)
        except Malformed as error:
            raise ValueError(f"this dict is not a Kubernetes object: {error}") from None
        if not obj.name:
            raise ValueError("this dict is not a Kubernetes object: it has no metadata.name")
        return obj

    @property
    def key(self) -> str:
        """`namespace/name`, or only the name if the object is cluster-scoped."""
        return self._key

    @property
    def name(self) -> str:
        return self._key.rpartition("/")[2]

    @property
    def namespace(self) -> str | None:
        """The namespace, or None if the object is cluster-scoped."""
        return self._key.rpartition("/")[0] or None

    @property
    def uid(self) -> str:
        return self._uid

    @property
    def resource_version(self) -> str:
        return self._version

    @property
    def generation(self) -> int | None:
        """`metadata.generation`, or None for kinds that have no generation, such as ConfigMaps."""
        return self._generation

    @property
    def kind(self) -> str:
        return self._type.kind

    @property
    def api_version(self) -> str:
        return self._type.api_version

    @property
    def cluster(self) -> str | None:
        """The `name` of the factory whose informer or client returned the object, or None if it has none."""
        return self._type.cluster

    @property
    def labels(self) -> Mapping[str, str]:
        try:
            return ReadOnlyDict(_decode_labels(self._labels))
        except (ValueError, RecursionError):
            # Some label's value cannot be decoded. Return only the string values, and do not raise, because
            # one odd object must not break every lookup by selector.
            texts = {key: bytes(value) for key, value in rawjson.members(self._labels).items()}
            return ReadOnlyDict({key: rawjson.decode(v) for key, v in texts.items() if v[:1] == b'"'})

    @property
    def annotations(self) -> Mapping[str, str]:
        return ReadOnlyDict(self.at("metadata.annotations") or ())

    @property
    def finalizers(self) -> Sequence[str]:
        return ReadOnlyList(self._owners_or_finalizers("finalizers"))

    @property
    def owner_references(self) -> Sequence[Mapping[str, Any]]:
        """Each reference has the keys of a manifest: `apiVersion`, `kind`, `name`, `uid`, `controller`."""
        return ReadOnlyList(map(ReadOnlyDict, self._owners_or_finalizers("ownerReferences")))

    @property
    def deleting(self) -> bool:
        """Whether the object has a `deletionTimestamp`."""
        return self._deleting

    @property
    def creation_timestamp(self) -> datetime | None:
        """The creation time, with a time zone. It is None for an object that the server has not stored."""
        return _parse_time(rawjson.decode(self._created))

    @property
    def deletion_timestamp(self) -> datetime | None:
        """The `deletionTimestamp`, with a time zone. It is None if the object is not being deleted."""
        return _parse_time(self.at("metadata.deletionTimestamp")) if self._deleting else None

    def condition(self, type: str) -> dict[str, Any] | None:
        """The entry of `status.conditions` that has this `type`, or None."""
        conditions = self.at("status.conditions")
        entries = conditions if isinstance(conditions, list) else ()
        return next((each for each in entries if isinstance(each, dict) and each.get("type") == type), None)

    @property
    def partial(self) -> bool:
        """Whether the Object is metadata-only or transformed, and so may lack fields.

        `to_dict`, `to_json` and `to_model` need `partial=True` for such an Object. Reading anything but the
        metadata of a metadata-only Object raises ValueError.

        Writing a partial Object would erase the missing fields, so `create`, `update`, `apply` and
        `Controller.ensure` refuse it. They also refuse a dict, an official model or a pydantic model that was
        made from a partial Object, and any copy of such a body. `patch` and `delete` accept a partial Object.

        These checks have two gaps. No call recognises a partial body that was serialised and read back. Also,
        `create`, `apply` and `ensure` accept a dataclass or a Struct that was made from a partial Object.

        A partial Secret lacks the annotation `kubectl.kubernetes.io/last-applied-configuration`, because
        `kubectl apply` keeps a copy of the data there. If another tool keeps such a copy in an annotation,
        remove that annotation with a `transform`.
        """
        return self._type.extent is not Extent.WHOLE

    def at(self, path: FieldPath, default: Any = None) -> Any:
        """Return the field at `path`, or `default` if the field is absent. Other fields are not decoded.

        `[0]` picks the first item of a list, and `[-1]` picks the last. `[*]` reads from every item, and
        leaves out the items that lack the field.

        The last key may contain dots. `data.app.conf` is tried as `data["app"]["conf"]`, and then as
        `data["app.conf"]`. If an earlier key contains dots, write `spec["a.b"].c`, or pass the tuple
        `("spec", "a.b", "c")`.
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
        """The whole object as compact JSON. A metadata-only or transformed Object needs `partial=True`."""
        if self.partial and not partial:
            raise ValueError(
                f"{self!r} is partial, and writing it back would wipe the fields that it lacks: "
                "pass partial=True to read it, and use Client.patch or Client.get to change it"
            )
        head = _encode(self._type_fields())
        return self._text() if head == b"{}" else b"%b,%b" % (head[:-1], self._text()[1:])

    def to_dict(self, *, partial: bool = False) -> dict[str, Any]:
        """The whole object as a new dict. A metadata-only or transformed Object needs `partial=True`."""
        body: dict[str, Any] = rawjson.decode(self.to_json(partial=partial))
        return write_checks.mark_partial(body) if self.partial else body

    @overload
    def to_model(self, cls: None = None, *, partial: bool = False) -> Any: ...
    @overload
    def to_model(self, cls: type[T], *, partial: bool = False) -> T: ...
    def to_model(self, cls: type[Any] | None = None, *, partial: bool = False) -> Any:
        """Convert the object to its official model, such as `V1Pod`, or to an instance of `cls`.

        `cls` is a msgspec Struct, a dataclass, a pydantic model, or a model class of `kubernetes` or
        `kubernetes_asyncio`. In an official model, a required attribute is None if the server sent `null`.

        **Reading with your own class.** The class describes the whole object. Put the fields of the spec in a
        second class, under a field called `spec`. Field names must match the manifest's, after the class's
        own renames and aliases. A field that the object lacks gets its default.

        Two common mistakes raise ValueError. One is a class that describes only the spec. The other is a
        field name that matches the manifest's name except for case or underscores, such as `node_name` for
        `nodeName`.

        **Sending an instance of your class.** An instance can be a body for `create`, `apply` or `ensure`, or
        a status for `set_status`. Its fields that are None are then left out. If the instance is nested in a
        patch or a dict, those fields are sent as `null` instead.

        **Bytes.** In a dataclass or a Struct, a field that is declared as `bytes` holds raw data. `to_model`
        decodes the data from base64, and a write encodes it again. To prevent double encoding, a write raises
        TypeError if the bytes are valid base64 that decodes to readable text. If your data really is like
        that, encode it yourself and use a `str` field. `stringData` never accepts bytes.

        pydantic is different, because the model's own serializers apply. Declare binary data as `Base64Bytes`
        there. In a pydantic model, a plain `bytes` field holds the server's base64 text. If the model has a
        plain `bytes` field, you can send only instances that `to_model` returned. Any other instance raises
        TypeError, because the client cannot tell whether the bytes are raw or base64.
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
            models.check_no_field_was_missed(model, text)
            write_checks.mark_model(model, partial=self.partial)
            return model
        # The original error may quote the Secret's data. Raising outside the `except` block keeps that error
        # from becoming the new error's __context__.
        raise ValueError(
            f"{self!r} does not fit {cls.__name__}: compare their fields and types. "
            + models.HOW_FIELDS_ARE_READ
        )

    def _text(self) -> bytes:
        body = self._body
        return body if isinstance(body, bytes) else body.body(id(self))

    def _owners_or_finalizers(self, field: str) -> Any:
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
        if not isinstance(other, Object):
            return NotImplemented
        if self._key == other._key:
            return (self.cluster or "") < (other.cluster or "")
        return self._key < other._key

    def __hash__(self) -> int:
        return hash((self._key, self._uid, self._version))

    def __sizeof__(self) -> int:
        body = self._body
        return object.__sizeof__(self) + (
            len(body) if isinstance(body, bytes) else len(body.frame) // body.count
        )

    def __repr__(self) -> str:
        cluster = "" if self.cluster is None else f" cluster={self.cluster}"
        return f"<{self.kind or 'Object'} {self._key} rv={self._version}{cluster}>"

    def __copy__(self) -> Object:
        return self

    def __deepcopy__(self, memo: object) -> Object:
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        # Format 2 adds the cluster. Format 1 is written if it is enough, because every version reads it.
        fields = self.api_version, self.kind, self._type.extent.value, self._text()
        return (1, *fields) if self.cluster is None else (2, *fields, self.cluster)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] not in (1, 2):
            raise ValueError(
                f"this Object was pickled in format {state[0]}: upgrade kube-informer to read it"
            )
        api_version, kind, extent, text = state[1:5]
        cluster = state[5] if state[0] == 2 else None
        fields = rawjson.members(rawjson.mend(text))
        built = build(fields, object_type(api_version, kind, Extent(extent), cluster))
        for slot in Object.__slots__:
            setattr(self, slot, getattr(built, slot))

    if not TYPE_CHECKING:  # These only raise an error with advice. Type checkers must report any use.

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


Object.__module__ = "informer"  # Pickles must name the class by its public path, informer.Object.


def build(fields: Members, kind: ObjectType, keep_managed_fields: bool = True) -> Object:
    """Make an Object from the top-level fields of an object's JSON. This modifies the dict `fields`.

    All bytes are copied, so the buffer that `fields` points into may be reused afterwards.
    """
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
    if type(metadata) is rawjson.Mended:
        # The metadata had invalid Unicode. Raise, so that the caller repairs the whole object and logs that.
        raise Malformed("the JSON is not UTF-8")
    if managed_fields is not None and not keep_managed_fields:
        fields["metadata"] = msgspec.Raw(text)
    labels = shared[bytes(metadata.get("labels", _NO_LABELS))]
    ties = metadata.get("ownerReferences", b"[]"), metadata.get("finalizers", b"[]")
    body = _encode(fields)
    if not body.isascii() and not rawjson.is_utf8(body):
        raise Malformed("the JSON is not UTF-8")

    obj = object.__new__(Object)
    obj._body = memoryview(body).tobytes()  # Copy the text, because the encoder's buffer has spare room.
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


def _parse_time(text: object) -> datetime | None:
    if text is None:
        return None
    moment = msgspec.convert(text, datetime)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


# The library's own access to an Object. These are functions, so that Object has only its public members.


def group_kind(obj: Object) -> tuple[str, str]:
    """Return the API group and the kind of `obj`, without parsing its apiVersion each time."""
    return obj._type.group_kind  # noqa: SLF001 - not a public name


def is_from_server(obj: Object) -> bool:
    """Whether `obj` was read from the server, and not made by the program.

    A pickle does not record where an Object came from. So an unpickled Object counts as read if it has a
    resourceVersion.
    """
    return obj._type.from_server and bool(obj.resource_version)  # noqa: SLF001 - not a public name


def raw_labels(obj: Object) -> bytes:
    """Return the labels as JSON, so that a selector can be tested once for all objects with equal labels."""
    return obj._labels  # noqa: SLF001 - not a public name


def held_body(obj: Object) -> bytes | Block:
    """Return the JSON of `obj` as it is stored: plain bytes, or the compressed Block that contains it."""
    return obj._body  # noqa: SLF001 - for the Packer


def move_into(block: Block, objects: Iterable[Object]) -> None:
    """Make `objects` drop their own JSON and read it from `block`, which must already contain that JSON."""
    for obj in objects:
        obj._body = block  # noqa: SLF001 - for the Packer


def share_key(obj: Object, old: Object) -> None:
    """Make `obj` use the same key string as `old`, an earlier state of the same object, to save memory.

    The cache's dict keeps the string with which the key was first inserted. Without this, `obj` would hold
    a second copy of that string.
    """
    obj._key = old.key  # noqa: SLF001 - an equal string


def with_cluster(obj: Object, cluster: str | None) -> Object:
    """Return a copy of `obj` whose `cluster` is the given name."""
    copy = object.__new__(Object)
    for slot in Object.__slots__:
        setattr(copy, slot, getattr(obj, slot))
    copy._type = obj._type._replace(cluster=cluster)  # noqa: SLF001 - this is a constructor
    return copy


def ends_deletion(obj: Object) -> bool:
    """Whether the write whose reply was `obj` has removed the object from the server.

    That is so if the object is being deleted, and no finalizer or grace period is left to delay the deletion.
    """
    return (
        obj.deleting
        and not obj.finalizers
        and not obj.at("metadata.deletionGracePeriodSeconds")
        and not (group_kind(obj) == ("", "Namespace") and (obj.partial or obj.at("spec.finalizers")))
    )


# Encoding what a program writes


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
    """Encode `value` as JSON. It may have Objects and models anywhere inside its dicts and lists."""
    try:
        return msgspec.json.encode(value, enc_hook=_to_wire)
    except UnicodeEncodeError:
        pass  # This error holds the string, which may be Secret data. Raise outside, so it is not chained.
    raise ValueError(
        "a string holds half a surrogate pair, which UTF-8 cannot carry: "
        "decode its source with errors='replace', or send it as base64"
    )


def _checked_json(value: object) -> tuple[bytes, Any]:
    """Encode a value that a program is about to write. Raise if JSON would change any part of it.

    Returns the JSON, and the same JSON decoded again. The decoded value is MISSING if the JSON cannot be
    decoded.
    """
    if models.is_model(type(value)):  # Convert to dicts first, so that the quick `is_plain` test can pass.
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
            write_checks.check_values(value, skip=Object)
        return text, decoded
    # Encoding failed. check_values usually raises a better error, which names the field. It runs outside the
    # `except` block, so that the encoder's error, which may quote Secret data, is not chained to it.
    write_checks.check_values(value, skip=Object)
    raise failure


def wire_copy(value: object) -> Any:
    """Copy `value` into plain dicts and lists for a write. Raise if JSON would change any part of it."""
    text, decoded = _checked_json(value)
    # If decoding failed, decode again in order to raise the error.
    return rawjson.decode(text) if decoded is MISSING else decoded
