"""The kernel modules. Each is built for every instruction set and several dtypes, and loads on first use."""

from typing import Any

from fastnorm.executor.signatures.elementwise import ElementwiseKernels
from fastnorm.executor.signatures.indexing import IndexingKernels
from fastnorm.executor.signatures.recurrent import RecurrentKernels
from fastnorm.runtime.isa import Variants

convolution: Variants[Any] = Variants("_convolution")

elementwise: Variants[ElementwiseKernels] = Variants("_elementwise")

indexing: Variants[IndexingKernels] = Variants("_indexing")

norms_and_images: Variants[Any] = Variants("_kernels")

products: Variants[Any] = Variants("_products")

recurrent: Variants[RecurrentKernels] = Variants("_recurrent")

resampling: Variants[Any] = Variants("_resampling")

winograd: Variants[Any] = Variants("_winograd")
