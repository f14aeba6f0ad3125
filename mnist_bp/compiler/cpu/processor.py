"""The host CPU's instruction set and the throughput of its cores."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from mnist_bp.errors import InputError

#: For each narrower vector width in bits, the prefixes of the x86 features to disable.
_DISABLED_FEATURES = {
    "256": ("avx512", "avx10", "evex"),
    "128": ("avx", "evex", "fma", "f16c", "vaes", "vpclmul", "sha512", "sm"),
}
MISPREDICTION_CYCLES = 20  # the branch at the end of an index list is mispredicted


@dataclass(frozen=True)
class CoreModel:
    """The throughput of a typical recent core of one CPU family."""

    fma_per_cycle: int  # vector instructions
    loads_per_cycle: int
    l1_bytes: int  # slightly below the L1 data cache size, which also holds the stack and the outputs
    l2_bytes_per_cycle: int = 30
    fma_latency: int = 4  # cycles between dependent FMAs

    def estimate_k_step_cycles(self, fma_count: float, load_count: float, l2_cycles: float = 0) -> float:
        """Return the cycles in which a tile adds one term to each of its accumulators."""
        return combine_limits(
            (fma_count / self.fma_per_cycle, load_count / self.loads_per_cycle, l2_cycles, self.fma_latency)
        )


X86 = CoreModel(fma_per_cycle=2, loads_per_cycle=2, l1_bytes=30_000, l2_bytes_per_cycle=25)
X86_AVX512 = CoreModel(fma_per_cycle=2, loads_per_cycle=2, l1_bytes=46_000)
ARM = CoreModel(fma_per_cycle=2, loads_per_cycle=2, l1_bytes=62_000)
WIDE_ARM = CoreModel(fma_per_cycle=4, loads_per_cycle=3, l1_bytes=62_000)
APPLE = CoreModel(fma_per_cycle=4, loads_per_cycle=3, l1_bytes=125_000)
_WIDE_ARM_NAMES = ("cortex-x", "neoverse-v", "oryon")


@dataclass(frozen=True)
class VectorUnit:
    core: CoreModel
    lanes: int  # float32 values per vector
    registers: int

    def fits_registers(self, tile_rows: int, tile_vectors: int) -> bool:
        return tile_rows * tile_vectors + min(tile_rows, tile_vectors) + 1 <= self.registers


#: A choice of algorithm changes the rounding, so on every CPU it is made for this unit.
AVX2 = VectorUnit(X86, lanes=8, registers=16)


@dataclass(frozen=True)
class Host(VectorUnit):
    triple: str
    cpu: str
    features: str
    bf16: bool
    check_bounds: bool

    @property
    def is_x86(self) -> bool:
        return self.core in (X86, X86_AVX512)

    @property
    def target(self) -> str:
        """LLVM's target CPU. With 4 lanes, the oldest CPU of the family has every instruction that the kernels use.

        LLVM's models of later CPUs make large tiles spill, and that of the Snapdragon X aborts the process.
        """
        if self.lanes > 4:
            return self.cpu
        return "x86-64" if self.is_x86 else "apple-a7"


@cache
def get_host() -> Host:
    """For tests, MNIST_BP_VECTOR_BITS=256 or 128 emulates an older CPU; MNIST_BP_CHECK_BOUNDS=1 checks accesses."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    bits = os.environ.get("MNIST_BP_VECTOR_BITS", "512")
    if bits not in ("512", *_DISABLED_FEATURES):
        raise InputError(f"MNIST_BP_VECTOR_BITS must be 512, 256 or 128, not {bits!r}")
    triple, cpu, features = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    core = _identify_core(triple, cpu)
    for feature in features if core == X86 else ():
        features[feature] &= not feature.startswith(_DISABLED_FEATURES.get(bits, ()))
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    registers = 16 if core == X86 and lanes < 16 else 32
    registers -= core == X86 and not features.get("fma")  # a separate multiply needs a scratch register
    core = X86_AVX512 if lanes == 16 else core
    bf16, check_bounds = features.get("avx512bf16", False), os.environ.get("MNIST_BP_CHECK_BOUNDS") == "1"
    return Host(core, lanes, registers, triple, cpu, features.flatten(), bf16, check_bounds)


def combine_limits(limits: tuple[float, ...]) -> float:
    """Return a loop iteration's cycles from those that each execution resource needs. They never overlap perfectly."""
    return max(limits) + 0.1 * sum(limits)


def _identify_core(triple: str, cpu: str) -> CoreModel:
    """PyTorch has wheels for x86-64 and 64-bit Arm. A Mac newer than LLVM is identified by its triple alone."""
    if triple.startswith("x86_64"):
        return X86
    if "apple" in triple + cpu:
        return APPLE
    return WIDE_ARM if cpu.startswith(_WIDE_ARM_NAMES) else ARM
