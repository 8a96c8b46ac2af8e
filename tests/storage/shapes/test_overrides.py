"""Other people's tables: unknown columns, --column, --set, and libraries' names for dtypes."""

import json

import numpy as np
import pytest

import warptune as wt
from warptune.cli.commands import app
from warptune.orchestrator.planning.workload import make_workload
from warptune.tasks.builtins.gemm import gemm
from warptune.tasks.core.errors import OptionError, ShapesError

AITER = "M,N,K,bias,dtype,outdtype\n32,128,512,False,torch.bfloat16,torch.float16\n"
PLAIN = {"m": 32, "n": 128, "k": 512, "a_t": False, "b_t": False, "batch": 1, "dtype": "float32"}


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "shapes.csv").write_text(text)
        return tmp_path / "shapes.csv"

    return write


def read(sources, columns=(), values=()):
    workload, notes = make_workload([gemm], sources, columns, values)
    return [(shape.geometry, shape.weight) for shape in workload[gemm]], notes


def operation(name, fields, shapes=()):
    solvers = [wt.Python(name="nothing", call=lambda g, c: None)]
    return wt.Operation(
        name=name, fields=fields, shapes=shapes, arguments=lambda g, rng: {}, reference=lambda g, a: {}, solvers=solvers
    )


def test_unknown_columns_are_ignored_with_one_note(file):
    shapes, (note,) = read([file(AITER)])
    assert shapes == [(PLAIN | {"dtype": "bfloat16"}, 1)]
    assert "ignored the columns bias, outdtype." in note


@pytest.mark.parametrize("name", ["B", "bias", "cu_num", "q_dtype_w", "outdtype", "height", "weight_dtype", "splitK"])
def test_a_name_unlike_any_field_is_ignored(file, name):
    assert read([file(f"m,n,k,{name}\n32,128,512,4\n")])[0] == [(PLAIN, 1)]


@pytest.mark.parametrize("name", ["bacth", "batc", "batsh", "batch_size", "type", "dtpye", "at", "b_tt", "weights"])
@pytest.mark.parametrize("form", ["m,n,k,NAME\n32,128,512,4\n", '{"m": 32, "n": 128, "k": 512, "NAME": 4}'])
def test_a_misspelt_field_is_refused_until_it_is_explained(file, form, name):
    path = file(form.replace("NAME", name))
    with pytest.raises(ShapesError, match=f"'{name}'.*Did you mean"):
        read([path])
    assert read([path], f"{name}=") == ([(PLAIN, 1)], [])
    assert read([path], f"{name}=batch") == ([(PLAIN | {"batch": 4}, 1)], [])


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("rows;Out Size;depth\n32;128;512\n", ["rows=m,out size=n", "depth=k"], (PLAIN, 1)),
        ("M,N,K\n128,32,512\n", "M=n,N=m", (PLAIN, 1)),
        ("M,N,K,calls\n32,128,512,9\n", {"calls": "weight"}, (PLAIN, 9)),
        (AITER, "outdtype=dtype", (PLAIN | {"dtype": "float16"}, 1)),
    ],
)
def test_a_column_is_renamed(file, text, columns, expected):
    assert read([file(text)], columns)[0] == [expected]


def test_a_set_value_holds_for_every_kind_of_source(file):
    table, values = file("m,n,dtype\n32,128,nonsense\n32,128,float16\n"), "k=512,dtype=torch.half"
    expected = PLAIN | {"dtype": "float16"}
    assert read([table, "m=32,n=128,k=1..4", {"m": 32, "n": 128}], values=values)[0] == [(expected, 4)]
    assert read([file("rocblas-bench -f gemm -r s -m 32 -n 128 -k 5\n")], values=values)[0] == [(expected, 1)]
    own, other = operation("own", {"n": int, "b": 1}, [{"n": 2}]), operation("other", {"n": int}, [{"n": 3}])
    workload, _ = make_workload([own, other], [], values={"b": 5})
    assert [shapes[0].geometry for shapes in workload.values()] == [{"n": 2, "b": 5}, {"n": 3}]


@pytest.mark.parametrize(
    ("columns", "values", "message"),
    [
        ("bias=bach", (), "no field 'bach'. Did you mean 'batch'"),
        ("bais=batch", (), "no shape file has a column or key 'bais'"),
        ("bias", (), "not name=value"),
        ((), "dtpe=float16", "no field 'dtpe'"),
        ((), "batch=0", "--set: batch must be at least 1"),
        ((), ["batch=1", "batch=2"], "twice"),
    ],
)
def test_a_wrong_option_is_refused(file, columns, values, message):
    with pytest.raises(OptionError, match=message):
        read([file(AITER)], columns, values)


def test_a_table_goes_to_the_operation_that_reads_most_of_it(file):
    narrow, wide = operation("narrow", {"m": int}), operation("wide", {"m": int, "k": int})
    assert list(make_workload([narrow, wide], [file("m,k,note\n1,2,x\n")])[0]) == [wide]


def test_the_commands_and_wt_tune_take_both_options(file, tmp_path, capfd):
    path = file("B,M,N\n4,32,128\n")
    app(["shapes", "gemm", str(path), "--column", "B=batch", "--set", "k=512", "--json"], standalone_mode=False)
    assert json.loads(capfd.readouterr().out) == [{"geometry": PLAIN | {"batch": 4}, "weight": 1}]
    with pytest.raises(OptionError, match="column or key 'X'"):
        app(["tune", "gemm", "--shapes", str(path), "--column", "X=batch", "--set", "k=512"], standalone_mode=False)
    with pytest.raises(OptionError, match="column or key 'X'"):
        wt.tune("gemm", shapes=path, column={"X": "batch"}, set={"k": 512}, db=tmp_path / "db")


@pytest.mark.parametrize("name", ["torch.float16", "torch.half", "np.float16", "jnp.float16", "fp16", np.float16])
def test_a_librarys_dtype_is_the_plain_one(name):
    assert gemm.fields["dtype"].convert(name) == "float16"


def test_a_field_that_may_want_the_librarys_name_keeps_it():
    assert wt.Field(str, "float32").convert("torch.float") == "float32"
    assert wt.Field(str, "float32").convert("half") == "half"
    for field in wt.Field(str), wt.Field(str, "torch.int8"), wt.Field(str, choices=["torch.half", "float16"]):
        assert field.convert("torch.half") == "torch.half"


def weights_of(op, *sources):
    return [(shape.geometry, shape.weight) for shape in make_workload([op], sources)[0][op]]


def test_a_dict_has_a_weight_as_a_files_row_does():
    shapes = [{"n": 1, "weight": 2.5}, {"n": 2}, {"n": 1, "weight": 4}, {"n": 2}]
    expected = [({"n": 1}, 6.5), ({"n": 2}, 2)]

    assert weights_of(operation("given", {"n": int}), *shapes) == expected
    assert weights_of(operation("own", {"n": int}, shapes)) == expected


def test_a_field_named_weight_stays_a_field():
    op = operation("own", {"weight": int}, [{"weight": 7}])

    assert weights_of(op) == weights_of(op, {"weight": 7}) == [({"weight": 7}, 1)]


@pytest.mark.parametrize("weight", [0, -1, float("nan"), "often", None, True])
def test_a_dicts_weight_must_be_a_positive_number(weight):
    with pytest.raises(wt.WarptuneError, match=r"shape 1: weight must be"):
        operation("own", {"n": int}, [{"n": 1, "weight": weight}])
    with pytest.raises(wt.WarptuneError, match=r"weight must be"):
        weights_of(operation("given", {"n": int}), {"n": 1, "weight": weight})
