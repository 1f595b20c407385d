"""ccl's command, libraries and headers, installed in a Python environment."""

from pathlib import Path


def home() -> Path:
    """The folder that holds bin, lib and include. It is the value for NCCL_HOME."""
    return Path(__file__).resolve().parent
