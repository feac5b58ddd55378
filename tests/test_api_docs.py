"""The examples in docs/api.md run as they are written."""

import re
from pathlib import Path

import scalemul as sm

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text()


def test_the_examples_run_in_order(scratch_registry):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    assert names["y"].shape == (4, 192)
    assert sm.explain("matmul", a=names["x"], b=names["w"].T).kernel == "float64"


def test_every_public_name_is_mentioned():
    assert [name for name in sm.__all__ if not re.search(rf"`{name}\b", PAGE)] == []
