from dataclasses import replace

import pytest

from mnist_bp.compiler.cpu import planning, processor


@pytest.fixture
def emulate_cpu(monkeypatch):
    """Check bounds, with the host's vectors or those of `bits`. On AVX2, LLVM splits each vector of 512 bits in two."""
    host_class = processor.Host

    def emulate(bits=None):
        def create_host(*fields):
            host = host_class(*fields)
            is_widened = bits == 512 and host.lanes == 8
            return replace(host, core=processor.X86_AVX512, lanes=16, registers=32) if is_widened else host

        monkeypatch.setattr(processor, "Host", create_host)
        monkeypatch.setenv("MNIST_BP_VECTOR_BITS", str(bits or 512))
        monkeypatch.setenv("MNIST_BP_CHECK_BOUNDS", "1")
        processor.get_host.cache_clear()
        planning.choose_kernel.cache_clear()
        assert processor.get_host().lanes * 32 <= (bits or 512)

    yield emulate
    processor.get_host.cache_clear()
    planning.choose_kernel.cache_clear()
