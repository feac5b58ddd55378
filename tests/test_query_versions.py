"""The JSON of the query commands says its version, and keeps the shape that readers know."""

import json

import pytest

from scalemul._cli import main


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("explain --target sm_90", 0),
        ("explain --target cpu --kernel cuda_decode", 1),
        ("kernels --op route", 0),
    ],
)
def test_an_answer_has_a_version(line, code, capsys):
    assert main([*line.split(), "--json"]) == code
    assert json.loads(capsys.readouterr().out)["version"] == 1


def test_support_is_a_list_whose_records_each_have_a_version(capsys):
    line = "support --target sm_90 --op matmul --a bf16 --b fp8_block --json"
    assert main(line.split()) == 0
    records = json.loads(capsys.readouterr().out)
    assert isinstance(records, list)
    assert {record["version"] for record in records} == {1}
