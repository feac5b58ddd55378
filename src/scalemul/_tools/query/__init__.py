"""The commands that only ask selection: `explain`, `support` and `kernels`. None needs a GPU."""
