"""`ktransformers COMMAND` on a simulated GPU that dies on a signal, in a process that would hang as it exits.

SIGUSR1 makes the next kernel fault, and SIGUSR2 kills the context at once.
"""

import atexit
import signal
import threading

from tests.gpu.support import rig
from tests.gpu.support.card import CARDS
from tests.gpu.support.faults import FAULTS

if __name__ == "__main__":
    rig.install()
    from ktransformers.cli.main import main

    signal.signal(signal.SIGUSR1, lambda *_: setattr(FAULTS, "fatal_kernel", "*"))
    signal.signal(signal.SIGUSR2, lambda *_: CARDS[0].kill())
    atexit.register(threading.Event().wait)
    main()
