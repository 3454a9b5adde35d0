"""Tries one change at a time against the best setup, then times the winner against the baseline.

The samples come from runs in new processes (runner.py), or from replays in processes that stay
alive (workers.py).
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Protocol

from cpudoctor.core import paired
from cpudoctor.errors import Failure
from cpudoctor.tune.candidates import Change, with_boost
from cpudoctor.tune.history import Comparison, History
from cpudoctor.tune.policy import GROUP, ReplayPolicy, RunPolicy
from cpudoctor.tune.trial import BASELINE, OUT_OF_TIME, CannotReplay, Setup, Trial, checked

BASELINE_LABEL = "baseline (no tuning)"
Propose = Callable[[Trial], list[Change]]


class Sampler(Protocol):
    """A source of samples. `label` is shown meanwhile, and `limit` is in seconds."""

    def prepare(self, setup: Setup, label: str, limit: float) -> Trial:
        """A setup's first sample. Among replays it is the warm-up, and its time does not count."""

    def measure(self, setup: Setup, label: str, limit: float) -> Trial: ...

    def keep_only(self, setups: Iterable[Setup]) -> None:
        """Ends the processes of the other setups."""


class _Failed(Exception):
    def __init__(self, trial: Trial) -> None:
        self.trial = trial


class _OutOfTime(Exception):
    pass


