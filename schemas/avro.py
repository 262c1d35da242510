"""Avro single-object encoding: a marker, the writer schema's fingerprint, then the body."""

import json
import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from io import BytesIO
from pathlib import Path
from typing import Any

from fastavro import parse_schema, schemaless_reader, schemaless_writer
from fastavro.schema import fingerprint, to_parsing_canonical_form
from fastavro.validation import ValidationError, validate

from brokerlab.errors import InputError, Undecodable
from brokerlab.schemas.shortcuts import plain_value_test, short_body_test
from brokerlab.schemas.wellformed import body_checker

SchemaSource = str | os.PathLike[str] | Mapping[str, Any]

MARKER = b"\xc3\x01"
HEADER_SIZE = 10


class _Schema:
    def __init__(self, source: SchemaSource) -> None:
        origin = "the schema" if isinstance(source, Mapping) else os.fspath(source)
        try:
            plain = dict(source) if isinstance(source, Mapping) else json.loads(Path(source).read_bytes())
            self.parsed = parse_schema(plain)
            canonical = to_parsing_canonical_form(self.parsed)
        except OSError as error:
            raise InputError(f"cannot read {origin}: {error.strerror}") from None
        except Exception as error:  # fastavro raises many types for a malformed schema
            raise InputError(f"{origin} is not an Avro schema: {type(error).__name__}: {error}") from None
        self.header = MARKER + bytes.fromhex(fingerprint(canonical, "CRC-64-AVRO"))
        self.check_body = body_checker(json.loads(canonical))
        self.is_plain = plain_value_test(self.parsed)
        self.is_short = short_body_test(json.loads(canonical))
        self.has_instants = '"timestamp-' in json.dumps(plain)


class AvroCodec:
    """Writes `schema`. Reads it, its other `versions` (resolved to `schema`), and `others` as written.

    A schema is the path of an .avsc file, or a dict.
    """

    def __init__(
        self,
        schema: SchemaSource,
        *,
        versions: Iterable[SchemaSource] = (),
        others: Iterable[SchemaSource] = (),
    ) -> None:
        self._own = _Schema(schema)
        readers: list[tuple[_Schema, Any]] = [(_Schema(other), None) for other in others]
        readers += [(_Schema(version), self._own.parsed) for version in versions]
        readers.append((self._own, None))
        self._readers = {writer.header: (writer, reader) for writer, reader in readers}

    @property
    def header(self) -> bytes:
        """What every event that it writes starts with."""
        return self._own.header

    def encode(self, value: Any) -> bytes:
        own = self._own
        out = BytesIO()
        if own.is_plain(value):
            try:
                schemaless_writer(out, own.parsed, value, strict_allow_default=True)
                return own.header + out.getvalue()
            except (ValueError, OverflowError):  # the full check names the field
                out = BytesIO()
        try:
            validate(value, own.parsed)  # the writer alone would store 1.9 or True as 1
            schemaless_writer(out, own.parsed, value, strict_allow_default=True)
        except ValidationError as error:
            raise InputError(f"the value does not fit its schema: {str(error.errors[0])[:300]}") from None
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InputError(f"the value does not fit its schema: {_culprit(value, error)}") from None
        if own.has_instants:
            _require_zones(value, own.parsed, "")
        return own.header + out.getvalue()

    def decode(self, body: bytes) -> Any:
        known = self._readers.get(body[:HEADER_SIZE])
        if known is None:
            return self._decode_unlisted(body)
        writer, reader = known
        try:
            if not writer.is_short(body, HEADER_SIZE):
                writer.check_body(body, HEADER_SIZE)
            return schemaless_reader(BytesIO(body[HEADER_SIZE:]), writer.parsed, reader)
        except Exception as error:  # garbage surfaces as EOFError, IndexError, OverflowError and more
            raise Undecodable(f"malformed Avro body: {type(error).__name__}: {error}") from None

    def _decode_unlisted(self, body: bytes) -> Any:
        if len(body) < HEADER_SIZE or not body.startswith(MARKER):
            raise Undecodable(f"not Avro single-object encoding: starts with {body[:4]!r}")
        raise Undecodable(f"unknown Avro schema, with fingerprint {body[2:HEADER_SIZE].hex()}")


def _culprit(value: Any, error: Exception) -> str:
    """Name the field where fastavro's own message does not: text that cannot be encoded."""
    if isinstance(error, UnicodeEncodeError) and isinstance(value, Mapping):
        for name, item in value.items():
            if repr(error.object)[1:-1] in repr(item):
                return f"{name} holds text that is not valid Unicode"
    return str(error)[:300]


def _require_zones(value: Any, schema: Any, path: str, names: Mapping[str, Any] | None = None) -> None:
    """fastavro takes a datetime without a zone as local time, so the stored instant varies by host."""
    if names is None:
        names = schema.get("__named_schemas", {}) if isinstance(schema, dict) else {}
    if isinstance(schema, str):
        schema = names.get(schema, {})
    if isinstance(schema, list):
        for branch in schema:
            _require_zones(value, branch, path, names)
    elif isinstance(value, datetime):
        if value.tzinfo is None and schema.get("logicalType", "").startswith("timestamp-"):
            raise InputError(f"the value does not fit its schema: {path.lstrip('.')} has no time zone")
    elif isinstance(value, Mapping) and "fields" in schema:
        for field in schema["fields"]:
            item = value.get(field["name"])
            if not isinstance(item, str | int | float | None):
                _require_zones(item, field["type"], f"{path}.{field['name']}", names)
    elif isinstance(value, Mapping) and "values" in schema:
        for item in value.values():
            _require_zones(item, schema["values"], path, names)
    elif isinstance(value, list | tuple) and "items" in schema:
        for item in value:
            _require_zones(item, schema["items"], path, names)
