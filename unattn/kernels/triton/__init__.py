"""Our Triton kernels.

On the host, `passes` launches what `loader` compiles for a `variant` with a size from `tiles`; `arguments` is what
crosses to the device. There, `forward` and the three `backward_*` kernels share `sequences`, `rows`, `scores` and
`dropout`.
"""
