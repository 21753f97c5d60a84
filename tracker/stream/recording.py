"""Recordings in MCAP: all that went into the gate, and all that came out."""

import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from mcap.exceptions import McapError
from mcap.records import Channel, Message, Metadata
from mcap.stream_reader import StreamReader
from mcap.writer import Writer

from tracker.errors import UndertowError
from tracker.gating.reasons import Reason
from tracker.geometry.room import Room
from tracker.settings import Settings
from tracker.stream.background import Background
from tracker.stream.wire import Cloud, CloudHeader, Control, State
from tracker.supervisor import Event

RECORDING_VERSION = 1
_FLUSH_S = 0.25
_QUEUE = 120  # Clouds and states: about two seconds.


class Preamble(msgspec.Struct, frozen=True):
    version: int
    run: str
    case: str
    model: str
    engine: str
    settings: Settings
    room: Room | None


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One event and the decision that it led to. A cloud's points are the message before it."""

    number: int
    received_us: int
    decided_us: int
    gate: str
    reason: str
    cloud: CloudHeader | None = None
    control: Control | None = None
    fault: Reason | None = None


@dataclass(frozen=True)
class Recorded:
    entry: Entry
    event: Event


class Recorder:
    """Unchunked and flushed often, so that a file cut short reads up to the cut."""

    def __init__(self, path: Path, preamble: Preamble) -> None:
        self._file = path.open("wb")
        self._writer = Writer(self._file, use_chunking=False)
        self._writer.start(library="undertow")
        self._writer.add_metadata("undertow", {"preamble": msgspec.json.encode(preamble).decode()})
        encodings = {"cloud": "float32le", "event": "json", "state": "json"}
        self._channels = {
            topic: self._writer.register_channel(topic, encoding, 0) for topic, encoding in encodings.items()
        }
        self._flushed_at, self._events = 0.0, 0
        self._queue: Background[Recorded | State] = Background("recorder", self._write, _QUEUE)

    @property
    def warnings(self) -> list[str]:
        return ["recording_failed"] if self._queue.error else ["recording_has_gaps"] if self._queue.dropped else []

    def add_state(self, state: State) -> None:
        self._queue.put(state)

    def add_event(self, event: Event, received_us: int, decided: State | None = None) -> None:
        entry = Entry(
            self._events,
            received_us,
            *((decided.t_publish_us, decided.gate, decided.reason) if decided else (received_us, "hold", "")),
            cloud=event.header if isinstance(event, Cloud) else None,
            control=event if isinstance(event, Control) else None,
            fault=event if isinstance(event, Reason) else None,
        )
        self._events += 1
        self._queue.put(Recorded(entry, event))

    def _add(self, topic: str, time_us: int, data: bytes) -> None:
        self._writer.add_message(self._channels[topic], time_us * 1000, data, time_us * 1000)

    def _write(self, item: Recorded | State) -> None:
        if self._queue.error:
            return  # After a failed write the file ends there, and stays readable.
        if isinstance(item, State):
            self._add("state", item.t_publish_us, msgspec.json.encode(item))
        else:
            if isinstance(item.event, Cloud):
                self._add("cloud", item.entry.received_us, item.event.points.tobytes())
            self._add("event", item.entry.received_us, msgspec.json.encode(item.entry))
        if time.monotonic() - self._flushed_at > _FLUSH_S:
            self._file.flush()
            self._flushed_at = time.monotonic()

    def close(self) -> None:
        if self._queue.close(5.0):
            with suppress(OSError), self._file:
                if not self._queue.error:
                    self._writer.finish()


class Recording:
    """Reads one message at a time, so memory does not grow with the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        found = next((r for r in self._records() if isinstance(r, Metadata | Message)), None)
        if not isinstance(found, Metadata) or "preamble" not in found.metadata:
            raise UndertowError(f"{path} is not an Undertow recording. Make one with `undertow serve --record`.")
        if (version := msgspec.json.decode(found.metadata["preamble"])["version"]) != RECORDING_VERSION:
            raise UndertowError(
                f"{path} has recording version {version}; this release reads {RECORDING_VERSION}. Upgrade Undertow."
            )
        self.preamble = msgspec.json.decode(found.metadata["preamble"], type=Preamble)

    def _records(self) -> Iterator[object]:
        with self.path.open("rb") as file, suppress(McapError, struct.error, UnicodeError):
            yield from StreamReader(file).records

    def _messages(self) -> Iterator[tuple[str, bytes]]:
        topics: dict[int, str] = {}
        for record in self._records():
            if isinstance(record, Channel):
                topics[record.id] = record.topic
            elif isinstance(record, Message):
                yield topics[record.channel_id], record.data

    def states(self) -> Iterator[State]:
        with suppress(msgspec.DecodeError):  # The message that a crash cut in two.
            yield from (msgspec.json.decode(data, type=State) for topic, data in self._messages() if topic == "state")

    def events(self) -> Iterator[Recorded]:
        points = b""
        with suppress(msgspec.DecodeError):
            for topic, data in self._messages():
                if topic == "cloud":
                    points = data
                elif topic == "event":
                    entry = msgspec.json.decode(data, type=Entry)
                    event = (
                        Cloud.of(entry.cloud, np.frombuffer(points, "<f4"))
                        if entry.cloud
                        else entry.control or entry.fault
                    )
                    assert event is not None
                    yield Recorded(entry, event)
