"""`make test` takes a spread of the cases that repeat a path, and `make test-all` takes all."""

import pytest


def case(*values, is_taken):
    return pytest.param(*values, marks=() if is_taken else pytest.mark.exhaustive)


def spread(cases, step, start=0):
    """Takes one case in every `step`."""
    return [case(*each, is_taken=nth % step == start) for nth, each in enumerate(cases)]
