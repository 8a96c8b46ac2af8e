"""A deployed program: it reads tuned.json, compiles only the configs that it uses, and never tunes. Needs PyTorch."""

import torch
from matmul import matmul, matmul_kernel

for m, n, k in [(128, 1024, 1024), (200, 1000, 1024)]:  # the second was never tuned
    a = torch.randn(m, k, dtype=torch.float16, device="cuda")
    b = torch.randn(k, n, dtype=torch.float16, device="cuda")
    c = torch.empty(m, n, dtype=torch.float16, device="cuda")
    matmul(a, b, c)

    torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=2e-3, atol=0.05)
    answer = matmul_kernel.select(a, b, c, m, n, k)
    print(f"{m} x {n} x {k}: {answer.match}, {dict(answer.config)}")
