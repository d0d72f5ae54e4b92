"""Running part of the conformance kit from a test."""

import hal
from hal.conformance import CASES, Status, select


def failures(create, words, cases=CASES):
    """What each failing case among those selected by `words` says, by its name."""
    results = [case.run(create) for case in select(cases, words)]
    assert results, f"no case matches {words!r}"
    return {result.name: result.detail for result in results if result.status is Status.FAILED}


def with_kernel(op, kernel):
    """A backend class that has `kernel` for `op`, and the reference for the rest."""
    ops = type("BrokenOps", (hal.Ops,), {op: staticmethod(kernel)})
    return type("Broken", (hal.Backend,), {"ops": ops()})
