"""The cases, inputs and oracles of the expert ops."""
