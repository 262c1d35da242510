"""Opens a user's file of events, and says clearly why one cannot be read."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from brokerlab.errors import InputError
from brokerlab.schemas.codecs import Codec
from brokerlab.schemas.orders import row_codec
from brokerlab.workloads.event import Event
from brokerlab.workloads.tables import read_table


@dataclass(frozen=True)
class EventFile:
    path: Path
    key: str
    encoding: str = "utf-8"

    def codec(self) -> Codec:
        return row_codec()

    def events(self, id_prefix: str = "row") -> Iterator[Event]:
        """Streams the events. It may raise part of the way, so read it through once before sending."""
        path, empty = self.path, True
        if not self.key.strip():
            raise InputError("--key is empty: name the column that holds each event's key")
        try:
            path.stat()
            if not path.is_file():
                raise InputError(f"{path} is not a regular file")
            for event in read_table(path, self.key, self.encoding, id_prefix):
                empty = False
                yield event
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeError as error:
            cause = getattr(error, "reason", error)
            raise InputError(
                f"{path} is not {self.encoding} text ({cause}): name its encoding with --encoding"
            ) from None
        except LookupError:
            raise InputError(f"unknown --encoding {self.encoding!r}") from None
        if empty:
            raise InputError(f"{path} holds no events")
