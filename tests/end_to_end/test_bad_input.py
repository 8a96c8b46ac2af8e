"""One clear message and status 2, before Ray starts."""

import pytest

from support.projects import WITHOUT_RAY

PYTHON_SOLVER = 'wt.Python(name="py", call=lambda g, c, out: None), wt.C('


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("import numpy as np", "import numpy as np\n1 / 0", ["spec.py, line 3", "ZeroDivisionError"]),
        ("def arguments(g, rng):", "def arguments(g, rng)", ["spec.py, line 5", "SyntaxError"]),
        ('"scale.c"', '"gone.c"', ["gone.c", "does not exist"]),
        ('{"n": 100}', '{"size": 100}', ["unknown field 'size'", "Choose from: n"]),
        ('{"waste": 9}', '{"waste": 5}', ["waste=5", "outside the space"]),
        ("default=", "valid=lambda g, c: c.waste < 9, default=", ["waste=9", "outside the space"]),
        ("default=", "valid=lambda g, c: c.wast, default=", ["valid failed", "line 15", "'wast'"]),
        (', "n": np.int32(g.n)', "", ["It takes 3", "gives 2"]),
        ("np.int32(g.n)", "np.int64(g.n)", ["`int n`", "np.int32"]),
        ("np.int32(g.n)", "g.n", ["'n' is a Python int", "np.int32"]),
        ('entry="scale"', 'entry="scail"', ["no function 'scail'"]),
        ('2 * a["x"]', 'a["x"][1:]', ["(99,)", "(100,)"]),
        ("wt.C(", PYTHON_SOLVER, ["solver 'py'", "call(g, c, out, x, n)"]),
    ],
)
def test_a_wrong_spec(project, old, new, expected):
    project.with_scale().edit("spec.py", old, new)

    out, err = project.run("tune", "spec.py", "--json", status=2, command=WITHOUT_RAY)

    assert out == ""
    assert err.count("error:") == 1
    assert [part for part in expected if part not in err] == [], err
    assert project.trials() == []


@pytest.mark.parametrize(
    ("arguments", "environment", "expected"),
    [
        (["spec.py"], {"CC": "no-such-cc"}, "no C compiler"),
        (["gemm", "--device", "cuda"], {"CUDA_VISIBLE_DEVICES": ""}, "no NVIDIA driver or GPU"),
        (["spec.py", "--device", "cuda"], {}, "none of the chosen solvers"),
        (["spec.py", "--db", "scale.c/db"], {}, "cannot write a perf-db"),
        (["spec.py", "--shape", "m=1"], {}, "unknown field 'm'"),
        (["spec.py", "--solver", "lop"], {}, "Did you mean 'loop'?"),
        (["spec.py", "--time", "soon"], {}, "not a duration"),
        (["gem"], {}, "a built-in: "),
    ],
)
def test_a_wrong_command_or_machine(project, arguments, environment, expected):
    project.with_scale().environment = environment

    assert expected in project.run("tune", *arguments, status=2, command=WITHOUT_RAY)[1]


def test_a_spec_that_fails_on_one_geometry_still_tunes_the_others(project):
    project.with_scale().edit("spec.py", '2 * a["x"]', '2 * a["x"][:500]')

    result = project.tune(status=2)

    assert [entry["geometry"] for entry in result["selected"]] == [{"n": 100}]
    assert "(500,)" in result["unsolved"][0]["reason"]


def test_a_geometry_that_does_not_fit_is_reported_and_not_fatal(project):
    project.with_scale().edit("spec.py", "np.int32(g.n)", "np.int32(min(g.n, 10**9))")

    result = project.tune("--shape", "n=100", "--shape", f"n={10**15}", status=1)

    assert len(result["selected"]) == 1
    assert "does not fit" in result["unsolved"][0]["reason"]
