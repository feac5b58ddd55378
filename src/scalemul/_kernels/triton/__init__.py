"""The portable kernel. Only body.py and steps.py import Triton as they load."""
