"""The modules that a config lists, by name or by pattern. No pattern can stall a load."""

import contextlib
import fnmatch
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator

from scalemul._checkpoints.settings import Settings

MAX_PATTERNS, MAX_LENGTH = 20_000, 16_384
# The processor time of one list. A sound pattern takes a few microseconds for a layer.
SECONDS, SECONDS_PER_PATTERN, SECONDS_PER_LAYER = 5.0, 0.002, 0.01

_COUNT = re.compile(r"(\)?)\{(\d+)")
# A comment could hide a repeat from `_written_out`, and a recursion can fill the memory in no time.
_COMMENT_OR_RECURSION = re.compile(r"\(\?(#|[a-zA-Z01]*x|R|&|P[>&]|[+-]?\d)")


class Patterns:
    """Names are looked up and only patterns are tried, since a list can name every layer."""

    def __init__(self, settings: Settings, key: str, texts: Iterable[str] | None = None) -> None:
        """`texts` are by default the list at `key`. Each is a name, a glob or "re:" and a regex."""
        self.settings, self.key, self._seconds_left = settings, key, SECONDS
        listed = dict.fromkeys(settings.strings(key) if texts is None else texts)
        patterns = [text for text in listed if re.search(r"^re:|[*?[]", text)]
        if len(patterns) > MAX_PATTERNS:
            raise settings.error(key, f"at most {MAX_PATTERNS} patterns")
        self._names = listed.keys() - patterns
        self._matchers: dict[str, Callable[[str], object]] = {}
        for text in patterns:
            with self._in_time(SECONDS_PER_PATTERN):
                self._matchers[text] = self._matcher(text)

    def match(self, module: str) -> str | None:
        """The text that names `module`, or else the first that matches it."""
        if module in self._names:
            return module
        if not self._matchers:
            return None
        with self._in_time(SECONDS_PER_LAYER):
            return next((text for text, fits in self._matchers.items() if fits(module)), None)

    def _matcher(self, text: str) -> Callable[[str], object]:
        if len(text) > MAX_LENGTH or _written_out(text) > MAX_LENGTH:
            expected = f"no pattern over {MAX_LENGTH} characters with its repeats written out"
            raise self.settings.error(self.key, f"{expected}, as {text!r:.80} is")
        if not text.startswith("re:"):
            return re.compile(fnmatch.translate(text)).match  # which does not backtrack far
        import regex  # type: ignore[import-untyped]  # unlike `re`, it can give up

        try:
            if _COMMENT_OR_RECURSION.search(text):
                raise ValueError("comments, verbose mode and recursion are not implemented")
            compiled = regex.compile(text[3:], regex.VERSION0)
        except Exception as error:  # odd flags and deep nesting raise more than `regex.error`
            expected = f"valid patterns, but {text[3:]!r:.80}: {error}"
            raise self.settings.error(self.key, expected) from None
        return lambda module: compiled.match(module, timeout=self._seconds_to_deadline())

    @contextlib.contextmanager
    def _in_time(self, allowance: float) -> Iterator[None]:
        self._deadline = time.thread_time() + self._seconds_left + allowance
        try:
            yield
            self._seconds_left = min(SECONDS, self._seconds_to_deadline())
        except (TimeoutError, MemoryError):
            raise self.settings.error(self.key, "patterns that do not take seconds") from None

    def _seconds_to_deadline(self) -> float:
        if (seconds := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return seconds


def _written_out(text: str) -> float:
    """A bound on its length as `regex` compiles it, with a copy for each repeat that must occur."""
    counts = [(is_group, float(count) + 1) for is_group, count in _COUNT.findall(text)]
    of_groups = [count for is_group, count in counts if is_group] + [2.0] * text.count(")+")
    of_characters = sum(count for is_group, count in counts if not is_group)
    return (len(text) + of_characters) * math.prod(of_groups)
