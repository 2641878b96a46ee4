import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from rl_core import UsageError
from rl_core.batch import blank, real_steps


@given(
    agents=st.sampled_from([(), (3,)]),
    masked=st.booleans(),
    padded=st.booleans(),
    strict=st.booleans(),
)
def test_a_step_is_real_unless_either_mask_says_otherwise(agents, masked, padded, strict):
    td, shape = TensorDict({}, [2, 4]), (2, 4, *agents)
    mask, padding = torch.rand(*shape, 1) < 0.5, torch.rand(2, 4) < 0.5
    td.update({"mask": mask} if masked else {}).update(
        {"collector": {"mask": padding}} if padded else {}
    )
    real = real_steps(td, shape if strict else None)
    if not (masked or padded):
        assert real is None
        return
    assert real.shape == (shape if masked or strict else (2, 4))
    for place in torch.ones(real.shape).nonzero().tolist():
        wanted = (not masked or mask[*place, 0]) and (not padded or padding[*place[:2]])
        assert real[*place] == wanted


def test_a_mask_of_another_shape_or_a_missing_one_is_named():
    td = TensorDict(mask=torch.ones(4, dtype=torch.bool), batch_size=[4])
    with pytest.raises(UsageError, match=r"'mask' has shape \[4\], expected \[4, 1\]"):
        real_steps(td, [4])
    with pytest.raises(UsageError, match="no entry 'alive'"):
        real_steps(td, key="alive")


def test_blanking_keeps_nan_out_of_the_gradient():
    weight, real = torch.ones(2, requires_grad=True), torch.tensor([True, False])
    td = TensorDict(x=[[1.0, 2.0], [torch.nan, 0]], allowed=[[False], [False]], batch_size=[2])
    blanked = blank(td, real)
    (blanked["x"] @ weight)[real].sum().backward()
    assert weight.grad.tolist() == [1, 2]
    assert blanked["allowed"].tolist() == [[False], [True]]
