"""Builds each kernel module once for every target and dtype of fastnorm/runtime/targets.py."""

import os
import platform
import re
import runpy
import shlex
import sys
import tempfile
from collections.abc import Iterator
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
OBJECT_MODULES += ["replay/_cache", "tensor/_eager"]
# The package cannot be imported before it is built.
TABLE = runpy.run_path("fastnorm/runtime/targets.py")
KERNEL_MODULES = TABLE["KERNEL_MODULES"]
TARGETS = [target for target in TABLE["TARGETS"] if target.is_built_for(platform.machine())]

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


def variants(module: str, dtype: str) -> Iterator[Extension]:
    """Yield a build for each target. Its source is a stub that includes the module's C under another name."""
    for target in TARGETS:
        name = target.variant(module, dtype)
        if module not in target.modules or not WANTED_VARIANTS.search(name):
            continue
        stem = name.rpartition(".")[2]
        stub = GENERATED / f"{stem}.c"
        if not stub.exists():
            stub.write_text(f'#define PyInit_{module} PyInit_{stem}\n#include "fastnorm/{module}.c"\n')
        flags = [*target.flags, f"-DFN_{dtype.upper()}"]
        variant = extension(name, stub, flags, [GENERATED / f"fastnorm/{module}.c"])
        variant.optional = target.extends is not None
        yield variant


def extensions() -> list[Extension]:
    sources = [f"fastnorm/{module}.pyx" for module in KERNEL_MODULES]
    sources += [f"fastnorm/{module}.pyx" for module in SUPPORT_MODULES + OBJECT_MODULES]
    runpy.run_path("tools/write_signatures.py")["write_pxd_files"](SIGNATURES)
    # Cython misses ``from package cimport module`` as a dependency, so sources name modules in full.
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
    return support + [
        variant
        for module, dtypes in KERNEL_MODULES.items()
        for dtype in dtypes
        for variant in variants(module, dtype)
    ]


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
            print("fastnorm: this compiler has no OpenMP; it will start its own threads", file=sys.stderr)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            list(pool.map(self.build_if_possible, self.extensions))

    def build_if_possible(self, module: Extension) -> None:
        try:
            self.build_extension(module)
        except CompileError:
            if not module.optional:
                raise


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildKernels})
