"""Shows how near the inner loops of a build for aarch64 come to their peak, in llvm-mca's models of Neoverse.

Usage: python tools/model_kernels.py [FOLDER]
FOLDER has the built kernel modules. It needs LLVM 19; on Debian that is the package llvm-19.

A loop's peak is the time of its multiplications alone. A model assumes that all data is in the first cache.
"""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

CORES = "n1", "n2", "v1", "v2"
ROUNDS = 200


class Kernel(NamedTuple):
    name: str
    module: str
    function: str
    multiplication: str


INTEGER_FUNCTIONS = {"quantized": "sum_exactly", "rotated": "multiply_block", "4-bit": "add_rows_from_panel"}
KERNELS = [Kernel("float32", "_products_baseline", "multiply_plain", "fmla")] + [
    Kernel(name, f"_integers_{target}", function, multiplication)
    for name, function in INTEGER_FUNCTIONS.items()
    for target, multiplication in (("dotprod", "sdot"), ("i8mm", "smmla"))
]


def output_of(*command: str, given: str | None = None) -> str:
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def instructions_of(module: Path, function: str) -> dict[int, str]:
    """Return a function's instructions by their addresses."""
    text = output_of("llvm-objdump-19", "--disassemble", "--no-show-raw-insn", "--mattr=+all", str(module))
    bodies = re.findall(rf"^\w+ <\w*_{function}(?:\.[\w.]+)?>:\n(.*?)\n$", text + "\n", re.M | re.S)
    lines = re.findall(r"^ *(\w+):\s+([^<\n]*)", "\n".join(bodies), re.M)
    return {int(address, 16): line.strip() for address, line in lines}


def branch_target(instruction: str) -> int | None:
    found = re.fullmatch(r"(?:b|b\.\w+|[ct]bn?z)\s.*0x(\w+)", instruction)
    return int(found[1], 16) if found else None


def inner_loop(code: dict[int, str], multiplication: str) -> list[str]:
    """Of the innermost loops that multiply, return the one that does so most."""
    products = [address for address, line in code.items() if line.startswith(multiplication)]
    spans = [
        range(target, at + 4) for at, line in code.items() if (target := branch_target(line)) is not None
    ]
    loops = {span: sum(address in span for address in products) for span in spans}
    loops = {span: count for span, count in loops.items() if count}
    innermost = [a for a in loops if not any(b != a and b[0] in a and b[-1] in a for b in loops)]
    best = max(innermost, key=lambda span: (loops[span], -len(span)))
    return [code[address] for address in best[::4]]


def report(loop: list[str], core: str) -> str:
    lines = [re.sub(r"0x\w+$", "loop", line) if branch_target(line) is not None else line for line in loop]
    options = (
        "-mtriple=aarch64",
        f"-mcpu=neoverse-{core}",
        f"-iterations={ROUNDS}",
        "-all-views=0",
        "-summary-view",
    )
    return output_of("llvm-mca-19", *options, given="\n".join(["loop:", *lines]))


def share_of_peak(loop: list[str], needed: tuple[str, ...], core: str) -> float:
    alone = [line for line in loop if line.startswith(needed)]
    (least,) = re.findall(r"Block RThroughput: +(\S+)", report(alone, core))
    (total,) = re.findall(r"Total Cycles: +(\S+)", report(loop, core))
    return float(least) * ROUNDS / float(total)


def main(folder: Path) -> None:
    print(f"{'':18}" + "".join(f"{core.upper():>6}" for core in CORES))
    for name, module, function, multiplication in KERNELS:
        (path,) = folder.glob(f"{module}_float32*aarch64*")
        loop = inner_loop(instructions_of(path, function), multiplication)
        shares = [
            ""
            if (core, multiplication) == ("n1", "smmla")
            else f"{share_of_peak(loop, (multiplication,), core):.0%}"
            for core in CORES
        ]
        print(f"{name + ', ' + multiplication:18}" + "".join(f"{share:>6}" for share in shares))


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "fastnorm/_variants"))
