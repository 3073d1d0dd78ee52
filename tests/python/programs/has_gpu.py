"""Asks in a process of its own, since some tests need one that has not initialised CUDA."""

import ctypes

try:
    print(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
except OSError:
    print(False)
