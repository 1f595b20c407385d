"""Turns this process into the ccl command."""

import os
import signal
import sys

from ccl import home


def main() -> None:
    # Python ignores these, and what the command starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(home() / "bin" / "ccl", ["ccl", *sys.argv[1:]])


if __name__ == "__main__":
    main()
