"""How the search spends its time: which changes get samples, how many, and when one has won.

A run costs seconds of loading, so there are few, and their noise is taken from all of them. A
replay is cheap, so a change gets pairs of them until its own interval is clear.
"""

import abc
import math
import statistics
from collections.abc import Callable

from cpudoctor.core import paired
from cpudoctor.tune.candidates import Change
from cpudoctor.tune.history import BETWEEN_PROCESSES, History
from cpudoctor.tune.trial import BASELINE, Setup, Trial

_WORTH_HAVING, _TIE = math.log(1.02), math.log(1.01)
_MIN_PAIRS = 3
# The confirmation looks at its result after each batch of pairs. Runs get one batch. Replays get
# new processes for each group of batches.
BATCH, GROUP, _MAX_GROUPS = 12, 36, 4
_EARLY_CAUTION = 1.3
# A gain so large that a few replays confirm it.
_LARGE_GAIN = 1.3
# More waiting and steal than this, above the usual, means that something else was running.
_DISTURBED = 0.1


class Policy(abc.ABC):
    # The pairs for one change, and for the confirmation.
    max_pairs: int
    max_confirming_pairs: int
    # The share of the time that is kept for the confirmation.
    reserved_share: float

    def __init__(self, history: History, time_left: Callable[[], float]) -> None:
        self._history, self._time_left = history, time_left
        self._reserve = self.reserved_share * time_left()

    @abc.abstractmethod
    def limit(self, setup: Setup) -> float:
        """The seconds after which a sample counts as hung."""

    @abc.abstractmethod
    def pair_seconds(self) -> float: ...

    @abc.abstractmethod
    def has_time_for(self, change: Change) -> bool: ...

    @abc.abstractmethod
    def estimate(self, candidate: Setup, pairs: int) -> paired.Estimate:
        """The candidate's gain over the best setup, from their latest pairs of samples."""

    @abc.abstractmethod
    def wins(self, change: Change, found: paired.Estimate, pairs: int) -> bool | None:
        """Whether the change is kept, or None if it gets another pair."""

    def should_repeat(self, trial: Trial) -> bool:
        return False

    def has_time_to_restart(self, processes: int) -> bool:
        """Whether the confirmation should replace this many of its workers."""
        return False

    def has_confirmed(self) -> bool:
        """Whether the confirmation needs no further pair, or has no time for one."""
        pairs = len(self._history.pairs)
        if pairs >= self.max_confirming_pairs or self._time_left() < self.pair_seconds():
            return True
        is_due = pairs > 0 and pairs % BATCH == 0
        return is_due and self._history.confirmed.verdict(_EARLY_CAUTION) != paired.INCONCLUSIVE


class RunPolicy(Policy):
    max_pairs, max_confirming_pairs, reserved_share = 4, BATCH, 0.5

    def limit(self, setup: Setup) -> float:
        if setup.is_baseline:
            return math.inf
        usual = max(run.seconds for run in self._history.references)
        # Waiting for one that hangs must leave time for the confirmation.
        spare = max(2 * usual + 2, self._time_left() - 2 * _MIN_PAIRS * usual)
        return min(4 * usual + 10, spare) + setup.patience

    def pair_seconds(self) -> float:
        recent = (self._history.samples(setup)[-3:] for setup in (BASELINE, self._history.best))
        return 1.05 * sum(statistics.fmean(run.seconds for run in runs) for runs in recent)

    def has_time_for(self, change: Change, pairs: float = 0.5) -> bool:
        pair = self.pair_seconds()
        # The reserve is a share of what the opening pair of runs has left.
        reserved = int(self._reserve / pair - self.reserved_share)
        reserved = 2 if change.asked else max(_MIN_PAIRS, min(BATCH, reserved))
        # One that takes long to start would also have to be confirmed.
        return self._time_left() >= (reserved + pairs) * pair + change.seconds * (1 + _MIN_PAIRS)

    def estimate(self, candidate: Setup, pairs: int) -> paired.Estimate:
        history = self._history
        before, after = history.costs(history.best)[-pairs - 1 :], history.costs(candidate)[-pairs:]
        return history.noise.estimate(paired.gain(before, after), pairs)

    def wins(self, change: Change, found: paired.Estimate, pairs: int) -> bool | None:
        gain, error = found.gain, found.error
        if change.simplifies:
            lost, won = gain < -_TIE, pairs >= _MIN_PAIRS and gain - error > -_WORTH_HAVING
        else:
            # Only a clear loser goes on one run, which may have hit a slow spell.
            lost = gain < _WORTH_HAVING - (error if pairs == 1 else 0)
            won = pairs > 1 and gain > max(_WORTH_HAVING, 1.5 * error)
        if won or lost:
            return not lost
        return None if pairs < self.max_pairs and self.has_time_for(change, pairs=1) else False

    def deserves_second_chance(self, change: Change) -> bool:
        """Whether the change was dropped on one run, on a machine too noisy to trust that."""
        history = self._history
        row, runs = history.comparisons[change.label], history.samples(change.apply(history.best))
        is_doubtful = row.outcome == "dropped" and not row.reason and len(runs) <= 1
        return is_doubtful and history.noise.deviation > _WORTH_HAVING

    def should_repeat(self, trial: Trial) -> bool:
        """Whether other load disturbed the run. A setup may wait for CPUs by its own fault, so
        its waiting is held against its own runs."""
        history = self._history
        waited = min((run.waited for run in history.samples(trial.setup)), default=1)
        stolen = min(run.stolen for run in history.trials)
        is_disturbed = max(trial.waited - waited, trial.stolen - stolen) > _DISTURBED
        is_rare = history.repeated <= len(history.trials) // 4
        return is_disturbed and is_rare and self._time_left() > 4 * trial.seconds


