"""Limits PyTorch's CPU parallelism for the calling thread alone."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def one_thread() -> Iterator[None]:
    """For many small operations, which would each wait for all threads, and so for any busy core.

    With `torch.set_num_threads`, threads that first use PyTorch meanwhile keep the limit for good.
    """
    # Asking also makes PyTorch set this thread up, which would otherwise undo the limit later.
    threads = torch.get_num_threads()
    # Names are looked up in all that this links, so they are those of PyTorch's own runtimes.
    runtimes = ctypes.CDLL(torch._C.__file__)
    with ExitStack() as undo:
        if set_openmp := getattr(runtimes, "omp_set_num_threads", None):
            set_openmp(1)
            undo.callback(set_openmp, threads)
        if exchange_mkl := getattr(runtimes, "MKL_Set_Num_Threads_Local", None):
            undo.callback(exchange_mkl, exchange_mkl(1))
        yield
