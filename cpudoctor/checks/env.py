"""Variables that are misspelt, misread, in conflict or without effect."""

from collections.abc import Iterator

from cpudoctor.checks.base import Case, Kind, check, from_review
from cpudoctor.core.words import count
from cpudoctor.model.report import Finding

VARIABLES = Kind(
    "env.variables",
    "Whether the environment variables for threads, binding, instruction sets and allocators are "
    "valid, parsed as each library parses them.",
    "Most of these libraries silently ignore a value that they cannot use.",
    "`cpudoctor emit-env` writes a script that corrects every variable that `check` reports.",
)
from_review(
    Kind(
        "env.misspelt",
        "An environment variable's name looks like a misspelling of a known one.",
        "No library reads the misspelt name, so the setting that you meant has no effect.",
        "Unset it, and set the correct name if you still want the setting.",
    )
)
from_review(
    Kind(
        "env.malformed",
        "An environment variable has an invalid value: stray quotes, a carriage return, the wrong "
        "letter case or a unit.",
        "Most libraries ignore an invalid value. MKL reads a bad MKL_NUM_THREADS as one thread, "
        "and LLVM's OpenMP can abort on a bad OMP_NUM_THREADS.",
        "Set a valid value, and save environment files with Unix line endings.",
    )
)
from_review(
    Kind(
        "env.conflict",
        "Two settings ask for different thread counts.",
        "In torch, MKL_NUM_THREADS overrides OMP_NUM_THREADS, whether it is higher or lower. "
        "OMP_THREAD_LIMIT caps both, and torch.get_num_threads() does not show that cap.",
        "Set the thread count in OMP_NUM_THREADS only.",
    )
)
from_review(
    Kind(
        "env.hides-fault",
        "KMP_DUPLICATE_LIB_OK suppresses the error about two OpenMP runtimes in one process.",
        "The runtimes still compete for the cores, and can crash or give wrong results.",
        "Unset it, and install torch and numpy from one source: all pip or all conda.",
    )
)
from_review(
    Kind(
        "env.inert",
        "An environment variable has no effect: it is obsolete, does not exist, or is for a "
        "library that this torch does not load.",
        "The variable is harmless, but the tuning that you expect from it does not happen.",
        "Remove it, unless another program of yours reads it.",
    )
)
from_review(
    Kind(
        "env.debugging",
        "A library's logging or memory checking is switched on.",
        "Logging and memory checking add work to every call into that library.",
        "Unset the variable once you have finished debugging.",
    )
)


@check(VARIABLES)
def variables(case: Case) -> Iterator[Finding]:
    if not case.env:
        yield VARIABLES("ok", "no tuning variable is set")
    elif not case.complaints:
        yield VARIABLES(
            "ok", f"{count(len(case.env), 'variable')} set, none misread or in conflict"
        )
