"""The arguments of `scalemul support`."""

import argparse


def add_to(commands: argparse._SubParsersAction) -> None:
    pass
