"""A repeated call takes a quick way, which must notice whatever differs from the call before."""

import pytest

import gemmery
from gemmery import plans

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param, {"device": "sim:gfx942"} if request.param == "cpu" else {}


def whole_numbers(*shape, on):
    return torch.randint(-3, 4, shape, device=on).half()


def test_a_repeat_reads_no_views_but_sees_new_data(place, monkeypatch):
    on, options = place
    a, w, out = whole_numbers(32, 64, on=on), whole_numbers(64, 64, on=on), whole_numbers(32, 64, on=on)
    planned = gemmery.plan(a, w.T, out=out, **options)
    calls = [lambda: gemmery.gemm(a, w.T, **options), lambda: gemmery.gemm(a, w.T, out=out, **options)]
    calls += [lambda: planned(a, w.T), lambda: planned(a, w.T, out=out)]
    kept = [call() for call in calls]
    monkeypatch.setattr(plans, "read_tensors", None)
    for call in calls:
        a.copy_(whole_numbers(32, 64, on=on))
        kept.append(call())
        assert torch.equal(kept[-1].float(), a.float() @ w.float().T)
    assert len({result.data_ptr() for result in kept}) == 5  # `out`, and four new ones


def test_the_same_address_with_another_form_or_number_is_another_call(place):
    on, options = place
    a, w, d = (whole_numbers(64, 64, on=on) for _ in range(3))
    for left, right, alpha in [(a, w.T, 1), (a, w.T, 2), (a, w, 2), (a[:32], w, 2), (a, w.T, 1)]:
        operands = {"alpha": alpha, "beta": 1, "d": d[: len(left)]}
        result = gemmery.gemm(left, right, epilogue="bilinear", operands=operands, **options)
        assert torch.equal(result.float(), alpha * left.float() @ right.float() + operands["d"])
    with pytest.raises(gemmery.GemmeryError, match="overlaps a"):
        gemmery.gemm(a, w.T, epilogue="bilinear", operands=operands, out=a, **options)


def test_a_host_scalar_that_changes_in_place_is_read_again(place):
    on, options = place
    a, w, d = (whole_numbers(64, 64, on=on) for _ in range(3))
    operands = {"alpha": torch.tensor(1.0), "beta": 0, "d": d}
    for alpha in (1, 2, 3):
        operands["alpha"].fill_(alpha)
        result = gemmery.gemm(a, w.T, epilogue="bilinear", operands=operands, **options)
        assert torch.equal(result.float(), alpha * a.float() @ w.float().T)
