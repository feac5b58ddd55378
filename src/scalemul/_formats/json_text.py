"""JSON from outside, within limits on its size and its nesting."""

import itertools
import json
import re
import stat
from pathlib import Path
from typing import Any

MAX_DEPTH = 64


def read_json(path: Path, max_bytes: int) -> Any:
    """Raises OSError or ValueError."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # a pipe would block, and a device may never end
        raise ValueError("it is not a file")
    if status.st_size > max_bytes:
        raise ValueError(f"it is over {max_bytes >> 20} MiB")
    return parse_json(path.read_bytes())


def parse_json(data: bytes | str) -> Any:
    """Raises ValueError."""
    text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
    # Before parsing, which under a raised recursion limit can overflow the C stack.
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    steps = (1 if each[0] in "[{" else -1 for each in re.finditer(r"[][{}]", outside_strings))
    if any(depth > MAX_DEPTH for depth in itertools.accumulate(steps)):
        raise ValueError(f"it nests over {MAX_DEPTH} deep")
    return json.loads(text)
