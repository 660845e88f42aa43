"""A pytest plugin that checks the annotations, and so the shapes, of every call in some packages.

jaxtyping has an import hook for this, but in 0.3.11 it does not run on Python 3.15.
"""

import ast
import re
import sys
from importlib.machinery import PathFinder, SourceFileLoader

from beartype import beartype
from jaxtyping import jaxtyped

PACKAGES = re.compile(
    r"interp\.(models|circuits|patching|features|adversarial|explanations|graphs)\b"
)
UNCHECKED = re.compile(r"\b(Module|ndarray|NamedInput|Self|PaddingTokenizer)\b")
"""Matches `Model`, `Inputs`, `Tokens` and `Positions`, which the package has to check by itself;
`Self`, which beartype cannot read in a lone method; and a tokenizer, whose ids come from
`__getattr__`, where `isinstance` does not look."""


def _with_beartype(function):
    """Tests pass wrong models and inputs on purpose, to see the package's own errors."""
    function.__annotations__ = {
        name: hint
        for name, hint in function.__annotations__.items()
        if not UNCHECKED.search(repr(getattr(hint, "__value__", hint)))
    }
    return beartype(function)


checked = jaxtyped(typechecker=_with_beartype)


class _DecoratingLoader(SourceFileLoader):
    def get_code(self, fullname):
        tree = ast.parse(self.get_source(fullname), self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                decorator = ast.copy_location(ast.Name("checked_in_tests"), node)
                # A function is checked under its other decorators, and a dataclass once it is one.
                place = 0 if isinstance(node, ast.ClassDef) else len(node.decorator_list)
                node.decorator_list.insert(place, decorator)
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module):
        module.checked_in_tests = checked
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if PACKAGES.match(name) else None
        if spec is not None:
            spec.loader = _DecoratingLoader(name, spec.origin)
        return spec


def pytest_configure():
    sys.meta_path.insert(0, _Finder)
