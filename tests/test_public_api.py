"""The public API is the one in `public_api.txt`."""

import pkgutil

import pytest

import public_api

UPDATE = "`python tests/public_api.py`"


@pytest.fixture(scope="module")
def facts():
    return public_api.facts()


def fail_if_any(lines, sign, advice):
    if lines:
        pytest.fail("\n".join([advice, *(f"  {sign} {line}" for line in lines)]), pytrace=False)


def test_nothing_recorded_has_gone_or_changed(facts):
    gone = [line for line in public_api.RECORD.read_text().splitlines() if line not in facts]
    fail_if_any(gone, "-", "These no longer hold, which breaks the programs that rely on them:")


def test_every_addition_is_recorded(facts):
    recorded = public_api.RECORD.read_text().splitlines()
    advice = f"These are new. Make them private, or document them and run {UPDATE}:"
    fail_if_any([line for line in facts if line not in recorded], "+", advice)


@pytest.mark.parametrize("package", public_api.PACKAGES, ids=lambda package: package.__name__)
def test_only_the_names_in_all_look_public(package):
    names = {*dir(package), *(module.name for module in pkgutil.iter_modules(package.__path__))}
    assert {name for name in names if not name.startswith("_")} == set(package.__all__)


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda x, bias=None, *, act=None, out=None: 0, False),
        (lambda x, bias=None, scale=1, *, act=None: 0, False),
        (lambda x, scale=1, bias=None, *, act=None: 0, True),
        (lambda x, *, bias=None, act=None: 0, True),
        (lambda x, /, bias=None, *, act=None: 0, True),
        (lambda y, bias=None, *, act=None: 0, True),
        (lambda x, bias=None, *, act="auto": 0, True),
        (lambda x, bias=None, *, act=None, out: 0, True),
    ],
)
def test_the_record_tells_a_break_from_an_addition(changed, is_break):
    before = set(public_api.parameters("f", lambda x, bias=None, *, act=None: 0))
    after = set(public_api.parameters("f", changed))
    assert after - before
    assert bool(before - after) == is_break
