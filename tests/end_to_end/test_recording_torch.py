"""A real library through `record`, `tune` and `run`, and `@wt.tuned` under PyTorch's compiler."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import triton
import triton.language as tl

import warptune as wt
from support.manual import blocks
from support.perfdb_records import GPU
from support.projects import ROOT
from support.tuned import publish, tuned
from warptune.tasks.spec.loading import load_spec
from warptune.tasks.triton import compat

torch = pytest.importorskip("torch")

GLA = Path(__file__).parent / "samples" / "recorded" / "gla.py"
INTERPRETER = ("--device", "interpreter")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not find_spec("fla"), reason="needs fla-core")
def test_flash_linear_attention_is_recorded_tuned_compiled_and_run(project):
    def finish(*arguments):
        process = project.start(*arguments)
        output = "".join(process.communicate())
        assert process.returncode == 0, output
        return output

    assert "holds 6 kernels" in finish("record", "-o", "gla", *INTERPRETER, "--", sys.executable, GLA, "recorded.pt")
    assert "BUG" not in finish("tune", "gla", *INTERPRETER, "--strategy", "exhaustive")
    assert {trial.status for trial in project.trials()} == {"ok"}
    finish("publish", "perfdb", "-o", "tuned.json")

    project.environment["TRITON_PRINT_AUTOTUNING"] = "1"
    output = finish(
        "run", "tuned.json", "--strict", "--misses", "new", *INTERPRETER, "--", sys.executable, GLA, "run.pt"
    )
    assert "utotuning" not in output and not list((project.folder / "new" / "kernels").iterdir())
    torch.testing.assert_close(*(torch.load(project.folder / name) for name in ("run.pt", "recorded.pt")), **CLOSE)

    # All configs would take minutes. A list's ends have its extreme blocks, warps and stages.
    ends = {one.name: list(map(dict, one.solvers[0].configs)) for one in load_spec(project.folder / "gla")}
    ends = {name: [configs[0], configs[-1]] for name, configs in ends.items()}
    lines = (f"{n} = wt.recorded('gla/kernels/{n}', valid=lambda g, c: dict(c) in {two})" for n, two in ends.items())
    project.write("ends.py", "\n".join(["import warptune as wt", *lines]))
    result = project.json("tune", "ends.py", "--compile-only", "--arch", "sm_90")
    assert result["failures"] == [] and result["compiled"] + result["cached"] >= 2 * 6


@pytest.mark.slow
def test_the_manuals_program_is_tuned_as_it_shows(project):
    program, commands = blocks(ROOT / "docs" / "triton-programs.md")
    project.write(program.argument, program.code)
    project.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    printed = "".join(project.run(commands.code, command=["bash", "-ec"]))
    assert not commands.not_printed(printed) and printed.count("} True") == 2, printed

    decorator = "import warptune as wt\n@wt.tuned('tuned.json', 'double', misses='new')\n@triton.autotune"
    project.write("other.py", program.code.replace("@triton.autotune", decorator).replace("1152", "384"))
    project.environment["TRITON_INTERPRET"] = "1"
    assert "} True" in project.run("other.py", command=[sys.executable])[0]
    assert [shape["n"] for one in load_spec(project.folder / "new") for shape in one.shapes] == [384]


CLOSE = {"rtol": 1e-3, "atol": 1e-3}


@triton.jit
def mark(out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, BLOCK, mask=at < n)


def interpreted(*arguments, grid, warmup, **named):
    """Stands for a GPU's launch, since PyTorch's compiler takes no kernel under TRITON_INTERPRET."""
    given = dict(zip(mark.arg_names, arguments, strict=False)) | named
    programs, out = (grid(given) if callable(grid) else grid)[0], compat.Typed("*fp32", given["out"].data_ptr())
    compat.interpret(mark, (programs, 1, 1), {"out": out, "n": given["n"], "BLOCK": given["BLOCK"]})


@pytest.mark.slow
@pytest.mark.parametrize("has_tuner", [False, True])
def test_pytorch_launches_a_tuned_kernel_with_the_published_config(tmp_path, monkeypatch, has_tuner):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    monkeypatch.setattr(mark, "run", interpreted)
    configs = [("triton", {"BLOCK": size}) for size in (64, 16, 256)]
    geometries = [{"n": n} for n in (10, 20, 2000, 10**5)]
    time_us = lambda g, _, c: 1 + (c["BLOCK"] != (16 if g["n"] < 1000 else 256))  # noqa: E731
    publish(tmp_path, tuned({"n": wt.Field(int)}, geometries, configs, time_us, name="mark"), rule="nearest")
    own = triton.autotune([triton.Config(config) for _, config in configs], ["n"])(mark)
    kernel = wt.tuned(tmp_path / "tuned.json", "mark", device=GPU)(own if has_tuner else mark)

    def direct(x, wrap=lambda kernel: kernel):
        out, n = torch.zeros_like(x), x.numel()
        wrap(kernel)[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](out, n)
        return out

    def wrapped(x: torch.Tensor) -> torch.Tensor:
        return direct(x, torch.library.wrap_triton)

    operator = torch.library.triton_op(f"warptune_test::mark_{has_tuner}", wrapped, mutates_args=())
    compiled = (torch.compile(one, backend="aot_eager", fullgraph=True) for one in (direct, lambda x: operator(x)))
    torch.compiler.reset()
    for call in (wrapped, operator, *compiled):
        # The compiler traces the second with a symbolic size. It was not tuned.
        assert [call(torch.ones(n)).unique().tolist() for n in (10, 3000)] == [[16], [256]]
