"""The CPU backend: a traced graph as SIMD kernels for the host.

    lowering  rewrites matmuls into the forms that the kernels support (`packing` handles bfloat16, and
              `convolution_lowering` applies `convolution_planning`'s choice among `convolution_algorithms`).
    memory    allocates aligned, padded matrices.
    planning  chooses each kernel's tile and whether it skips zeros; `partitioning` divides it among threads.
    kernels   holds those choices, from which
    codegen   emits LLVM IR (with epilogue, ir_builder, vector_math, sparsity and the convolutions' emitters), which
    jit       compiles and caches.
    threads   runs the kernels for many steps.
    program   owns the kernels and their memory.

The summation order is the same under every plan, so tiles, threads and zero skipping never change a result.
"""
