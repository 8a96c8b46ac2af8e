"""An unmodified user of flash-linear-attention. It saves its results under the name that it is given."""

import sys

import torch
from fla.ops.simple_gla import chunk_simple_gla

torch.manual_seed(0)
q, k, v = (torch.randn(1, 128, 2, 32, requires_grad=True) for _ in range(3))
g = torch.nn.functional.logsigmoid(torch.randn(1, 128, 2)).requires_grad_()
out = chunk_simple_gla(q, k, v, g)[0]
out.sum().backward()
torch.save([out.detach(), q.grad, k.grad, v.grad, g.grad], sys.argv[1])
