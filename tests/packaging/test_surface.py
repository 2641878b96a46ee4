import pytest
import surface


def test_nothing_public_is_withdrawn_and_all_that_is_new_is_recorded():
    before, now = surface.recorded(), surface.present()
    assert not surface.breaks(before, now)
    assert now == before, "if it is to be public for good, run: python tests/support/surface.py"


@pytest.mark.parametrize(
    ("later", "fault"),
    [
        (lambda env, steps=8, *, seed=0, device="cpu": 0, None),
        (lambda env=None, steps=8, *, seed=0: 0, None),
        (lambda env, steps=8: 0, "f has lost seed=0"),
        (lambda env, steps=9, *, seed=0: 0, "f has lost steps=8"),
        (lambda env, seed=0, steps=8: 0, "f has lost 1:steps"),
        (lambda env, /, steps=8, *, seed=0: 0, "f has lost env="),
        (lambda env, steps=8, *, seed=0, device: 0, "f now needs device="),
    ],
)
def test_what_counts_as_a_break(later, fault):
    before = {"f": surface.parameters(lambda env, steps=8, *, seed=0: 0), "g": set()}
    found = surface.breaks(before, {"f": surface.parameters(later)})
    assert found == [*filter(None, [fault]), "g is gone"]
