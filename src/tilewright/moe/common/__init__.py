"""The kernels around the two products, which every GPU backend shares."""
