"""Profiles of real operators under given ceilings, so that no test depends on a measurement."""

from cpudoctor.inside.profiler.session import Session
from cpudoctor.profiling.analysis import analyse
from cpudoctor.profiling.recording import read_recording
from cpudoctor.roofline.roofs import Level, Roofs
from cpudoctor.roofline.table import Ceiling

SERVE = """
import os, sys, torch
model, x = torch.nn.Linear(64, 64), torch.ones(8, 64)
def steps(n):
    for _ in range(n):
        model(x)
"""


def roofs(peak=1e11, ram=1e10, **peaks):
    levels = (
        Level("L2", 1 << 20, Ceiling(ram * 8), Ceiling(ram * 8)),
        Level("L3", 16 << 20, Ceiling(ram * 3), Ceiling(ram * 4)),
        Level("RAM", None, Ceiling(ram), Ceiling(ram * 1.5)),
    )
    return Roofs(
        {name: Ceiling(value) for name, value in {"float32": peak, **peaks}.items()}, levels
    )


def record(work):
    import torch

    session = Session(torch)
    session.open()
    try:
        work()
    finally:
        session.close()
        session.finish()
    return session.results()


def profile(work, **ceilings):
    return analyse(read_recording(record(work)), roofs(**ceilings))


def total(profile, name, field="flops"):
    rows = [row for row in profile.ops if row.name == name]
    assert rows, {row.name for row in profile.ops}
    return sum(getattr(row, field) for row in rows)
