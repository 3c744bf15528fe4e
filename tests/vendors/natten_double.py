"""A double of NATTEN's compiled library, under its real Python code."""

import functools
import math
import sys

import torch

from tests.vendors.arithmetic import Kernel, check_operands, spans


def install(patch, capability):
    """Makes NATTEN take the CPU for a GPU of that capability. Returns a list that collects the kernels run."""
    import natten

    ran = []
    answers = {"HAS_LIBNATTEN": True, "is_cuda": lambda device: True, "get_device_cc": lambda device=None: capability}
    patch.setattr(natten, "HAS_LIBNATTEN", True)
    for module in [module for name, module in sys.modules.items() if name.startswith("natten.backends.configs")]:
        for name in answers.keys() & vars(module).keys():
            patch.setattr(module, name, answers[name])
    for family in ("", "hopper_", "blackwell_"):
        for name, kernel in (("forward", _fmha_forward), ("backward", _fmha_backward)):
            module = sys.modules[f"natten.backends.{family}fmha"]
            patch.setattr(module, f"{family}fmha_{name}", functools.partial(_logged, ran, f"{family}fmha", kernel))
        _install_fna(patch, ran, family)
    return ran


def _logged(ran, name, kernel, *args):
    ran.append(name)
    return kernel(name, *args)


def _fmha(name, query, key, value, is_causal, scale, rest, backward=False):
    check_operands(query, key, value, largest=2**16)
    q_offsets, kv_offsets = [x for x in rest if isinstance(x, torch.Tensor)] or (None, None)
    if q_offsets is None:
        sides = spans(query), spans(key)
    else:
        assert name != "hopper_fmha" or (kv_offsets.diff() > 0).all(), "it would hang"
        has_keys_alone = (q_offsets.diff() == 0) & (kv_offsets.diff() > 0)
        assert not (name == "fmha" and backward and has_keys_alone.any()), "it would divide by zero"
        # A negative length gives an empty slice.
        sides = [[(0, span) for span in spans(x[0], offsets)] for x, offsets in ((query, q_offsets), (key, kv_offsets))]
    return Kernel(*sides, scale, None, 0 if is_causal else None, False, empty_lse=math.nan, empty_out=math.nan)


def _fmha_forward(name, query, key, value, is_causal, scale, *rest):
    out, lse = _fmha(name, query, key, value, is_causal, scale, rest).forward(query, key, value)
    return out.to(query.dtype), lse  # float8 too


def _fmha_backward(name, query, key, value, out, grad_out, lse, is_causal, scale, *rest):
    assert lse.shape == out.shape[:-1]
    kernel = _fmha(name, query, key, value, is_causal, scale, rest, backward=True)
    return kernel.backward(query, key, value, out, lse, grad_out)


def _install_fna(patch, ran, family):
    """Its autograd functions hold the ops in closures."""
    module = sys.modules[f"natten.backends.{family}fna"]
    for axes in (1, 2, 3):
        for name, kernel in (("forward", _fna_forward), ("backward", _fna_backward)):
            patch.setattr(module, f"{family}na{axes}d_{name}", functools.partial(_logged, ran, f"{family}fna", kernel))
    make = getattr(module, f"make_cutlass_{family}fna_autograd_fn")
    patch.setattr(module, f"Cutlass{family.strip('_').title()}FNAAutogradFns", {axes: make(axes) for axes in (1, 2, 3)})


def _fna(name, tensors, roles, window, stride, dilation, is_causal, scale, *shapes):
    """The kernel, the tensors as [batch, tokens, heads, dim], and a function that takes a result back."""
    from natten.token_permute import token_permute_operation, token_unpermute_operation

    tiles = dict(zip("qk", shapes[3:5], strict=False))  # the Hopper and Blackwell kernels take tokens in tile order
    grid = tensors[0].shape[1:-2] if name == "fna" else shapes[2]
    if name != "fna":
        tensors = [token_unpermute_operation(x, grid, tiles[r], dilation) for x, r in zip(tensors, roles, strict=True)]

    def restore(tensor, role):
        tensor = tensor.unflatten(1, grid)
        return tensor if name == "fna" else token_permute_operation(tensor, tiles[role], dilation)[0]

    seen = functools.reduce(torch.kron, map(_seen_along, grid, window, stride, dilation, is_causal)).bool()
    flat = [x.flatten(1, -3) for x in tensors]
    return Kernel(spans(flat[0]), spans(flat[1]), scale, visible=lambda _: seen), flat, restore


def _seen_along(length, window, stride, dilation, is_causal):
    seen = torch.zeros(length, length)
    for index in range(length):
        line, place = range(index % dilation, length, dilation), index // dilation
        leader = min(place - place % stride + (stride - 1 if is_causal else stride // 2), len(line) - 1)
        first = max(leader - window + 1 if is_causal else min(leader - window // 2, len(line) - window), 0)
        seen[index, list(line[first : place + 1 if is_causal else first + window])] = 1
    return seen


def _fna_forward(name, query, key, value, *options):
    kernel, operands, restore = _fna(name, (query, key, value), "qkk", *options)
    out, lse = kernel.forward(*operands)
    return restore(out.to(query.dtype), "q"), restore(lse[..., None], "q")[..., 0]


def _fna_backward(name, query, key, value, out, grad_out, lse, *options):
    kernel, operands, restore = _fna(name, (query, key, value, out, lse[..., None], grad_out), "qkkqqq", *options)
    operands[4] = operands[4][..., 0]
    return [restore(grad, role) for grad, role in zip(kernel.backward(*operands), "qkk", strict=True)]
