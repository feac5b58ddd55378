"""The modules that a config lists, by name or by pattern."""

import fnmatch
import re
from collections.abc import Iterable

from scalemul._checkpoints.settings import Settings


class Patterns:
    """Names are looked up and only patterns are tried, since a list can name every layer."""

    def __init__(self, settings: Settings, key: str, texts: Iterable[str] | None = None) -> None:
        """`texts` are by default the list at `key`. Each is a name, a glob or "re:" and a regex."""
        self.settings, self.key = settings, key
        self._names: set[str] = set()
        self._patterns: list[tuple[str, re.Pattern[str]]] = []
        for text in settings.strings(key) if texts is None else texts:
            if text.startswith("re:"):
                self._patterns.append((text, self._compiled(text[3:])))
            elif "*" in text or "?" in text or "[" in text:
                self._patterns.append((text, self._compiled(fnmatch.translate(text))))
            else:
                self._names.add(text)

    def match(self, module: str) -> str | None:
        """The text that names `module`, or else the first that matches it."""
        if module in self._names:
            return module
        return next((text for text, pattern in self._patterns if pattern.match(module)), None)

    def _compiled(self, regex: str) -> re.Pattern[str]:
        try:
            return re.compile(regex)
        except re.error as error:
            raise self.settings.error(self.key, f"valid patterns, but {regex!r}: {error}") from None
