"""The communicators through which the ranks of `pynorm.sync_batch_norm` meet."""

from pynorm.distributed._communicator import Communicator
from pynorm.distributed._errors import CommunicatorError
from pynorm.distributed._mpi import MPICommunicator
from pynorm.distributed._nccl import NCCLCommunicator
from pynorm.distributed._threads import thread_communicators
from pynorm.distributed._torch import TorchCommunicator

__all__ = [
    "Communicator",
    "CommunicatorError",
    "MPICommunicator",
    "NCCLCommunicator",
    "TorchCommunicator",
    "thread_communicators",
]
