"""Writes docs/reference.md from the signatures and docstrings of the public names."""

import ast
import enum
import inspect
import pathlib
import re
import textwrap

import unattn
from unattn import integrations

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "reference.md"
_HEAD = """# Signatures

This page is generated from the docstrings. [What `attention` computes](api.md) defines the results exactly.
In shapes, `B` is the batch, `n` the number of sequences, `Sq` and `Skv` the query and key tokens,
`H` and `Hkv` the query and KV heads, and `D` and `Dv` the head dims of key and value.
"""
_FIRST = ("attention", "explain", "neighborhood_attention", "append_kv", "merge_attentions")
_METHODS = {
    "Backend": ("forward", "backward", "probe", "refusals", "drawback", "prepare"),
    "ContextParallel": ("shard", "unshard", "attention"),
    "Fp8": ("reset_parameters",),
}
_INTEGRATIONS = {
    "integrations.transformers.register": integrations.transformers.register,
    "integrations.diffusers.register": integrations.diffusers.register,
    "integrations.configure": integrations.configure,
}


def updated_page():
    sections = [_HEAD]
    for name in dict.fromkeys([*_FIRST, *unattn.__all__]):
        public = getattr(unattn, name)
        if not inspect.ismodule(public):
            sections.append(_section("##", name, public))
            sections += [_section("###", f"{name}.{each}", getattr(public, each)) for each in _METHODS.get(name, ())]
    sections += [_section("##", name, function) for name, function in _INTEGRATIONS.items()]
    return "\n".join(sections)


def _section(level, name, public):
    code = f"```text{signature}```\n\n" if (signature := _signature(name, public)) else ""
    return f"{level} {name}\n\n{code}{_markdown(inspect.getdoc(public))}\n"


def _signature(name, public):
    """As the source has it, since `inspect` prints annotations differently in each version of Python."""
    if isinstance(public, enum.EnumMeta):
        return "".join(f"\n{name}.{member.name}" for member in public) + "\n"
    function = vars(public).get("__init__") if inspect.isclass(public) else public
    if function is None:
        return ""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    node.args.args = [each for each in node.args.args if each.arg != "self"]
    arguments = re.sub(r"=(?=\S)", " = ", ast.unparse(node.args))
    if len(name + arguments) > 90:
        arguments = "\n" + "".join(f"    {each},\n" for each in re.split(r", (?=\w+:|\*)", arguments))
    return f"\n{name}({arguments})\n"


def _markdown(docstring):
    def bullets(match):
        entries = [" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n {4}(?=\S)", match[1])]
        return "".join(f"- `{names.replace(', ', '`, `')}`: {meaning}\n" for names, meaning in entries)

    text = re.sub(r"Args:\n((?: {4}.*\n)+)", bullets, f"{docstring}\n")
    return re.sub(
        r"Returns:\n((?: {4}.*\n)+)", lambda match: f"**Returns:** {' '.join(match[1].split())}", text
    ).strip()


if __name__ == "__main__":
    PAGE.write_text(updated_page())
