"""A real library through `record`, `tune` and `run`, and `@wt.tuned` under PyTorch's compiler."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import triton
import triton.language as tl

import warptune as wt
from support.perfdb_records import GPU
from support.tuned import publish, tuned

torch = pytest.importorskip("torch")

GLA = Path(__file__).parent / "samples" / "recorded" / "gla.py"
INTERPRETER = ("--device", "interpreter")


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("fla"), reason="needs fla-core")
def test_flash_linear_attention_is_recorded_tuned_compiled_and_run(project):
    def finish(*arguments):
        process = project.start(*arguments)
        output = "".join(process.communicate())
        assert process.returncode == 0, output
        return output

    assert "holds 6 kernels" in finish("record", "-o", "gla", *INTERPRETER, "--", sys.executable, GLA, "recorded.pt")
    assert "BUG" not in finish("tune", "gla", *INTERPRETER)
    assert {trial.status for trial in project.trials()} == {"ok"}
    finish("publish", "perfdb", "-o", "tuned.json")

    project.environment["TRITON_PRINT_AUTOTUNING"] = "1"
    output = finish(
        "run", "tuned.json", "--strict", "--misses", "new", *INTERPRETER, "--", sys.executable, GLA, "run.pt"
    )
    assert "utotuning" not in output and not list((project.folder / "new" / "kernels").iterdir())
    torch.testing.assert_close(*(torch.load(project.folder / name) for name in ("run.pt", "recorded.pt")), **CLOSE)

    # One config of each kernel: all of them take minutes.
    project.write("gla/spec.py", (project.folder / "gla/spec.py").read_text().replace('")\n', '", valid=first)\n'))
    first = "first = lambda g, c, seen={}: seen.setdefault(g, c) == c\n"
    project.edit("gla/spec.py", "import warptune as wt\n", f"import warptune as wt\n{first}")
    assert "compile_error" not in finish("tune", "gla", "--compile-only", "--arch", "sm_90")


CLOSE = {"rtol": 1e-3, "atol": 1e-3}


@triton.jit
def double(out, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)


@pytest.mark.slow
@pytest.mark.parametrize("has_tuner", [False, True])
def test_pytorchs_compiler_takes_a_tuned_kernel_and_gets_the_published_config(tmp_path, monkeypatch, has_tuner):
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    configs = [("triton", {"BLOCK": size}) for size in (64, 16, 256)]
    geometries = [{"n": n} for n in (10, 20, 10**4, 10**5)]
    time_us = lambda g, _, c: 1 + (c["BLOCK"] != (16 if g["n"] < 1000 else 256))  # noqa: E731
    publish(tmp_path, tuned({"n": wt.Field(int)}, geometries, configs, time_us, name="double"), rule="nearest")
    own = triton.autotune([triton.Config(config) for _, config in configs], ["n"])(double)
    kernel, seen = wt.tuned(tmp_path / "tuned.json", "double", device=GPU)(own if has_tuner else double), []

    def inspect(graph, inputs):
        (launch,) = (node for node in graph.graph.nodes if "kernel_idx" in node.kwargs)
        seen.append(
            [config.kwargs["BLOCK"] for config in kernel_side_table.get_kernel(launch.kwargs["kernel_idx"]).configs]
        )
        return lambda *given: [one for one in given if isinstance(one, torch.Tensor)][:1]

    def direct(x):
        out, n = torch.empty_like(x), x.numel()
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](out, x, n)
        return out

    torch.compiler.reset()
    compiled = torch.compile(direct, backend=inspect, fullgraph=True)
    for n in (10, 20_000):  # the second is traced with a symbolic size, and was not tuned
        compiled(torch.ones(n))
    assert seen == [[16], [256]]
    assert torch.library.wrap_triton(kernel).kernel is kernel
