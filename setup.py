"""Builds each kernel module once for every target and dtype of fastnorm/runtime/targets.py."""

import logging
import os
import platform
import re
import runpy
import shlex
import sysconfig
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import chain, count, product
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError


def host_platform() -> str:
    """Return the platform to build for, such as "linux-x86_64". A cross build sets _PYTHON_HOST_PLATFORM."""
    name = sysconfig.get_platform()
    if name == "win32":
        raise SystemExit("fastnorm needs a 64-bit Python")
    if name.startswith("macosx"):
        # python.org's Python would compile each module for both kinds of Mac, but the targets are one kind's.
        name = os.environ["_PYTHON_HOST_PLATFORM"] = name.replace("universal2", platform.machine())
        os.environ["ARCHFLAGS"] = f"-arch {name.rpartition('-')[2]}"
    return name


SYSTEM, *_, MACHINE = host_platform().split("-")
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
TARGETS = [target for target in TABLE["TARGETS"] if target.is_built_for(MACHINE)]
# `make` builds for one machine, and so leaves out what its CPU is known to lack.
if os.environ.get("FASTNORM_THIS_CPU"):
    from numpy._core._multiarray_umath import __cpu_features__ as found

    TARGETS = [target for target in TARGETS if all(found.get(name.upper(), True) for name in target.features)]

# The kernels promise exact bits, so the compiler may not fuse a multiply with an add.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-tree-vectorize", "-fno-wrapv"]
FLAGS += ["-fno-strict-aliasing", "-Wno-psabi", "-Wno-unused-function", "-Wno-attributes"]
# On Arm, GCC would hoist a microkernel's loads and then spill its sums. Clang has no such pass.
FLAGS += ["-fno-schedule-insns", "-Wno-ignored-optimization-argument"]
# A macro whose header is missing would otherwise build, and fail at import as an undefined symbol.
FLAGS += ["-Werror=implicit-function-declaration"]
# For x86 CPUs before AVX2. These take a fifth off the compiler's time, and cost the kernels 2% on average.
# With AVX2, the same flags make some kernels twice as slow.
OLD_X86_FLAGS = ["-O2", "-fpeel-loops", "-funswitch-loops"]
OLD_X86_FLAGS += ["-fno-schedule-insns2", "-fno-tree-vrp", "-fno-gcse"]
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


def variants(module: str) -> Iterator[Extension]:
    """Yield a build for each dtype and target. Its source is a stub that includes the module's C, renamed."""
    for dtype, target in product(KERNEL_MODULES[module], TARGETS):
        name = target.variant(module, dtype)
        if module not in target.modules or not WANTED_VARIANTS.search(name):
            continue
        stem = name.rpartition(".")[2]
        stub = GENERATED / f"{stem}.c"
        if not stub.exists():
            GENERATED.mkdir(parents=True, exist_ok=True)
            stub.write_text(
                f'#define PyInit_{module} PyInit_{stem}\n#include "fastnorm/{module}.c"\n', "utf-8"
            )
        is_old_x86 = MACHINE in ("x86_64", "amd64") and not target.features
        flags = [*(OLD_X86_FLAGS if is_old_x86 else target.flags), f"-DFN_{dtype.upper()}"]
        if MACHINE == "arm64" and target.extends:
            # macOS has Clang, which would not unroll a block of byte products, and so would spill its sums.
            flags += ["-mllvm", "-unroll-threshold=1500"]
        variant = extension(name, stub, flags, [GENERATED / f"fastnorm/{module}.c"])
        variant.optional = target.extends is not None
        yield variant


def support(module: str) -> Extension:
    flags = ["-O1"] if module in OBJECT_MODULES else []
    return extension(f"fastnorm.{module.replace('/', '.')}", GENERATED / f"fastnorm/{module}.c", flags, [])


# What is built from each .pyx file. The short builds come last, so that no core waits long at the end.
BUILDS = {module: list(variants(module)) for module in KERNEL_MODULES}
BUILDS |= {module: [support(module)] for module in OBJECT_MODULES + SUPPORT_MODULES}


def translate(module: str) -> None:
    # Cython misses ``from package cimport module`` as a dependency, so sources name modules in full.
    cythonize(
        f"fastnorm/{module}.pyx",
        build_dir=str(GENERATED),
        include_path=[".", str(SIGNATURES)],
        compiler_directives=DIRECTIVES,
        quiet=True,
    )


class BuildKernels(build_ext):
    def use_zig(self) -> None:
        """Windows has no compiler of its own, and Microsoft's lacks vector types. Zig's wheel has Clang."""
        from distutils.unixccompiler import UnixCCompiler

        zig = Path(find_spec("ziglang").origin).with_name("zig")
        machine = {"amd64": "x86_64", "arm64": "aarch64"}[MACHINE]
        command = [str(zig), "cc", "-target", f"{machine}-windows-gnu"]
        usual, self.compiler = self.compiler, UnixCCompiler()
        # Without optimization, Zig would turn on a sanitizer.
        compiler = [*command, "-DMS_WIN64", "-DNDEBUG", "-fno-sanitize=undefined"]
        compiler += shlex.split(os.environ.get("CFLAGS", ""))
        self.compiler.set_executables(compiler_so=compiler, linker_so=[*command, "-shared", "-O2", "-s"])
        for setting in "include_dirs", "library_dirs", "libraries", "macros":
            setattr(self.compiler, setting, getattr(usual, setting))
        for module in self.extensions:
            # The import library would otherwise lie beside the module, and end up in the wheel.
            module.extra_link_args.append(f"-Wl,--out-implib,{self.build_temp}/{module.name}.lib")

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text("#include <omp.h>\nint main(void) { return !omp_get_max_threads(); }\n", "utf-8")
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=["-fopenmp"])
            except (CompileError, LinkError):
                return False
        return True

    def build_extensions(self) -> None:
        if SYSTEM == "win":
            self.use_zig()
        # On macOS and Windows, a second OpenMP runtime beside PyTorch's can end the process.
        if SYSTEM not in ("macosx", "win") and self.has_openmp():
            (team,) = BUILDS["_native/runtime/_team"]
            team.extra_compile_args.append("-fopenmp")
            team.extra_link_args.append("-fopenmp")
        runpy.run_path("tools/write_signatures.py")["write_pxd_files"](SIGNATURES)
        self.finished = count(1)
        pool, builds = ThreadPoolExecutor(min(os.cpu_count() or 1, 16)), []
        try:
            # Cython translates each file while the C compiler works on the ones before.
            for source, modules in BUILDS.items():
                if modules:
                    translate(source)
                builds += [pool.submit(self.build_if_possible, module) for module in modules]
            for build in builds:
                build.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def build_if_possible(self, module: Extension) -> None:
        try:
            self.build_extension(module)
        except CompileError:
            if not module.optional:
                raise
        # tools/install.py reads this line.
        self.announce(
            f"fastnorm: built {next(self.finished)} of {len(self.extensions)} modules", logging.INFO
        )


setup(ext_modules=list(chain(*BUILDS.values())), cmdclass={"build_ext": BuildKernels})
