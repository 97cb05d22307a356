"""The table of targets: the instruction sets that the kernel modules are compiled for.

setup.py builds what is listed here, and `isa` chooses among the builds. A new instruction set is a row of
TARGETS, with its features in _native/platform/_cpu.pyx and its vector type in _native/simd/. The build reads
this file before the package exists, so it imports only the standard library.
"""

from typing import NamedTuple

_X86_MACHINES = "x86_64", "amd64"
_ARM_MACHINES = "aarch64", "arm64"

# Each kernel module, with the dtypes that it is compiled for.
KERNEL_MODULES = {
    "_elementwise": ("float32", "float64"),
    "_indexing": ("float32", "float64"),
    "_kernels": ("float32", "float64", "float16", "bfloat16"),
    "_integers": ("float32",),
    "_products": ("float32", "float64"),
    "_recurrent": ("float32",),
    "_resampling": ("float32", "float64"),
    "_convolution": ("float32", "float64", "float16", "bfloat16"),
    "_winograd": ("float32", "float16", "bfloat16"),
}


class Target(NamedTuple):
    name: str
    machines: tuple[str, ...] = ()  # it is built for these values of platform.machine(), or for all if empty
    features: tuple[str, ...] = ()  # the CPU must have all of these
    flags: tuple[str, ...] = ()  # for the compiler
    modules: tuple[str, ...] = tuple(KERNEL_MODULES)
    # An extension replaces some modules of the target that it names. A compiler that lacks it leaves it out.
    extends: str | None = None

    def is_built_for(self, machine: str) -> bool:
        return not self.machines or machine.lower() in self.machines

    def variant(self, module: str, dtype: str) -> str:
        """Return the full name of one build of a kernel module."""
        return f"fastnorm._variants.{module}_{self.name}_{dtype}"


def _x86(name: str, features: str) -> Target:
    """On x86, each feature has a compiler flag of the same name."""
    names = tuple(features.split())
    return Target(name, _X86_MACHINES, names, tuple(f"-m{feature}" for feature in names))


def _arm_extension(name: str, features: str) -> Target:
    """Every CPU with these features has Armv8.2, which GCC's assembler asks for."""
    names = tuple(features.split())
    flag = "+".join(["-march=armv8.2-a", *names])
    return Target(name, _ARM_MACHINES, names, (flag,), modules=("_integers",), extends="baseline")


_AVX2 = "avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"

# Of the targets that a CPU can run, the last is the default.
TARGETS = (
    Target("baseline"),
    _x86("avx2", _AVX2),
    _x86("avx512", _AVX512),
    # Compilers before GCC 11 and Clang 12 lack the first of these.
    _x86("avx2_vnni", f"{_AVX2} avxvnni")._replace(extends="avx2", modules=("_integers",)),
    _x86("avx512_vnni", f"{_AVX512} avx512vnni")._replace(extends="avx512", modules=("_integers",)),
    _arm_extension("dotprod", "dotprod"),
    _arm_extension("i8mm", "dotprod i8mm"),
)
