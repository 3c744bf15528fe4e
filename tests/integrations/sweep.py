"""Runs every architecture of transformers on "unattn", tiny and with random weights, and compares it with eager.

A check counts only if the model can run it on eager or sdpa attention. Exits with 1 if a result is wrong without a
warning, or a model fails with anything but UnsupportedError.
"""

import argparse
import collections
import contextlib
import copy
import gc
import importlib
import io
import pickle
import sys
import warnings
from unittest import mock

import huggingface_hub
import torch
import transformers

import unattn
from tests.integrations import architectures
from tests.integrations.architectures import build, possible_inputs

BATCH, LENGTH = 2, 12
DOCUMENTS = [[7, 5], [3, 9]]  # longer than a window, and no whole number of chunks
OUTCOMES = ["FAILED", "WRONG", "refused", "warned", "right", "not run", "no attention"]  # the worst first


class Subject:
    """One model on eager attention, with inputs that it runs."""

    def __init__(self, eager, inputs):
        self.eager, self.inputs = eager, inputs
        self.tokens = "decoder_input_ids" if "decoder_input_ids" in (inputs or ()) else "input_ids"
        self.prefix = self.tokens.removesuffix("input_ids")

    def on(self, implementation):
        return build(type(self.eager), self.eager.config, implementation, like=self.eager)

    def padded(self, side):
        keep = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 5]])).long()
        keep = keep if side == "right" else keep.flip(1)
        names = [name for name in self.inputs if name.endswith("input_ids")]
        return self.inputs | {name.replace("input_ids", "attention_mask"): keep for name in names}, keep.bool()


def first_output(result):
    if isinstance(result, torch.Tensor):
        return result
    values = result.values() if isinstance(result, dict) else result
    return next(first_output(x) for x in values if x is not None and getattr(x, "ndim", 1) and is_float(x))


def is_float(x):
    return x.is_floating_point() if isinstance(x, torch.Tensor) else isinstance(x, dict | tuple | list)


def run(model, inputs, keep=None):
    torch.manual_seed(3)  # some models draw noise
    out = first_output(model(**inputs))
    return out[keep] if keep is not None and out.shape[:2] == keep.shape else out


def plain(subject, model):
    return run(model, subject.inputs)


def padded(side):
    return lambda subject, model: run(model, *subject.padded(side))


def generate(cache):
    def check(subject, model):
        inputs = subject.padded("left")[0] if subject.tokens == "input_ids" else subject.inputs
        torch.manual_seed(3)
        result = model.generate(
            **inputs, cache_implementation=cache, max_new_tokens=3, min_new_tokens=3, do_sample=False, num_beams=1,
            output_logits=True, return_dict_in_generate=True, disable_compile=True,
        )  # fmt: skip
        return torch.stack(result.logits)

    return check


def packed(mask=None, has_offsets=False, **extra):
    """On unattn the documents share rows. On a reference each runs alone."""

    def check(subject, model):
        name, ids = f"{subject.prefix}position_ids", subject.inputs[subject.tokens]
        if subject.prefix and (has_offsets or not architectures.takes(model, name)):
            raise LookupError("the decoder cannot be told of documents")
        if run(subject.eager, subject.inputs).shape[:2] != ids.shape:
            raise LookupError("the model gives no result for each token")
        positions = torch.stack([torch.cat([torch.arange(2, 2 + n) for n in row]) for row in DOCUMENTS])
        keep = torch.ones_like(ids, dtype=torch.bool)
        keep[1, -2:] = mask != "padded"
        inputs = subject.inputs | {name: positions * keep} | extra
        if mask:
            inputs |= {"attention_mask": torch.ones_like(inputs["input_ids"])} if "input_ids" in inputs else {}
            inputs[f"{subject.prefix}attention_mask"] = keep.long()
        if has_offsets:
            offsets = torch.tensor([0, *DOCUMENTS[0], *DOCUMENTS[1]]).cumsum(0).int()
            inputs |= dict(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=LENGTH, max_length_k=LENGTH)
        together = run(model, inputs, keep)  # a reference must at least take the call
        if model.config._attn_implementation == "unattn":
            return together
        results = []
        for row, lengths in enumerate(DOCUMENTS):
            rest = {key: x[row : row + 1] for key, x in subject.inputs.items()}
            for part, places, kept in zip(*(x[row].split(lengths) for x in (ids, positions, keep)), strict=True):
                alone = {subject.tokens: part[None, kept], name: places[None, kept]}
                alone[f"{subject.prefix}attention_mask"] = torch.ones_like(alone[name])
                results.append(run(model, rest | alone)[0])
        return torch.cat(results)

    return check


