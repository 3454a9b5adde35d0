"""Keeps a program alive as a worker for `tune`, and replays its recorded calls whenever it is told
to, under any setting. The program itself gets no further than in a trial."""

from __future__ import annotations

import itertools
import os
import time
import traceback

from ..core.machine.usage import give_memory_back, highest_resident_memory, resident_memory
from .boosts.start import booster
from .boosts.tuning_budget import tuning_budget
from .contention import Contention
from .replay import Recording, Results, relative_error
from .stopwatch import Stopwatch, is_settled
from .switches import Switches
from .tap.calls import tap
from .timing import Order, Task, Timing, answer

_MIN_ROUND_SECONDS = 0.1
# A graph is compared with torch in up to 7 calls, and anew if its first winner falls out.
_MAX_WARM_UPS = 20
# Results that differ more than this between two replays in torch cannot be compared.
_REPEATABLE = 1e-5


class Rounds(Stopwatch):
    def __init__(self, task: Task, folder: str) -> None:
        super().__init__(task, folder)
        self._switches, self._recording = Switches(), Recording(str(task.calls))
        self._unfollow = tap().follow(self._recording)
        self._own_peak = 0

    def start_timing(self) -> None:
        super().start_timing()
        # The recorded calls can outweigh the program, as each has a copy of its KV cache.
        self._own_peak, self._recording.is_on = highest_resident_memory() or 0, True

    def finish(self) -> None:
        """Serves orders and never returns, since the replays may change the model's state."""
        try:
            self._serve()
        except BaseException:
            # The program must not get to handle it.
            traceback.print_exc()
            os._exit(1)

    def _serve(self) -> None:
        self._recording.is_over = True
        self.steps.close()
        self._recording.share()
        # The baseline must not pay for the tap.
        if len(self._recording.threads) == 1:
            self._unfollow()
        expected, timing = self._expected(), self._timing()
        for number in itertools.count():
            timing = self._round(answer(self._folder, number, timing), expected)

    def _expected(self) -> Results | None:
        """The results without any setting, or None if they differ from one replay to the next."""
        # Copies, as a model may write each result into one buffer.
        results = [[tensor.clone() for tensor in row] for row in self._replay()[1]]
        control = relative_error(self._replay()[1], results)
        return results if control is not None and control < _REPEATABLE else None

    def _round(self, order: Order, expected: Results | None) -> Timing:
        self._contention = Contention()
        if order.setting.boosts:
            # The tap then stays in place between settings, as Dynamo's guards need.
            tap().follow(self._recording)
        self._switches.set(order.setting)
        if not order.warms_up:
            return self._timing(self._time())
        before = _in_use() if order.setting.boosts else 0
        began = time.perf_counter()
        seconds, results = self._warm_up_boosts()
        set_up = time.perf_counter() - began - seconds
        error = relative_error(results, expected) if expected else None
        del results
        peak = self._own_peak
        if before:
            peak += max(0, _in_use() - before)
            self._replay()  # takes the freed pages again, which no timed round should pay for
        return self._timing(seconds)._replace(setup_seconds=set_up, error=error, peak_memory=peak)

    def _timing(self, seconds: float = 0) -> Timing:
        timing = self.timing(True, self._switches.outcomes)
        return timing._replace(replay_seconds=seconds / len(self._seconds))

    def _replay(self) -> tuple[float, Results]:
        # The shared booster has what the program itself has turned on.
        boosters = (booster(), self._switches.booster)
        return self._recording.replay([each for each in boosters if each])

    def _warm_up_boosts(self) -> tuple[float, Results]:
        """Replays until nothing is prepared, autotuned or compared, and gives the last replay."""
        for number in range(_MAX_WARM_UPS):
            spent, was_settled = tuning_budget().spent, is_settled(self._switches.outcomes)
            seconds, results = self._replay()
            if was_settled and (tuning_budget().spent == spent or number > 1):
                break
        return seconds, results

    def _time(self) -> float:
        began, times = time.perf_counter(), [self._replay()[0]]
        while time.perf_counter() - began < _MIN_ROUND_SECONDS:
            times.append(self._replay()[0])
        return sum(times) / len(times)


def _in_use() -> int:
    give_memory_back()
    return resident_memory() or 0
