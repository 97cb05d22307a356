"""The kernel modules. Each is built for every instruction set and several dtypes, and loads on first use."""

from typing import Protocol

from fastnorm.executor.signatures.activations import ActivationKernels
from fastnorm.executor.signatures.convolution import ConvolutionKernels
from fastnorm.executor.signatures.elementwise import ElementwiseKernels
from fastnorm.executor.signatures.indexing import IndexingKernels
from fastnorm.executor.signatures.integers import IntegerKernels
from fastnorm.executor.signatures.norms import NormKernels
from fastnorm.executor.signatures.pools import PoolKernels
from fastnorm.executor.signatures.products import ProductKernels
from fastnorm.executor.signatures.recurrent import RecurrentKernels
from fastnorm.executor.signatures.resize import ResamplingKernels, ResizeKernels
from fastnorm.executor.signatures.winograd import WinogradKernels
from fastnorm.runtime.isa import Variants


class NormAndImageKernels(ActivationKernels, NormKernels, PoolKernels, ResizeKernels, Protocol): ...


convolution: Variants[ConvolutionKernels] = Variants("_convolution")

elementwise: Variants[ElementwiseKernels] = Variants("_elementwise")

indexing: Variants[IndexingKernels] = Variants("_indexing")

norms_and_images: Variants[NormAndImageKernels] = Variants("_kernels")

integers: Variants[IntegerKernels] = Variants("_integers")

products: Variants[ProductKernels] = Variants("_products")

recurrent: Variants[RecurrentKernels] = Variants("_recurrent")

resampling: Variants[ResamplingKernels] = Variants("_resampling")

winograd: Variants[WinogradKernels] = Variants("_winograd")