class Search:
    def __init__(self, sampler: Sampler, history: History, time_left: Callable[[], float]) -> None:
        self._sampler, self._history = sampler, history
        self._policy = (ReplayPolicy if history.replays else RunPolicy)(history, time_left)

    def run(self, start: Setup, boosted: Change, asked: list[Change], propose: Propose) -> None:
        """Fills the history. It tries the usual boosts, the changes that the user `asked` for, and
        then what `propose` makes of a trial of the best setup.

        Raises CannotReplay, or Failure if a run of the baseline fails.
        """
        history = self._history
        history.best = start.unboosted
        with contextlib.suppress(_OutOfTime):
            if isinstance(self._policy, RunPolicy):
                self._choose_by_runs(self._policy, boosted, asked, propose)
            else:
                self._choose_by_replays(boosted, asked, propose)
            while not history.has_no_plan:
                try:
                    self._confirm()
                    return
                except _Failed as failed:
                    history.fall_back(failed.trial)

    def _choose_by_replays(self, boosted: Change, asked: list[Change], propose: Propose) -> None:
        history = self._history
        self._prepare(BASELINE, BASELINE_LABEL)
        try:
            self._prepare(history.best, "the plan")
        except _Failed as failed:
            # Both may need one port, or one lock.
            raise CannotReplay(f"a second copy of the command {failed.trial.failure}") from None
        self._compare_all([*asked, boosted])
        self._compare_all(self._single_boosts(boosted))
        self._compare_all(propose(history.prepared[history.best]))

    def _choose_by_runs(
        self, policy: RunPolicy, boosted: Change, asked: list[Change], propose: Propose
    ) -> None:
        history = self._history
        try:
            self._start_boosted(boosted)
        except _Failed as failed:
            history.fall_back(failed.trial)
            return
        opening = len(history.trials)
        self._compare_all([*self._single_boosts(boosted), *asked])
        changes = propose(history.prepared[history.best])
        self._compare_all(changes)
        self._compare_all([change for change in changes if policy.deserves_second_chance(change)])
        if len(history.trials) == opening and not history.has_no_plan:
            # No choice has been made on these two.
            history.groups[-1].append((history.prepared[BASELINE], history.prepared[history.best]))

    def _start_boosted(self, boosted: Change) -> None:
        """Runs are too few to spend any on the plan without its boosts, unless those fail."""
        history, unboosted = self._history, self._history.best
        try:
            trial = self._prepare(boosted.apply(unboosted), boosted.label)
            history.best = trial.setup.with_only(trial.boosts_that_acted or ())
            history.prepared[history.best] = history.trials[-1] = replace(trial, setup=history.best)
            # Only a second run of the baseline shows which results can be compared.
            self._prepare(BASELINE, BASELINE_LABEL)
            self._check(trial)
        except _Failed as failed:
            history.reject(boosted.label, failed.trial)
            history.best, history.trials = unboosted, history.samples(BASELINE)
            if BASELINE not in history.prepared:
                self._prepare(BASELINE, BASELINE_LABEL)
            self._prepare(unboosted, "the plan")

    def _single_boosts(self, boosted: Change) -> list[Change]:
        """Each boost by itself, if together they were rejected."""
        row = self._history.comparisons.get(boosted.label)
        is_needed = row and row.outcome == "rejected" and not self._history.best.boosts
        return [with_boost(name) for name in boosted.boosts] if is_needed else []

    def _compare_all(self, changes: list[Change]) -> None:
        history = self._history
        for change in changes:
            history.comparisons.setdefault(change.label, Comparison(change.label, "untried"))
        for change in changes:
            if not history.has_no_plan and self._policy.has_time_for(change):
                try:
                    self._compare(change)
                except _Failed as failed:
                    if failed.trial.setup == history.best:
                        history.fall_back(failed.trial)
                    else:
                        history.reject(change.label, failed.trial)
                self._sampler.keep_only([BASELINE, history.best])

    def _compare(self, change: Change) -> None:
        history, label = self._history, change.label
        best, candidate = history.best, change.apply(history.best)
        first = self._prepare(candidate, label)
        row = Comparison(label, "dropped", error=first.error, memory=first.peak_memory)
        row = replace(row, setup_seconds=first.setup_seconds, engines=first.engines)
        if change.is_void(first):
            reason = "it did not apply, or torch was as fast"
            history.comparisons[label] = replace(row, reason=reason)
            return
        for pairs in itertools.count(1):
            # A first run pairs with those that the best setup has had, and runs then alternate.
            if history.replays or pairs > 1:
                self._pair(best, candidate, label, history.replays and paired.is_swapped(pairs - 1))
            found = self._policy.estimate(candidate, pairs)
            if (wins := self._policy.wins(change, found, pairs)) is not None:
                break
        if wins:
            history.keep(label, candidate)
            row = replace(row, outcome="kept")
        history.comparisons[label] = replace(row, speedup=found.speedup, interval=found.interval)

    def _confirm(self) -> None:
        history, label = self._history, "confirming the best settings"
        while not self._policy.has_confirmed():
            number = len(history.pairs)
            # The baseline's first worker has had no part in any choice, so it can stay at first.
            if number % GROUP == 0 and self._policy.has_time_to_restart(2 if number else 1):
                self._sampler.keep_only([] if number else [BASELINE])
                history.groups.append([])
                self._prepare(BASELINE, label)
                self._prepare(history.best, label)
            pair = self._pair(BASELINE, history.best, label, paired.is_swapped(number))
            history.groups[-1].append(pair)

    def _pair(self, one: Setup, other: Setup, label: str, swapped: bool) -> tuple[Trial, Trial]:
        taken = {}
        for setup in (other, one) if swapped else (one, other):
            taken[setup] = self._take(self._sampler.measure, setup, label)
            self._record(taken[setup])
        return taken[one], taken[other]

    def _prepare(self, setup: Setup, label: str) -> Trial:
        history = self._history
        history.prepared[setup] = trial = self._take(self._sampler.prepare, setup, label)
        if not history.replays:
            self._record(trial)
        elif setup.is_baseline:
            history.references.append(trial)
        return trial

    def _record(self, trial: Trial) -> None:
        self._history.trials.append(trial)
        if trial.setup.is_baseline and not self._history.replays:
            self._history.references.append(trial)

    def _take(self, take: Callable[[Setup, str, float], Trial], setup: Setup, label: str) -> Trial:
        limit = self._policy.limit(setup)
        trial = take(setup, label, limit)
        if not trial.failure and self._policy.should_repeat(trial):
            self._history.repeated += 1
            trial = take(setup, label, limit)
        if trial.failure == OUT_OF_TIME:
            raise _OutOfTime
        if trial.failure and setup.is_baseline:
            if self._history.replays:
                raise CannotReplay(f"when its calls were replayed, the command {trial.failure}")
            raise baseline_failure(trial)
        self._check(trial)
        return trial

    def _check(self, trial: Trial) -> None:
        if (trial := checked(self._history.references, trial)).failure:
            raise _Failed(trial)


def baseline_failure(trial: Trial) -> Failure:
    return Failure(f"without any tuning, the command {trial.failure}")
