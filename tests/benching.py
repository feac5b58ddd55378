"""Runs `scalemul bench` and reads its report."""

import json

import pytest

from scalemul._cli import main


def runner(capfd, default_base):
    def run(options, base=default_base, code=0):
        assert main([*base, *options.split(), "--json"]) == code
        return json.loads(capfd.readouterr().out)

    return run


def results(report):
    (case,) = report["cases"]
    return case["results"]


def moved_bytes(result):
    return pytest.approx(result["tb_per_s"] * result["us"] * 1e6)
