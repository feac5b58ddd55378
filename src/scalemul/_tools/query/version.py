"""The version of what `explain`, `support` and `kernels` print with `--json`."""

VERSION = 1  # it rises when a field goes or changes its meaning
