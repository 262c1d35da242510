"""Reads a user's Avro container file as events, one for each record."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fastavro

from brokerlab.errors import InputError
from brokerlab.workloads.event import Event


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        try:
            yield fastavro.reader(file)
        except InputError:
            raise
        except Exception as error:  # damage surfaces as the errors of fastavro and of each decompressor
            raise InputError(f"{path} is a damaged Avro file: {type(error).__name__}: {error}") from None


def container_schema(path: Path) -> str:
    with _opened(path) as reader:
        return str(reader.metadata["avro.schema"])


def read_container(path: Path, key: str, id_prefix: str) -> Iterator[Event]:
    with _opened(path) as reader:
        for number, record in enumerate(reader, 1):
            if not isinstance(record, dict) or key not in record:
                known = ", ".join(map(repr, record)) if isinstance(record, dict) else "none"
                raise InputError(f"{path} has no field {key!r}; its fields are {known}")
            found = record[key]
            if isinstance(found, dict | list | bytes):
                raise InputError(f"{path}, record {number}: the key must be text or a number")
            text = "" if found is None else str(found)
            yield Event(f"{id_prefix}-{number:07d}", text if text.strip() else None, record, f"record {number}")
