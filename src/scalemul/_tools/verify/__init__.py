"""`scalemul verify`: every kernel against float64, on the signatures that it claims.

`claims` picks the signatures, `schedule` offers a kernel their cases, and `run` checks those that
it takes. An op's entry in `suites` makes a `Trial` of a case: operands in guarded memory, and an
oracle. `fuzz` draws random cases for the same trials.
"""

from scalemul._targets.instruction import check_family
from scalemul._tools.chatter import stdout_to_stderr
from scalemul._tools.device import checked_device
from scalemul._tools.verify.claims import Scope
from scalemul._tools.verify.report import conclude
from scalemul._tools.verify.run import check_all
from scalemul._tools.verify.text import as_text


def verify(scope: Scope, *, device: str | None = None, as_json: bool = False) -> None:
    """Prints the report. If the run did not pass, it then raises."""
    check_family(scope.instruction)
    where = checked_device(device)
    with stdout_to_stderr():  # plugins load in here, and may print
        report = check_all(scope, where)
    conclude(report, as_text(report), as_json)
