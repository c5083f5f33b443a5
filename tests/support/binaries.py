"""Reads what a compiled kernel is made of: its instructions, loops, registers and shared memory."""

import collections
import importlib.metadata
import itertools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triton

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@?)(?:!?U?P\d\s+)?([A-Z][A-Z0-9_]*)([^;]*);")
TARGET = re.compile(r"0x[0-9a-f]+")
KIB = 1024
FP4_PRODUCTS = {
    "sm_100": "tcgen05.mma.*kind::mxf4",
    "sm_120": "mma.sync.*kind::mxf4",
    "gfx950": "v_mfma_scale_f32",
}
PRODUCTS = ("HMMA", "HGMMA", "UTCHMMA", "v_mfma")


@dataclass(frozen=True)
class Binary:
    name: str
    shared_bytes: int
    registers: int
    instructions: collections.Counter
    loops: list[collections.Counter]
    """The instructions between each backward branch and its target."""
    stale_descriptors: int
    """wgmmas whose descriptor register was last written in another arm of a branch."""
    assembly: str
    """PTX or AMDGCN."""


def disassembler(kernel):
    """The one that Triton 3.6 brings cannot read sm_103."""
    if kernel.metadata.target.arch != 103:
        return CUOBJDUMP
    files = importlib.metadata.files("nvidia-cuda-cuobjdump")
    return next(file.locate() for file in files if file.name == "cuobjdump")


def read_binary(kernel):
    if "cubin" not in kernel.asm:
        listing = kernel.asm["amdgcn"]
        registers = int(re.search(r"\.vgpr_count:\s+(\d+)", listing)[1])
        opcodes = collections.Counter(re.findall(r"^\s+([a-z]+_[a-z]+)", listing, re.MULTILINE))
        return Binary(kernel.name, kernel.metadata.shared, registers, opcodes, [], 0, listing)

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        listing = subprocess.check_output(
            [disassembler(kernel), "-res-usage", "-sass", cubin.name], text=True
        )
    code = [(int(at, 16), opcode, guard + rest) for at, guard, opcode, rest in INSTRUCTION.findall(listing)]
    branches = [
        (int(TARGET.search(rest)[0], 16), address) for address, opcode, rest in code if opcode == "BRA"
    ]
    # Slow paths lie past the last exit. Their way back is no loop.
    exits = [address for address, opcode, _ in code if opcode == "EXIT"]
    loops = [(start, end) for start, end in branches if start < end < max(exits)]

    def count(start, end):
        return collections.Counter(opcode for address, opcode, _ in code if start <= address <= end)

    registers = int(re.search(r"REG:(\d+)", listing)[1])
    whole = count(0, code[-1][0])
    details = [count(*loop) for loop in loops], count_stale_descriptors(code), kernel.asm["ptx"]
    return Binary(kernel.name, kernel.metadata.shared, registers, whole, *details)


def count_stale_descriptors(code):
    """ptxas 12.8 can compute a descriptor in one arm of a branch, and use it in both."""
    written, forks, stale = {}, {}, 0
    for (address, opcode, rest), (following, *_) in itertools.pairwise(code):
        if opcode == "BRA" and rest.startswith("@"):
            forks.setdefault(int(TARGET.search(rest)[0], 16), address)
        elif opcode == "BRA":  # an arm ends, and only what was last written before its fork holds in the next
            written = {register: at for register, at in written.items() if at < forks.get(following, 0)}
        elif used := re.search(r"gdesc\[UR(\d+)", rest):
            stale += int(used[1]) + 2 not in written
        elif target := re.match(r"@?\S* UR(\d+),", rest):
            written[int(target[1])] = address
    return stale


def main_loop(binary):
    """The innermost loop that has products."""
    return min((x for x in binary.loops if any(x[name] for name in PRODUCTS)), key=lambda x: x.total())


def spills(instructions):
    return instructions["LDL"] + instructions["STL"]
