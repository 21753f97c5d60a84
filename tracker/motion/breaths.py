"""Find breaths in a depth signal, from past samples only."""

import itertools
from collections import deque
from dataclasses import dataclass
from statistics import median

_SMALLEST_MM = 0.8  # Of mean lung motion. Less is noise or the heartbeat.
_TURN_SHARE = 0.3  # Of a usual breath, that the signal must come back by for a turn to count.
_SMOOTHING_S = 0.06
_PATIENCE_S = 12.0


@dataclass(frozen=True)
class Turn:
    time_s: float
    depth_mm: float
    inhale: bool


class Breaths:
    def __init__(self) -> None:
        self.turns: deque[Turn] = deque(maxlen=24)
        self.depth_mm = self.speed_mm_s = 0.0
        self._time_s: float | None = None
        self._low = self._high = Turn(0.0, 0.0, inhale=False)

    def sizes_mm(self) -> list[float]:
        turns = list(self.turns)
        return [abs(b.depth_mm - a.depth_mm) for a, b in itertools.pairwise(turns)]

    def periods_s(self) -> list[float]:
        peaks = [turn.time_s for turn in self.turns if turn.inhale]
        return [b - a for a, b in itertools.pairwise(peaks)]

    def push(self, time_s: float, depth_mm: float) -> Turn | None:
        """Returns a turn once the signal has come back far enough to confirm it."""
        if self._time_s is None:
            self._time_s, self.depth_mm = time_s, depth_mm
            self._low, self._high = Turn(time_s, depth_mm, inhale=False), Turn(time_s, depth_mm, inhale=True)
        if (step_s := time_s - self._time_s) <= 0:
            return None
        change = (depth_mm - self.depth_mm) * step_s / (step_s + _SMOOTHING_S)
        self.speed_mm_s += (change / step_s - self.speed_mm_s) * step_s / (step_s + _SMOOTHING_S)
        self._time_s, self.depth_mm = time_s, self.depth_mm + change
        if self.depth_mm < self._low.depth_mm:
            self._low = Turn(time_s, self.depth_mm, inhale=False)
        if self.depth_mm > self._high.depth_mm:
            self._high = Turn(time_s, self.depth_mm, inhale=True)

        recent = len(self.turns) > 1 and time_s - self.turns[-1].time_s < _PATIENCE_S
        needed_mm = max(_SMALLEST_MM, _TURN_SHARE * median(self.sizes_mm()[-6:]) if recent else 0.0)
        for turn in (self._low, self._high):
            if abs(self.depth_mm - turn.depth_mm) > needed_mm and not (
                self.turns and self.turns[-1].inhale == turn.inhale
            ):
                self.turns.append(turn)
                self._low, self._high = (
                    Turn(time_s, self.depth_mm, inhale=False),
                    Turn(time_s, self.depth_mm, inhale=True),
                )
                return turn
        return None
