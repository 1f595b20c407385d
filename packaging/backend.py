"""The build back end through which `pip install` builds the wheel from a checkout."""

import subprocess
import sys
from pathlib import Path


class UnsupportedOperation(Exception):
    """Tells a front end to build the wheel straight from the checkout."""


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    folder = str(Path(wheel_directory).resolve())
    command = ["cargo", "xtask", "wheel", "--python", sys.executable, "--out", folder]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return Path(printed.splitlines()[-1]).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    raise UnsupportedOperation("ccl has no source distribution; build a wheel")
