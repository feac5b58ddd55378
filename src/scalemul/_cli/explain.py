"""The arguments of `scalemul explain`."""

import argparse


def add_to(commands: argparse._SubParsersAction) -> None:
    pass
