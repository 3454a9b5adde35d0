"""What a run's account says of its memory: why it ran out, what grows, and which batch fits."""

from collections.abc import Iterator
from dataclasses import asdict

from cpudoctor.catalog.boosts import RECOMPUTE
from cpudoctor.checks.base import Job, Kind, check_of, lines
from cpudoctor.core.words import count, size
from cpudoctor.model.account import Account, Batch, Shortage
from cpudoctor.model.report import Finding

OUT_OF_MEMORY = Kind(
    "run.out-of-memory",
    "The program ended because an allocation failed.",
    "The job's work is lost. The finding names the line, and what filled the memory.",
    "Use the batch size that it gives, or `--max-memory` for a training job.",
)
BATCH_SIZE = Kind(
    "run.batch-size",
    "About how large a batch the available memory allows.",
    "It is worked out from what the largest batch took, with a margin. Longer inputs, or other "
    "programs on the machine, lower it.",
    "Nothing is wrong. A larger batch is not always faster on a CPU.",
)
GROWING = Kind(
    "run.growing",
    "The program's peak memory kept rising from step to step.",
    "A longer job would run out. The line is where the memory was made; another may keep it.",
    "Keep less from each step, or write results to a file as they come.",
)
WORKER_COPIES = Kind(
    "run.worker-copies",
    "Each DataLoader worker ends up with its own copy of the data set.",
    "Reading a Python object writes its reference count, so a forked worker copies its page.",
    "Keep the samples in one numpy array, tensor or Arrow table, not in a list or a dict.",
)
KIND_LABELS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "other_tensors": "other tensors",
    "other": "other objects and code",
    "allocator": "unused in the allocator",
}
# For the gaps between tensors, and for kernels' own buffers.
_MARGIN = 1.12
# Below this, the measured bytes of a batch are mostly noise.
_MIN_BATCH_BYTES = 32 << 20
_MIN_GROWTH, _MIN_COPIED = 64 << 20, 64 << 20


def kinds_in_words(account: Account) -> str:
    sizes = asdict(account.peak_by_kind) if account.peak_by_kind else {}
    least = 0.01 * (account.peak_memory or 0)
    largest = sorted(((held or 0, name) for name, held in sizes.items()), reverse=True)
    return ", ".join(f"{KIND_LABELS[name]} {size(held)}" for held, name in largest if held > least)


def fitting(batch: Batch, room: int | None) -> float | None:
    """How many times this batch would fit."""
    if room is None or batch.bytes < _MIN_BATCH_BYTES:
        return None
    return max(0, room - batch.fixed) / (_MARGIN * batch.bytes)


def shortage_words(job: Job, room: int | None = None) -> tuple[str, str, str]:
    """Where memory ran out, what filled it, and the fix. `room` is what it is known to have had."""
    account = job.snapshot.run or Account()
    shortage, workers = account.shortage or Shortage(), account.workers
    holders = sorted(account.lines, key=lambda line: -(line.peak_bytes or 0))[:1]
    largest = next((line for line in holders if line.peak_bytes), None)
    evidence = lines(
        shortage.asked and f"it asked for {size(shortage.asked)} more",
        account.peak_by_kind and f"it held {kinds_in_words(account)}",
        largest and f"{largest.place} made the most of that, {size(largest.peak_bytes or 0)}",
        workers and workers.adds and f"each DataLoader worker added up to {size(workers.adds)}",
    )
    where = f" at {shortage.place}" * bool(shortage.place) + f", in {shortage.callee}" * bool(
        shortage.place and shortage.callee
    )
    return where, evidence, _fix(account, shortage, room)


def _fix(account: Account, shortage: Shortage, room: int | None) -> str:
    batch, growth = shortage.batch, account.growth
    if growth and growth.bytes >= (account.peak_memory or 0) / 4:
        return f"keep less from each step: what {growth.place or 'it'} makes is never freed"
    room = min(filter(None, (room, batch.room if batch else None)), default=None)
    times = fitting(batch, room) if batch else None
    if not (batch and room and times is not None and times < 1):
        return ""
    rows, at = int(times * batch.rows), f" at {batch.place}" * bool(batch.place)
    if room <= batch.fixed:
        what = "weights, gradients and optimizer state" if batch.trains else "the weights"
        return f"no batch fits beside {what}: give the job well over {size(batch.fixed)}"
    smaller = f"use a batch of {rows}{at}, in place of {batch.rows}"
    if not batch.is_batch_first:
        smaller = f"use a batch{at} that is {times:.0%} as large"
    elif not rows:
        smaller = f"give the model{at} smaller inputs: even a batch of 1 would not fit"
    recomputing = f"or recompute activations: cpudoctor run --max-memory {room >> 20}M -- ..."
    # It cannot shrink one tensor.
    may_help = batch.trains and 2 * (shortage.asked or 0) < room - batch.fixed
    return lines(smaller, may_help and recomputing)


@check_of(Job, OUT_OF_MEMORY)
def out_of_memory(job: Job) -> Iterator[Finding]:
    run = job.snapshot.run
    if run and run.shortage and run.shortage.has_failed:
        where, evidence, fix = shortage_words(job)
        fix = fix or f"make less at once{where.partition(',')[0]}, or give the job more memory"
        yield OUT_OF_MEMORY("fail", f"the program ran out of memory{where}", evidence, fix)


@check_of(Job, BATCH_SIZE)
def batch_size(job: Job) -> Iterator[Finding]:
    run = job.snapshot.run
    if not (run and run.batch and run.exit_status == 0 and RECOMPUTE not in run.boosts_that_acted):
        return
    batch = run.batch
    times = fitting(batch, batch.room)
    if times is None or not batch.room:
        return
    times, at = max(1, times), f" at {batch.place}" * bool(batch.place)
    rows = int(times * batch.rows)
    rows = max(batch.rows, rows - rows % 10 ** max(0, len(str(rows)) - 3))
    allowed = f"of about {rows:,}{at}, where it has {batch.rows:,}"
    yield BATCH_SIZE(
        "info",
        "the memory allows a batch "
        + (allowed if batch.is_batch_first else f"about {times:.2g} times as large{at}"),
        f"this batch takes {size(batch.bytes)}, the rest of the program {size(batch.fixed)}, and "
        f"it may have {size(batch.room)}",
    )


@check_of(Job, GROWING)
def growing(job: Job) -> Iterator[Finding]:
    run = job.snapshot.run
    if not (run and run.growth and run.growth.bytes >= _MIN_GROWTH):
        return
    growth = run.growth
    yield GROWING(
        "info",
        f"memory grows by {size(growth.bytes / growth.steps)} a step"
        + f", most of it made at {growth.place}" * bool(growth.place),
        f"the peak rose by {size(growth.bytes)} in the last {count(growth.steps, 'step')}",
        "look for a list, a dict or a sum that keeps something of each step",
    )


@check_of(Job, WORKER_COPIES)
def worker_copies(job: Job) -> Iterator[Finding]:
    workers = job.snapshot.run and job.snapshot.run.workers
    copied = (workers and workers.copied) or 0
    if workers and workers.objects_at and _MIN_COPIED <= copied <= 2 * workers.objects:
        yield WORKER_COPIES(
            "warn",
            f"each DataLoader worker copies up to {size(copied)} of the main process's memory",
            f"{workers.objects_at} made {size(workers.objects)} of Python objects, and a worker "
            "copies those that it reads",
            f"at {workers.objects_at}, keep the samples in one numpy array or tensor",
        )
