"""Builds each kernel module once for every instruction set and dtype."""

import os
import platform
import re
import runpy
import shlex
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

GENERATED = Path("build/generated")
SIGNATURES = Path("build/signatures")
SUPPORT_MODULES = [f"_native/runtime/{name}" for name in ("_pool", "_team", "_launch")]
SUPPORT_MODULES += ["_native/platform/_cpu", "launch/conv/_remainders", "executor/_runner"]
# These work on Python's objects, where further optimization only lengthens the build.
OBJECT_MODULES = [f"arrays/{name}" for name in ("lengths", "memory", "region")]
KERNEL_MODULES = {
    "_elementwise": ["float32", "float64"],
    "_indexing": ["float32", "float64"],
    "_kernels": ["float32", "float64", "float16", "bfloat16"],
    "_integers": ["float32"],
    "_products": ["float32", "float64"],
    "_recurrent": ["float32"],
    "_resampling": ["float32", "float64"],
    "_convolution": ["float32", "float64", "float16", "bfloat16"],
    "_winograd": ["float32", "float16", "bfloat16"],
}
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
TARGETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    TARGETS |= {"avx2": AVX2, "avx512": AVX512}
# For the integers' module alone. Compilers before GCC 11 and Clang 12 lack the first, which is then left out.
DOT_TARGETS = {"avx2_vnni": [*AVX2, "-mavxvnni"], "avx512_vnni": [*AVX512, "-mavx512vnni"]}

# The kernels promise exact bits, so the compiler may not fuse a multiply with an add.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-tree-vectorize", "-fno-wrapv"]
FLAGS += ["-fno-strict-aliasing", "-Wno-psabi", "-Wno-unused-function", "-Wno-attributes"]
# A macro whose header is missing would otherwise build, and fail at import as an undefined symbol.
FLAGS += ["-Werror=implicit-function-declaration"]
# These come last, and so can override the others, which CFLAGS cannot.
EXTRA_FLAGS = shlex.split(os.environ.get("FASTNORM_CFLAGS", ""))
# Only the kernel modules whose names match are built, such as "avx512.*float32".
WANTED_VARIANTS = re.compile(os.environ.get("FASTNORM_VARIANTS", ""))
MACROS = [
    ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
    ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION"),
    # Inner loops are specialized by inlining them with constant arguments.
    ("CYTHON_INLINE", "inline __attribute__((always_inline, unused))"),
]
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "binding": False,
    "freethreading_compatible": True,
}


def extension(name: str, source: Path, flags: list[str], depends: list[Path]) -> Extension:
    return Extension(
        name,
        [source.as_posix()],
        include_dirs=["fastnorm/_native", numpy.get_include()],
        define_macros=MACROS,
        extra_compile_args=FLAGS + flags + EXTRA_FLAGS,
        depends=[path.as_posix() for path in [*depends, *Path("fastnorm/_native").rglob("*.h")]],
    )


def variant(module: str, isa: str, dtype: str) -> Extension:
    """A stub that compiles the module's C under another name, for one target and one dtype."""
    name = f"{module}_{isa}_{dtype}"
    stub = GENERATED / f"{name}.c"
    text = f'#define PyInit_{module} PyInit_{name}\n#include "fastnorm/{module}.c"\n'
    if not stub.exists():
        stub.write_text(text)
    flags = [*(TARGETS | DOT_TARGETS)[isa], f"-DFN_{dtype.upper()}"]
    return extension(f"fastnorm._variants.{name}", stub, flags, [GENERATED / f"fastnorm/{module}.c"])


def extensions() -> list[Extension]:
    sources = [f"fastnorm/{module}.pyx" for module in KERNEL_MODULES]
    sources += [f"fastnorm/{module}.pyx" for module in SUPPORT_MODULES + OBJECT_MODULES]
    # It misses ``from package cimport module`` as a dependency, so sources name modules in full.
    runpy.run_path("tools/write_signatures.py")["write_pxd_files"](SIGNATURES)
    cythonize(
        sources,
        build_dir=str(GENERATED),
        include_path=[".", str(SIGNATURES)],
        compiler_directives=DIRECTIVES,
        quiet=True,
    )
    support = [
        extension(f"fastnorm.{module.replace('/', '.')}", GENERATED / f"fastnorm/{module}.c", flags, [])
        for modules, flags in ((SUPPORT_MODULES, []), (OBJECT_MODULES, ["-O1"]))
        for module in modules
    ]
    dots = [variant("_integers", isa, "float32") for isa in DOT_TARGETS if len(TARGETS) > 1]
    for module in dots:
        module.optional = True
    variants = [
        variant(module, isa, dtype)
        for module, dtypes in KERNEL_MODULES.items()
        for isa in TARGETS
        for dtype in dtypes
    ]
    return support + [module for module in dots + variants if WANTED_VARIANTS.search(module.name)]


class BuildKernels(build_ext):
    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text("#include <omp.h>\nint main(void) { return !omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=["-fopenmp"])
            except (CompileError, LinkError):
                return False
        return True

    def build_extensions(self) -> None:
        if self.has_openmp():
            team = next(module for module in self.extensions if module.name.endswith("._team"))
            team.extra_compile_args.append("-fopenmp")
            team.extra_link_args.append("-fopenmp")
        else:
            print("fastnorm: this compiler has no OpenMP; kernels will use one thread", file=sys.stderr)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            list(pool.map(self.build_if_possible, self.extensions))

    def build_if_possible(self, module: Extension) -> None:
        try:
            self.build_extension(module)
        except CompileError:
            if not module.optional:
                raise


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildKernels})
