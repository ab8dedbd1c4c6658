"""Static analysis of a formula's factors: which names they reference, and how each is used."""

import ast
import copy
import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from formulaic.parser.types import Factor
from formulaic.utils.code import sanitize_variable_names

# A factor that calls one of these handles missing inputs itself, so they do not drop the row.
FILLS_MISSING = frozenset({"fillna", "nan_to_num", "isna", "isnan", "isnull", "notna", "notnull"})
READS_NEIGHBOURS = frozenset({"lag", "shift", "ffill", "bfill", "interpolate"})

_LOGICAL_OPERATORS = ast.Invert, ast.BitAnd, ast.BitOr, ast.BitXor
OWN_SCOPE = ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


@dataclasses.dataclass
class Usage:
    """The ways in which a set of factors uses one name."""

    value: bool = False  # It is used other than as a callee.
    is_whole_factor: bool = False  # It is a whole factor, so its dtype decides how it is encoded.
    code: bool = False  # It is a value in Python code.
    arithmetic: bool = False
    measured: bool = False  # Its magnitude may matter, so it is not only a label.
    logical: bool = False  # It is in code that has ~, &, |, True or False.
    category: bool = False  # It is inside C(...).
    required: bool = False  # A row where it is missing is dropped.


def parse_factor(factor: Factor) -> ast.expr:
    """Return the syntax tree of `factor`, with each column as an `ast.Name`, quoted or not."""
    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        return make_variable(factor.expr)
    aliases: dict[str, str] = {}
    tree = ast.parse(sanitize_variable_names(factor.expr, {}, aliases), mode="eval").body

    def unquote_names(node: ast.expr) -> ast.expr:
        match node:
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                return make_variable(name, ast.unparse(node))
            case ast.Name(id=alias) if alias in aliases:
                return make_variable(aliases[alias], to_identifier(aliases[alias]))
        return map_children(node, unquote_names)

    return unquote_names(tree)


def to_identifier(name: str) -> str:
    """Return the identifier that formulaic substitutes for `name` in backticks."""
    return "_" * name[:1].isdigit() + re.sub(r"\W", "_", name)


def make_variable(name: str, spelling: str | None = None) -> ast.Name:
    node = ast.Name(name, ast.Load())
    vars(node)["spelling"] = spelling or name
    return node


def format_code(node: ast.expr) -> str:
    """Unparse `node` as formulaic does. The text is the key of the node's fitted state."""
    node = copy.deepcopy(node)
    for part in ast.walk(node):
        if isinstance(part, ast.Name):
            part.id = vars(part).get("spelling", part.id)
    return ast.unparse(node)


def map_children(node: ast.expr, transform: Callable[[ast.expr], ast.expr]) -> ast.expr:
    """Return a copy of `node` with `transform` applied to its direct subexpressions."""

    def transform_field(value: object) -> object:
        if isinstance(value, list):
            return [*map(transform_field, value)]
        if isinstance(value, ast.expr):
            return transform(value)
        return copy_node(value) if isinstance(value, ast.AST) else value

    def copy_node(original: ast.AST) -> ast.AST:
        copied = copy.copy(original)
        for field, value in ast.iter_fields(original):
            setattr(copied, field, transform_field(value))
        return copied

    return copy_node(node)  # type: ignore[return-value]


def find_names(node: ast.AST) -> list[str]:
    """Return the names in `node` in order, except those bound by a lambda or a comprehension."""
    nodes = list(ast.walk(node))
    names = [part for part in nodes if isinstance(part, ast.Name)]
    bound_names = {part.arg for part in nodes if isinstance(part, ast.arg)}
    bound_names |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return list(dict.fromkeys(name.id for name in names if name.id not in bound_names))


def get_callee_name(node: ast.AST) -> str:
    """Return the unqualified name of the callee if `node` is a call, and otherwise `""`."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", getattr(function, "attr", ""))


def find_callee_names(node: ast.AST) -> set[str]:
    return set(map(get_callee_name, ast.walk(node)))


def collect_usages(trees: Iterable[ast.expr]) -> dict[str, Usage]:
    usages: dict[str, Usage] = defaultdict(Usage)
    for tree in trees:
        _add_usages(tree, usages)
    return dict(usages)


def _add_usages(tree: ast.expr, usages: dict[str, Usage]) -> None:
    nodes, calls, free_names = list(ast.walk(tree)), find_callee_names(tree), find_names(tree)
    functions = [node.func for node in nodes if isinstance(node, ast.Call)]
    operations = (node for node in nodes if isinstance(node, ast.BinOp))
    operands = [side for node in operations for side in (node.left, node.right)]
    labels = [part for node in nodes for part in _get_label_operands(node)]
    logical = any(
        isinstance(node, _LOGICAL_OPERATORS)
        or (isinstance(node, ast.Constant) and type(node.value) is bool)
        for node in nodes
    )
    for node in nodes:
        if not isinstance(node, ast.Name) or node.id not in free_names:
            continue
        usage = usages[node.id]
        if node not in functions:
            usage.value = True
            usage.is_whole_factor |= node is tree
            usage.code |= node is not tree
            usage.arithmetic |= node in operands and "C" not in calls
            usage.measured |= node not in labels
            usage.logical |= logical
            usage.category |= "C" in calls
            usage.required |= not calls & (FILLS_MISSING | READS_NEIGHBOURS)


def _get_label_operands(node: ast.AST) -> list[ast.expr]:
    """Return the operands that `node` only compares, looks up or takes digits from."""
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
        return [node.left]
    if isinstance(node, ast.Call) and get_callee_name(node) in ("isin", "groupby", "hashed"):
        return [
            *node.args,
            *[getattr(node.func, "value", node)] * (get_callee_name(node) == "isin"),
        ]
    if isinstance(node, ast.Call) and get_callee_name(node) in ("astype", "map", "eq", "ne"):
        return [getattr(node.func, "value", node)]
    return []
