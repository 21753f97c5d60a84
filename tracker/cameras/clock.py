"""Turn a device's own clock into Unix time."""

from collections import deque

WRAP_US = 2**32  # About 72 minutes.
_WINDOW_US = 10_000_000  # Short enough to follow the two clocks' drift.


class DeviceClock:
    """The offset is that of the quickest recent frame. What delay even that had, `calibrate-delay` measures."""

    def __init__(self) -> None:
        self._last_us: int | None = None
        self._elapsed_us = 0
        self._offsets: deque[tuple[int, int]] = deque()  # Arrival and offset; the offsets ascend.

    def unix_us(self, device_us: int, arrived_us: int) -> int:
        step_us = 0 if self._last_us is None else (device_us - self._last_us + WRAP_US // 2) % WRAP_US - WRAP_US // 2
        self._last_us, self._elapsed_us = device_us, self._elapsed_us + step_us
        offset_us = arrived_us - self._elapsed_us
        while self._offsets and self._offsets[-1][1] >= offset_us:
            self._offsets.pop()
        self._offsets.append((arrived_us, offset_us))
        while self._offsets[0][0] < arrived_us - _WINDOW_US:
            self._offsets.popleft()
        return self._elapsed_us + self._offsets[0][1]
