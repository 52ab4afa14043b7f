"""The tool of `task=calculator`."""

import ast
import operator
from fractions import Fraction

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_MAX_CHARS = 200


def calculator(expression: str) -> str:
    """Does arithmetic.

    Args:
        expression: Numbers with + - * /.
    """
    text = str(expression).strip()
    if len(text) > _MAX_CHARS:
        raise ValueError(f"the expression has over {_MAX_CHARS} characters")
    try:
        value = _value(ast.parse(text, mode="eval").body)
    except SyntaxError:
        raise ValueError("this is no arithmetic expression") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    return str(value.numerator if value.denominator == 1 else float(value))


def _value(node: ast.expr) -> Fraction:
    """The model wrote the expression, so it is read and never run."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    raise ValueError("use only numbers, brackets and + - * /")