def checkpointed(subject, model):
    """Against unattn without checkpointing, since some random models magnify any rounding in their gradients."""
    inputs, keep = subject.padded("right")

    def gradients(implementation, is_on):
        model = subject.on(implementation)
        if is_on:
            model.gradient_checkpointing_enable()
        for module in model.modules():  # only what checkpoints, or dropout would be on
            module.training = isinstance(module, transformers.modeling_layers.GradientCheckpointingLayer)
        with torch.enable_grad():
            run(model, inputs | {"use_cache": False}, keep).sin().sum().backward()
        return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])

    result = gradients(name := model.config._attn_implementation, is_on=True)
    return result if name == "unattn" else gradients("unattn", is_on=False)


def copied(subject, model):
    model = subject.on(model.config._attn_implementation)  # `generate` may have left hooks that cannot be pickled
    return run(pickle.loads(pickle.dumps(copy.deepcopy(model))), *subject.padded("right"))


def switched(subject, model):
    model, name = copy.deepcopy(model), model.config._attn_implementation
    model.set_attn_implementation("eager")
    away = run(model, *subject.padded("right"))
    model.set_attn_implementation(name)
    return torch.stack([away, run(model, *subject.padded("right"))])


class Positional(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return first_output(self.model(**dict(zip(self.names, tensors, strict=True))))


def recorded(record):
    """Records on right padding, and runs on left padding."""

    def check(subject, model):
        (example, _), (inputs, keep) = subject.padded("right"), subject.padded("left")
        if architectures.takes(model, name := f"{subject.prefix}position_ids") and subject.tokens in inputs:
            example, inputs = ({name: torch.arange(LENGTH).repeat(BATCH, 1)} | each for each in (example, inputs))
        program = record(Positional(model, list(example)), tuple(example.values()))
        return run(lambda **inputs: program(*inputs.values()), inputs, keep)

    return check


def compiled(module, example):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend="eager")


CHECKS = {
    "plain": plain,
    "right padding": padded("right"),
    "left padding": padded("left"),
    "packed": packed(),
    "packed, no cache": packed(use_cache=False),
    "packed, mask of ones": packed(mask="ones"),
    "packed and padded": packed(mask="padded"),
    "packed with offsets": packed(has_offsets=True),
    "generate": generate(None),
    "static cache": generate("static"),
    "checkpointing": checkpointed,
    "deepcopy and pickle": copied,
    "switching": switched,
}
RECORDING = {
    "jit.trace": recorded(lambda module, example: torch.jit.trace(module, example, check_trace=False)),
    "export": recorded(lambda module, example: torch.export.export(module, example).module()),
    "compile": recorded(compiled),
}
if not hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript
    del RECORDING["jit.trace"]


def find_subject(model):
    for inputs in possible_inputs(model, BATCH, LENGTH):
        with contextlib.suppress(Exception):
            if run(model, inputs).isfinite().all():
                return Subject(model, inputs)
    raise LookupError("no inputs run on eager attention")


def find_subjects(model_class, configs):
    """The model, and those of its towers that its inputs do not reach. The model has no inputs if none would run."""
    errors, subjects = [], []
    for config in configs:
        try:
            model = build(model_class, config(), "eager")
            subjects = subjects or [Subject(model, None)]
            subjects = [find_subject(model)]
            break
        except Exception as error:
            errors.append(error)
    if not subjects:
        raise errors[0]
    whole, inputs = subjects[0].eager, subjects[0].inputs
    if inputs is None or all(name.endswith("input_ids") for name in inputs):
        parts = [x for x in whole.modules() if isinstance(x, transformers.PreTrainedModel)]
        for part in {id(x.config): x for x in reversed(parts)}.values():
            if part.config is not whole.config and not (inputs and architectures.takes(part, "input_ids")):
                with contextlib.suppress(Exception):
                    subjects.append(find_subject(build(type(part), part.config, "eager")))
    return subjects


