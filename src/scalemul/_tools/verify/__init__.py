"""`scalemul verify`: every kernel against float64, on every signature that it claims."""

import json
from collections.abc import Sequence

from scalemul._errors import ScalemulError
from scalemul._targets.instruction import check_family
from scalemul._tools.bench.chatter import stdout_to_stderr
from scalemul._tools.device import checked_device
from scalemul._tools.verify.claims import claims_matching
from scalemul._tools.verify.run import check_all
from scalemul._tools.verify.text import as_text


def verify(
    *,
    kernels: Sequence[str] = (),
    ops: Sequence[str] = (),
    formats: Sequence[str] = (),
    instruction: str | None = None,
    exhaustive: bool = False,
    device: str | None = None,
    as_json: bool = False,
) -> None:
    """Prints the report. If the run did not pass, it then raises."""
    check_family(instruction)
    where = checked_device(device)
    with stdout_to_stderr():  # plugins load in here, and may print
        claims = claims_matching(kernels, ops, formats)
        report = check_all(claims, kernels, where, instruction, exhaustive)
    print(json.dumps(report, indent=1) if as_json else as_text(report), flush=True)
    if report["faults"]:
        raise ScalemulError("; ".join(report["faults"]))
