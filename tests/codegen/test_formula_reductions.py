"""Reductions, norms and pairs of products in formulas."""

from typing import Any

import numpy as np
import pytest

from gemmery.codegen.formula import (
    Code,
    Formula,
    Input,
    Reducer,
    bind,
    emit,
    emit_norm_input,
    evaluate,
    free_names,
    reducers,
)
from gemmery.codegen.formula.functions import Array
from gemmery.codegen.spec.errors import GemmeryError

PAIR = {"acc0": False, "acc1": False}


def bound(text: str, integer: bool = False) -> Formula:
    operands = {name: Input(integer, "[m,n]") for name in free_names(text) if name != "acc"}
    return bind(text, {"acc": integer}, operands)


def results(text: str, acc: Array, **operands: Array) -> tuple[Array, ...]:
    formula = bound(text)
    return evaluate(formula, {"acc": acc, **{f"d{i}": operands[name] for i, name in enumerate(formula.names)}})


@pytest.mark.parametrize(
    ("canonical", "spelling"),
    [
        ("t0 = acc + d0; t0, row_sum(t0), col_max(t0)", "y = b + acc; s = row_sum(y); y, s, col_max(acc + b)"),
        ("t0 = row_min(acc); t0, t0", "row_min(acc), row_min(acc)"),
        ("row_reduce(acc, lambda p, q: max(p, q), -inf)", "row_reduce(acc, lambda q, p: max(q, p), -inf)"),
        ("col_reduce(acc * d0, lambda p, q: q, 0.0)", "col_reduce(p * acc, lambda p, acc: acc, 0)"),
        ("row_reduce(acc, lambda p, q: p * q * 2, 0.5)", "row_reduce(acc, lambda x, y: 2 * (y * x), 0.5)"),
        ("row_reduce(acc, lambda p, q: min(p + q, p + q), 0.0)", "row_reduce(acc, lambda a, b: min(a+b, b+a), 0)"),
        ("layernorm(acc, 1, 0, 1e-05)", "layernorm(acc)"),
        ("layernorm(acc, d0, 0, 1e-05)", "layernorm(acc, gamma)"),
        ("t0 = rmsnorm(acc, 1, 1e-05); relu(t0), t0", "relu(rmsnorm(acc)), rmsnorm(acc, 1)"),
    ],
)
def test_spellings_share_one_text(canonical: str, spelling: str) -> None:
    assert bound(spelling).text == bound(canonical).text == canonical


def test_operators_and_identities_tell_reductions_apart() -> None:
    formula = bound(", ".join(f"row_reduce(acc, lambda p, q: {rest})" for rest in ("p, 0", "q, 0", "q, 1")))
    assert [(r.combine.results, r.identity) for r in reducers(formula).values()] == [
        (("p",), "0.0f"),
        (("q",), "0.0f"),
        (("q",), "1.0f"),
    ]


def test_a_reduction_is_emitted_as_its_argument_and_a_reducer() -> None:
    formula = bound("acc, row_mean(acc), col_max(acc > 0), row_reduce(2, lambda a, b: abs(a) > b, 0)", integer=True)
    assert formula.result_axes == ("mn", "m", "n", "m")
    assert formula.integer_results == (True, False, False, False)
    assert (formula.norm, formula.functions) == (None, {"max", "abs"})
    assert emit(formula) == Code((), ("acc", "f32(acc)", "f32(acc > 0)", "2.0f"))
    assert reducers(formula) == {
        1: Reducer("0.0f", Code((), ("p + q",)), True),
        2: Reducer("bit_cast<f32>(0xff800000u)", Code((), ("math::max(p, q)",)), False),
        3: Reducer("0.0f", Code((), ("f32(math::abs(p) > q)",)), False),
    }


@pytest.mark.parametrize(
    ("text", "expression"),
    [
        ("layernorm(acc, g, b, 0.5)", "(f32(acc) - row_centre) * math::rsqrt(row_spread + 0.5f) * f32(d0) + f32(d1)"),
        ("layernorm(acc)", "(f32(acc) - row_centre) * math::rsqrt(row_spread + 1e-05f)"),
        ("rmsnorm(acc, 2)", "f32(acc) * math::rsqrt(row_spread + 1e-05f) * 2.0f"),
    ],
)
def test_a_norm_is_emitted_over_the_statistics_of_its_row(text: str, expression: str) -> None:
    formula = bound(text, integer=True)
    assert (formula.norm, formula.functions, formula.integer_results) == (text.split("(")[0], {"rsqrt"}, (False,))
    assert emit(formula) == Code((), (expression,))
    assert emit_norm_input(formula) == Code((), ("f32(acc)",))


def test_the_norm_input_has_only_the_statements_that_it_needs() -> None:
    formula = bound("g = exp(gamma); y = acc + 1; g, layernorm(y * y, g), layernorm(y * y, 2)")
    assert emit_norm_input(formula) == Code(("const f32 t0 = acc + 1.0f;",), ("t0 * t0",))
    assert str(emit(formula)).count("rsqrt") == 1


@pytest.mark.parametrize(("side", "axis"), [("row", -1), ("col", -2)])
@pytest.mark.parametrize("shape", [(1, 1), (5, 8), (2, 7, 13)])
def test_reductions_match_numpy(side: str, axis: int, shape: tuple[int, ...]) -> None:
    rng = np.random.default_rng(0)
    acc, bias = rng.normal(size=shape), rng.normal(size=shape[-1])
    acc.flat[3:4] = np.nan
    for name in ("sum", "mean", "max", "min"):
        got = results(f"{side}_{name}(acc + bias), {side}_{name}(bias)", acc, bias=bias)
        for result, x in zip(got, (acc + bias, np.broadcast_to(bias, shape)), strict=True):
            np.testing.assert_allclose(result, getattr(x, name)(axis, keepdims=True), rtol=1e-12, strict=True)