class ReplayPolicy(Policy):
    max_pairs, max_confirming_pairs, reserved_share = 10, GROUP * _MAX_GROUPS, 0.55

    def limit(self, setup: Setup) -> float:
        usual = self._history.first.seconds
        limit = 4 * usual + 10 + setup.patience
        # An engine is asked for, and its graphs are worth more to later runs than a confirmation.
        if setup in (BASELINE, self._history.best) or setup.inference.engine:
            return limit
        # Waiting for a candidate must leave time for the confirmation.
        return min(limit, max(2 * usual + 2, self._time_left() - 3 * usual))

    def pair_seconds(self) -> float:
        rounds = self._history.comparable or [self._history.prepared[BASELINE]]
        return 2 * statistics.median(trial.seconds for trial in rounds)

    def has_time_for(self, change: Change) -> bool:
        history, left = self._history, self._time_left() - _MIN_PAIRS * self.pair_seconds()
        if change.asked or change.is_default:
            return left > self._batch_seconds()
        loading, setting_up = history.first.seconds, change.seconds + self._setup_seconds()
        left -= setting_up + loading * (change.apply(history.best).process != history.best.process)
        gains = (row.speedup or 1 for row in history.comparisons.values() if row.outcome == "kept")
        reserve = self._reserve * (math.prod(gains) < _LARGE_GAIN)
        return left > max(reserve, 2 * self._batch_seconds() + loading + setting_up)

    def estimate(self, candidate: Setup, pairs: int) -> paired.Estimate:
        best = self._history.best
        before, after = (self._history.costs(setup)[-pairs:] for setup in (best, candidate))
        gains = [math.log(a / b) for a, b in zip(before, after, strict=True)]
        return paired.estimate([gains], BETWEEN_PROCESSES * (candidate.process != best.process))

    def wins(self, change: Change, found: paired.Estimate, pairs: int) -> bool | None:
        is_clear = abs(found.gain - _WORTH_HAVING) > found.margin
        is_late = self._time_left() < 2 * self._batch_seconds()
        if pairs < _MIN_PAIRS or not (is_clear or is_late or pairs >= self.max_pairs):
            return None
        needed = max(_WORTH_HAVING, found.margin / 2)
        # A tie goes to the default, except against an engine, which has beaten it in the program.
        wins_ties = change.is_default and not self._history.best.inference.engine
        return found.gain > (-needed if wins_ties else needed)

    def has_time_to_restart(self, processes: int) -> bool:
        starting = processes * self._history.first.seconds + self._setup_seconds()
        return self._time_left() > 1.2 * starting + self._batch_seconds()

    def _setup_seconds(self) -> float:
        return self._history.prepared[self._history.best].setup_seconds or 0

    def _batch_seconds(self) -> float:
        # With long steps, fewer pairs must do.
        return min(BATCH * self.pair_seconds(), self._reserve / 3)