def distance(actual, expected):
    if actual.shape != expected.shape:
        return float("inf")
    differences = torch.where(actual == expected, 0, actual - expected)  # logits may be -inf
    return (differences.norm() / expected.nan_to_num(0, 0, 0).norm()).nan_to_num(float("inf")).item()


def judge(check, subject, model, references):
    """An outcome and its details, or None if no reference can run the check."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            actual = check(subject, model)
        except Exception as error:
            actual = error
    said = [str(each.message) for each in caught if "unattn" in str(each.message) and each.category is UserWarning]
    distances = []
    # Eager comes first, but ignores is_causal where a model makes no mask. What sdpa cannot do, unattn need not.
    for reference in references[-1:] if isinstance(actual, Exception) else references:
        with contextlib.suppress(Exception):
            expected = check(subject, reference)
            if expected.isnan().any() or not expected.any():
                continue
            distances.append(float("inf") if isinstance(actual, Exception) else distance(actual, expected))
            if distances[-1] < 2e-4:
                if said:
                    return "warned", f"right, but: {said[0]}"
                return "right", "as sdpa, which differs from eager" if len(distances) > 1 else ""
    if not distances:
        return None
    if isinstance(actual, Exception):
        return blame(actual)
    return ("warned", said[0]) if said else ("WRONG", f"off by {min(distances):.1e}")


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def blame(error):
    return "refused" if isinstance(error, unattn.UnsupportedError) else "FAILED", describe(error)


@torch.no_grad()
def sweep(name, checks=CHECKS):
    """Maps each class and check that applies to an outcome and its details."""
    subjects, results = [], {}
    try:
        for head in architectures.heads(name):
            subjects += find_subjects(head, architectures.configs(name, is_decoder=bool(subjects)))
    except Exception as error:
        results[name, "build"] = "not run", describe(error)
    for subject in subjects:
        results |= {(type(subject.eager).__name__, title): x for title, x in examine(subject, checks).items()}
    return results


def examine(subject, checks):
    try:
        model = subject.on("unattn")
    except Exception as error:
        return {"build": blame(error)}
    if subject.inputs is None:
        return {"build": ("not run", "no inputs run on eager attention")}
    references = [subject.eager]
    with contextlib.suppress(ValueError, KeyError):
        references.append(subject.on("sdpa"))
    adapter = importlib.import_module("unattn.integrations.transformers.forward")
    with mock.patch.object(adapter, "attention", wraps=unattn.attention) as spy:
        outcome, details = judge(plain, subject, model, references) or ("FAILED", "and so does sdpa")
    if outcome in ("refused", "FAILED"):
        return {"plain": (outcome, details)}
    if outcome == "right" and not spy.called:
        return {"plain": ("no attention", "")}
    results = {title: judge(check, subject, model, references) for title, check in checks.items()}
    return {title: result for title, result in results.items() if result}


def worst(results):
    return min((outcome for outcome, _ in results.values()), key=OUTCOMES.index)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as llama; by default all")
    parser.add_argument("--record", action="store_true", help="also run jit.trace, export and compile, which is slow")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # a few default configs would fetch a backbone's
    unattn.integrations.transformers.register()
    totals = collections.defaultdict(collections.Counter)
    for name in arguments.names or architectures.names():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            results = sweep(name, CHECKS | RECORDING if arguments.record else CHECKS)
        torch.compiler.reset()
        gc.collect()  # models are held by cycles, and the largest take half a gigabyte
        totals["architectures"][worst(results)] += 1
        print(f"{name}: {worst(results)}", flush=True)
        findings = collections.defaultdict(list)
        for (model, title), (outcome, details) in results.items():
            totals[title][outcome] += 1
            if details:
                findings[outcome, model, details].append(title)
        for (outcome, model, details), titles in findings.items():
            print(f"    {outcome}: {model} ({'; '.join(titles)}) {details}", flush=True)
    for title, counts in totals.items():
        print(f"{title} ({counts.total()}):", ", ".join(f"{counts[each]} {each}" for each in OUTCOMES if counts[each]))
    sys.exit(bool(totals["architectures"]["FAILED"] or totals["architectures"]["WRONG"]))


if __name__ == "__main__":
    main()
