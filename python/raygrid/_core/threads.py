"""Limits PyTorch's CPU parallelism for the calling thread alone."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def one_thread() -> Iterator[None]:
    """Runs PyTorch on one thread, so that small operations do not each wait for a busy core.

    `torch.set_num_threads` would permanently limit any thread that first used PyTorch meanwhile.
    """
    # Asking also makes PyTorch set this thread up, which would otherwise undo the limit later.
    threads = torch.get_num_threads()
    # Symbols resolve through this library's dependencies: PyTorch's own OpenMP and MKL.
    runtimes = ctypes.CDLL(torch._C.__file__)
    with ExitStack() as undo:
        if set_openmp := getattr(runtimes, "omp_set_num_threads", None):
            set_openmp(1)
            undo.callback(set_openmp, threads)
        if exchange_mkl := getattr(runtimes, "MKL_Set_Num_Threads_Local", None):
            undo.callback(exchange_mkl, exchange_mkl(1))
        yield
