"""The signals that stop `serve`."""

import signal
import sys

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def exit_on_stop_signals() -> None:
    """Unwind and exit 0.

    A `KeyboardInterrupt` would not do: if it strikes generated code, as it may in any import,
    Python ends by that signal even though the exception was caught.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(0))
