"""Our Triton kernels.

On the host, `passes` launches what `loader` compiles for a `variant` with a size from `tiling`; `arguments` is what
crosses to the device. There, `forward` and the three `backward_*` kernels share `sequences`, `rows`, `scores` and
`dropout`.

`short` has the kernels for many short sequences, and `higher` those of the tangent and second-order passes. All
multiply through `products`, which splits float32 for the tensor cores.

`functions` prints a call's score and mask functions, which call `mod_operations` and `backward_captures`. Where a mask
may hide whole tiles, `skipping` launches the `finder`, whose `lists` the kernels then loop over.

`indexed` has the kernels for key_indices.

The kernels of `neighborhood` share `rows` and `scores` too. Their tiles are boxes, which `boxes` shapes on the host
and `windows` loops over and masks on the device.
"""
