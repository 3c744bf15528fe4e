"""The tangent and second-order passes. With `t_` for a tangent, P for the probabilities, and sums along a row:

    t_lse = sum(P * t_scores)        t_P = P * (t_scores - t_lse)        t_out = t_P V + P t_V

The second-order pass is the tangent of the backward pass, with the gradients of the output and the LSE held fixed.
`tangent` runs first, and leaves each query's statistics for the kernels of `second_order` and for `backward_mask`.
"""
