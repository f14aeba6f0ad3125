"""Trace one step of torch code and run it as fused kernels. The compiler has no knowledge of layers or costs.

tracing          runs the step once (with `scalars` and `storages`) and passes each ATen operation to
decompositions   which defines it in simpler ones, or to
operations       which lowers it (with `elementwise`) to nodes of a
graph            of matrix operations; `views` describes slices, transposes and image patches, and
                 `geometry` the convolutions that such views express.
rewriting        provides graph rewrites that a backend may apply, such as split-K.
fusion           partitions the graph into fusion groups: an anchor op, such as a matmul, and its epilogue.
kernel_spec      describes each fusion group as hashable values.
cpu/, gpu/       generate a program for their device. No other module depends on a device.
program          is their base class, with the host's part of a step.
verification     compares that program with the eager step before it is used.
torch_internals  holds every private name of torch that the compiler uses.
"""
