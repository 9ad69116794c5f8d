import pytest
import torch

from stoker import combine_tensor_tuple, split_tensor_tuple

PAIR = (torch.arange(8.0).view(4, 2), torch.arange(4))


@pytest.mark.parametrize("cut", [0, 1, 4, -1])
def test_combining_undoes_splitting(cut):
    head, tail = split_tensor_tuple(PAIR, 0, cut), split_tensor_tuple(PAIR, cut, None)
    assert head[1].tolist() == [0, 1, 2, 3][:cut]
    torch.testing.assert_close(combine_tensor_tuple(head, tail, 0), PAIR)


def test_reduce_dim_drops_only_the_first_dimension():
    x, y, z = split_tensor_tuple([*PAIR, torch.zeros(4, 1, 1)], 2, 3, reduce_dim=True)
    assert (x.tolist(), y.tolist(), z.shape) == ([4, 5], 2, (1, 1))


@pytest.mark.parametrize(("start", "end"), [(0, 2), (1, 1), (4, 5)])
def test_reduce_dim_needs_one_row(start, end):
    with pytest.raises(ValueError, match="slice of one"):
        split_tensor_tuple(PAIR, start, end, reduce_dim=True)


def test_gradients_flow():
    x = torch.ones(3, 1, requires_grad=True)
    (joined,) = combine_tensor_tuple(split_tensor_tuple((x,), 0, 2), (x[:2],), 1)
    joined.sum().backward()
    assert joined.shape == (2, 2)
    assert x.grad.flatten().tolist() == [2, 2, 0]


def test_bad_input():
    with pytest.raises(TypeError, match=r"\(x,\)"):
        split_tensor_tuple(PAIR[0], 0, 1)
    with pytest.raises(TypeError, match=r"tensors\[1\] is a NoneType"):
        split_tensor_tuple((PAIR[0], None), 0, 1)
    with pytest.raises(ValueError, match="scalar"):
        split_tensor_tuple((torch.tensor(1),), 0, 1)
    with pytest.raises(ValueError, match="first has 2 and second 1"):
        combine_tensor_tuple(PAIR, PAIR[:1], 0)
    with pytest.raises(ValueError, match=r"first\[1\] of shape \(4,\)"):
        combine_tensor_tuple(PAIR, PAIR, 1)
