"""Compares the torch.compile backend with eager PyTorch."""

import itertools

import torch
from torch.utils._pytree import tree_leaves


def assert_same(got, want, tolerance=1e-5):
    largest = want.detach().nan_to_num(0, 0, 0).abs().max().item() if want.is_floating_point() and want.numel() else 0
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * largest, equal_nan=True)


def layout(tensors):
    """All that a caller can tell of tensors besides their elements."""
    tensors = [item for item in tensors if item.numel()]
    strides = [[step for step, size in zip(item.stride(), item.shape, strict=True) if size > 1] for item in tensors]
    storages = [item.untyped_storage().data_ptr() for item in tensors]
    return {
        "strides": strides,
        "offsets": [item.storage_offset() for item in tensors],
        "requires_grad": [item.requires_grad for item in tensors],
        "sharing": [first == second for first, second in itertools.combinations(storages, 2)],
    }


def assert_like_eager(function, *argument_makers, tolerance=1e-5, dynamic=None, **options):
    """The results, the arguments afterwards and the generator's state must be as in eager mode."""
    fast = torch.compile(function, backend="fusewright", dynamic=dynamic, options={"strict": True, **options})
    for make_arguments in argument_makers:
        outcomes = []
        for each in (fast, function):
            torch.manual_seed(1)
            arguments = make_arguments()
            results = tree_leaves([each(*arguments), arguments, torch.rand(1)])
            outcomes.append([item for item in results if isinstance(item, torch.Tensor)])
        for number, (got, want) in enumerate(zip(*outcomes, strict=True)):
            try:
                assert_same(got, want, tolerance)
            except AssertionError as problem:
                raise AssertionError(f"result {number}: {problem}") from None
        for name, got in layout(outcomes[0]).items():
            torch.testing.assert_close(got, layout(outcomes[1])[name], msg=lambda text, name=name: f"{name}: {text}")
