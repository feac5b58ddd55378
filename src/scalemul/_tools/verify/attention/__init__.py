"""The cases, inputs and oracles of the attention ops and `rope`."""
