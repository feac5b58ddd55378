"""Lets `finally` blocks run when a process is told to end."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class _Signalled(BaseException):
    pass


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """A signal that would end the process at once still ends it, but after the cleaning up."""
    is_main = threading.current_thread() is threading.main_thread()
    taken = [s for s in _ENDING_SIGNALS if is_main and signal.getsignal(s) == signal.SIG_DFL]
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise _Signalled

    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
