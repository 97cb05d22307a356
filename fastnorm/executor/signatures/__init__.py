"""What each binder takes, stated once: a NamedTuple, from which the build writes a struct for Cython.

For the class ``RecurrentCall`` of ``recurrent.py``, a kernel cimports ``RecurrentCall`` and
``read_recurrent_call`` from ``fastnorm.executor.signatures.recurrent``. The build imports these modules
before the kernels exist, so they import only each other and the standard library.
"""
