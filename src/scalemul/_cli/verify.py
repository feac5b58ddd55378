"""The arguments of `scalemul verify`."""

import argparse


def add_to(commands: argparse._SubParsersAction) -> None:
    pass
