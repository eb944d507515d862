"""Stands in for AITER's bfloat16 matrix product."""

from types import SimpleNamespace

from torch.nn.functional import linear

tgemm = SimpleNamespace(mm=lambda x, weight, bias=None, **options: linear(x, weight, bias))