@pytest.mark.parametrize("length", [1, 2, 7, 37])
def test_an_operator_is_applied_in_order(length: int) -> None:
    acc = np.random.default_rng(0).integers(0, 4, (20, length))
    last = [next((value for value in row[::-1] if value), 0) for row in acc]
    operator = "lambda p, q: where(q, q, p), 0"
    assert results(f"row_reduce(acc, {operator})", acc)[0].tolist() == [[value] for value in last]
    assert results(f"col_reduce(acc, {operator})", acc.T)[0].tolist() == [last]


def test_an_empty_axis_gives_the_identity() -> None:
    text = "row_sum(acc), row_mean(acc), row_max(acc), row_min(acc), row_reduce(acc, lambda p, q: p * q, 1)"
    np.testing.assert_array_equal(np.hstack(results(text, np.ones((2, 0)))), [[0, np.nan, -np.inf, np.inf, 1]] * 2)
    assert results("col_sum(acc)", np.ones((2, 0)))[0].shape == (1, 0)
    assert results("layernorm(acc)", np.ones((2, 0)))[0].shape == (2, 0)


def test_norms_match_numpy() -> None:
    rng = np.random.default_rng(0)
    acc, gamma, beta = rng.normal(1000, 1, (2, 3, 9)), rng.normal(size=9), rng.normal(size=(3, 1))
    layer = (acc - acc.mean(-1, keepdims=True)) / np.sqrt(acc.var(-1, keepdims=True) + 0.25) * gamma + beta
    (got,) = results("relu(layernorm(acc, g, b, 0.25))", acc, g=gamma, b=beta)
    np.testing.assert_allclose(got, np.maximum(layer, 0))
    rms = acc / np.sqrt((acc**2).mean(-1, keepdims=True) + 1e-5) * (1 + gamma)
    np.testing.assert_allclose(results("rmsnorm(acc, 1 + g)", acc, g=gamma)[0], rms)


@pytest.mark.parametrize(
    ("text", "underlined", "message"),
    [
        ("s = row_sum(acc); acc / s", "acc / s", "whole result"),
        ("layernorm(acc, row_sum(acc))", "row_sum(acc)", "inside layernorm"),
        ("row_sum(col_sum(acc))", "col_sum(acc)", "inside row_sum"),
        ("row_max(abs(rmsnorm(acc)))", "rmsnorm(acc)", "inside row_max"),
        ("layernorm(acc), col_sum(acc)", "col_sum(acc)", "cannot share"),
        ("layernorm(acc) + rmsnorm(acc)", "rmsnorm(acc)", "one value in one way"),
        ("rmsnorm(acc), rmsnorm(-acc)", "rmsnorm(-acc)", "one value in one way"),
        ("rmsnorm(acc, 1, 0, 1)", "rmsnorm(acc, 1, 0, 1)", r"rmsnorm\(x, gamma, eps\)"),
        ("row_sum(acc, axis=1)", "axis=1", "by position"),
        ("row_reduce(acc)", "row_reduce(acc)", "identity"),
        ("row_reduce(acc, max, 0)", "max", "lambda of two"),
        ("row_reduce(acc, lambda p: p, 0)", "lambda p: p", "lambda of two"),
        ("row_reduce(acc, lambda p, p: p, 0)", "lambda p, p: p", "lambda of two"),
        ("row_reduce(acc, lambda x, y: x + q, 0)", "q", "only x, y and numbers"),
        ("row_reduce(acc, lambda p, q: row_sum(p), 0)", "row_sum(p)", "element-wise"),
        ("row_reduce(acc, lambda p, q: p + q, zero)", "zero", "must be a number"),
        ("acc + (lambda: 1)", "lambda: 1", "only be the operator"),
    ],
)
def test_mistakes_are_underlined(text: str, underlined: str, message: str) -> None:
    with pytest.raises(GemmeryError, match=message) as caught:
        bound(text)
    _, line, marks = str(caught.value).splitlines()
    assert line[marks.index("^") : len(marks)] == underlined


def test_an_operator_that_would_print_too_long_is_refused() -> None:
    with pytest.raises(GemmeryError, match="more than 64 operations"):
        bound(f"row_reduce(acc, lambda p, q: {'(0 < ' * 30}p{' < q)' * 30}, 0)")


@pytest.mark.parametrize(
    ("text", "message"), [("a, a", "keep one"), ("row_sum(a)", "only in"), ("rmsnorm(a)", "only in")]
)
def test_an_elementwise_formula_gives_one_value_for_each_element(text: str, message: str) -> None:
    assert bind("2 * a", {"a": False}, {}, elementwise=True).text == "a * 2"
    with pytest.raises(GemmeryError, match=message):
        bind(text, {"a": False}, {}, elementwise=True)


def test_two_products_keep_their_roles() -> None:
    assert emit(bind("acc1 * silu(acc0)", PAIR, {})).results == ("math::silu(acc0) * acc1",)


@pytest.mark.parametrize(
    ("text", "own", "message"),
    [
        ("silu(acc0)", PAIR, "never reads acc1"),
        ("silu(acc) * acc1", PAIR, "products are acc0 and acc1"),
        ("silu(acc0) * acc1", {"acc": False}, "pass b as a pair of matrices"),
    ],
)
def test_the_products_read_must_be_those_given(text: str, own: Any, message: str) -> None:
    with pytest.raises(GemmeryError, match=message):
        bind(text, own, {})
