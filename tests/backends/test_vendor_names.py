"""Each name and keyword of a stand-in exists in its vendor's source, which is parsed, not run.

The adapters pass their tests over the stand-ins, so they use no other names. Sources are installed
packages, and those in the folders that MLSERVER_LLM_TEST_SOURCES lists.
"""

import ast
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.stand_ins import FOLDER

PACKAGES = {
    "vllm": "vllm",
    "deepspeed": "deepspeed",
    "tensorrt_llm": "tensorrt_llm",
    "neuronx": "transformers_neuronx",
    "nxd": "neuronx_distributed_inference",
    "rbln": "optimum/rbln",
}
ROOTS = [
    *filter(None, os.environ.get("MLSERVER_LLM_TEST_SOURCES", "").split(os.pathsep)),
    *sys.path,
]


class Source:
    def __init__(self, package):
        self._texts = {path: path.read_text() for path in package.rglob("*.py")}

    def definitions(self, name):
        pattern = re.compile(rf"^(class|def) {name}\b", re.MULTILINE)
        for text in filter(pattern.search, self._texts.values()):
            yield from (node for node in ast.parse(text).body if getattr(node, "name", "") == name)

    def lineage(self, names):
        """These classes, and all that they inherit from."""
        names, classes = list(names), []
        for name in names:
            for node in self.definitions(name):
                classes.append(node)
                bases = (ast.unparse(base).split(".")[-1] for base in getattr(node, "bases", ()))
                names += [base for base in bases if base not in names and base.isidentifier()]
        return classes


def bound(nodes):
    """What these statements define, import, assign, or list by name as a lazy import does."""
    names = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        match node:
            case ast.alias():
                names.add(node.asname or node.name)
            case ast.Name(ctx=ast.Store()):
                names.add(node.id)
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                names.add(node.attr)
            case ast.arg():
                names.add(node.arg)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.Constant(value=str()):
                names.add(node.value)
    return names


def public(names):
    return {name for name in names if not re.match("_[a-zA-Z]|self$|cls$", name)}


def functions(nodes):
    return [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]


def parameters(function):
    return public(one.arg for one in (*function.args.args, *function.args.kwonlyargs))


def members(node):
    stored = (
        n for n in ast.walk(node) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)
    )
    own = [n.attr for n in stored if ast.unparse(n.value) == "self"]
    return public([*own, *declared(node.body)])


def declared(body):
    for statement in body:
        if hasattr(statement, "name"):
            yield statement.name
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = getattr(statement, "targets", None) or [statement.target]
            names = (n for target in targets for n in ast.walk(target) if isinstance(n, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def missing_parameters(ours, theirs, beyond):
    """`beyond` has the names that may reach the vendor through `**kwargs`."""
    taken = {name for function in theirs for name in parameters(function)}
    return parameters(ours) - taken - (beyond if any(f.args.kwarg for f in theirs) else set())


def missing_from_class(ours, source):
    forwards = [s.value for s in ours.body if "_forwards_to" in declared([s])]
    theirs = source.lineage([ours.name, *(ast.literal_eval(forwards[0]) if forwards else ())])
    known = bound(theirs)
    missing = members(ours) - known - {"__init__", "__post_init__", "model_fields"}
    for method in functions(ours.body):
        if method.name in members(ours) - missing:
            same = [f for node in theirs for f in functions(node.body) if f.name == method.name]
            missing |= {f"{method.name}({p})" for p in missing_parameters(method, same, known)}
    return {f"{ours.name}.{name}" for name in missing} if theirs else {ours.name}


def missing_names(stand_in, package):
    source, missing, used = Source(package), set(), set(used_by_adapters(package.name))
    for path in stand_in.rglob("*.py"):
        module = package / path.relative_to(stand_in).with_suffix("")
        files = [module.with_suffix(".py"), module / "__init__.py"]
        if not (found := [file for file in files if file.exists()]):
            missing.add(str(path.relative_to(stand_in)))
            continue
        body, offered = ast.parse(path.read_text()).body, bound([ast.parse(found[0].read_text())])
        classes = [node for node in body if isinstance(node, ast.ClassDef)]
        # A class that no adapter imports may live anywhere in the vendor's package.
        placed = public(declared(body)) - ({node.name for node in classes} - used)
        if "*" in offered:
            offered |= {name for name in placed if any(source.definitions(name))}
        missing |= placed - offered - {"__all__"}
        missing |= {name for node in classes for name in missing_from_class(node, source)}
        for function in functions(body):
            if public([function.name]):
                theirs = functions(source.definitions(function.name))
                missing |= {
                    f"{function.name}({p})" for p in missing_parameters(function, theirs, set())
                }
    return missing


def used_by_adapters(package):
    """The names that they import from the package, and all that they reach with a dot."""
    for path in (Path(__file__).parents[2] / "mlserver_llm/backends").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and package in node.module.split("."):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.Attribute):
                yield node.attr


@pytest.mark.parametrize("vendor", PACKAGES)
def test_the_stand_in_has_only_names_that_the_vendor_has(vendor):
    folders = (Path(root, PACKAGES[vendor]) for root in ROOTS)
    if not (sources := [folder for folder in folders if (folder / "__init__.py").exists()]):
        pytest.skip(f"MLSERVER_LLM_TEST_SOURCES has no {PACKAGES[vendor]}")
    missing = {one: missing_names(FOLDER / vendor / PACKAGES[vendor], one) for one in sources}
    assert missing == {one: set() for one in sources}


def test_the_check_finds_a_wrong_name(tmp_path):
    code = "class LLM:\n  {0} = 1\n  def run(self, {1}): pass\ndef {2}(): pass"
    for name, words in {"ours": "abc", "theirs": "xyz"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(code.format(*words))
    assert missing_names(tmp_path / "ours", tmp_path / "theirs") == {"LLM.a", "LLM.run(b)", "c"}
