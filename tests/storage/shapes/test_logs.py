from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warptune.storage.shapes import read_shapes
from warptune.tasks.builtins.conv import conv
from warptune.tasks.builtins.gemm import gemm
from warptune.tasks.core.errors import ShapesError
from warptune.tasks.core.fields import Field, make_geometry

SAMPLES = Path(__file__).parents[4] / "shared" / "formats"
ROCBLAS = "./rocblas-bench -f gemm -r f32_r --transposeA T --transposeB N -m 96 -n 7 -k 33 --alpha -1.0 --lda 33"
DRIVER = "./bin/MIOpenDriver conv -n 2 -c 4 -H 9 -W 11 -k 6 -y 3 -x 5"
IMAGE = {"n": 2, "c": 4, "h": 9, "w": 11, "k": 6, "filter_h": 3, "filter_w": 5}
PRODUCT = {"m": 96, "n": 7, "k": 33}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "log"

    def read(text, operation, fields=None):
        path.write_text(text)
        return read_shapes(path, operation.name, fields or operation.fields)

    return read


def geometries(found):
    return [shape.geometry for shape in found.shapes]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (ROCBLAS, {"a_t": True}),
        (ROCBLAS + " --batch_count 9", {"a_t": True}),  # the plain function ignores it
        (ROCBLAS.replace("--", "\N{EM DASH}").replace(" -m", " \N{EN DASH}m"), {"a_t": True}),
        (ROCBLAS.replace(" -n", " \\\n  -n") + " 2>&1 | tee -m 5", {"a_t": True}),
        (f"[2] \x1b[32m{ROCBLAS}\x1b[0m", {"a_t": True}),
        (
            "rocblas-bench --function gemm_strided_batched -r h --sizem=96 --sizen 7 --sizek 33 --batch 5",
            {"batch": 5, "dtype": "float16"},
        ),
        ("rocblas-bench -f gemm_ex -m 96 -n 7 -k 33 --a_type i8_r --transposeB C", {"dtype": "int8", "b_t": True}),
        ("hipblaslt-bench -m 96 -n 7 -v -k 33 --bias_vector --transB T", {"dtype": "float16", "b_t": True}),
        ("hipblaslt-bench -m 96 -n 7 -k 33 -r f32_r --compute_type xf32_r", {"dtype": "tfloat32"}),
        ("hipblaslt-bench -m 96 -n 7 -k 33 -r f32_r --compute_type x", {"dtype": "tfloat32"}),
        ("GemmTunableOp_BFloat16_NT,nt_96_7_33,Default,inf", {"b_t": True, "dtype": "bfloat16"}),
        ('"GemmStridedBatchedTunableOp_float_TN";"tn_96_7_33_B_4_ld_33_33_96"', {"a_t": True, "batch": 4}),
        (
            "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e5m2fnuz_Half_NN,nn_96_7_33_ld_1_2_3_rw_0_bias_None",
            {"dtype": "float8_e4m3fnuz"},
        ),
        ("  std::make_tuple(96, 7, 33, false, true),", {"b_t": True}),
    ],
)
def test_a_logged_product_is_read(read, line, expected):
    assert geometries(read(line + "\n", gemm)) == [make_geometry(gemm.fields, PRODUCT | expected, "")]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{DRIVER} -F 1", {}),
        (f"1234567 MIOpen(HIP): Command [LogCmdConvolution] {DRIVER} -F 2 -t 1", {"direction": "backward_data"}),
        (
            f"{DRIVER} -p 1 -q 2 -u 3 -v 4 -l 2 -j 1 -g 2 -F 1 -# 0",
            {"pad_h": 1, "pad_w": 2, "stride_h": 3, "stride_w": 4, "dilation_h": 2, "groups": 2},
        ),
        (f"{DRIVER} --in_h 20 --forw 4", {"h": 20, "direction": "backward_weights"}),
        (f"{DRIVER} -F 1 -I NHWC -f NHWC -O NHWC", {"layout": "NHWC"}),
        (f"{DRIVER} -F 1 --in_layout NHWC", {"layout": "NHWC-NCHW-NCHW"}),
        (f"{DRIVER} -F 1 -z same -p 7 -v 3", {"pad_h": 1, "pad_w": 1, "stride_w": 3}),
        (f"{DRIVER} -F 1 -z valid -p 7", {}),
        (
            f"{DRIVER} -F 1 -m trans -u 2 -Y 1",
            {"c": 6, "k": 4, "h": 20, "w": 15, "stride_h": 2, "direction": "backward_data"},
        ),
        (f"{DRIVER} -F 1 -g 0 -M 1", {}),
        ("convbfp16 -n 2 -c 4 -H 9 -W 11 -k 6 -x 5 -F 1", {"dtype": "bfloat16"}),
        ("-x 5 -W 11 -H 9 -c 4 -n 2 -k 6 -F 1", {}),
        (
            "std::make_tuple(11, 9, 4, 2, 6, 5, 3, 2, 1, 4, 3)",
            {"pad_w": 2, "pad_h": 1, "stride_w": 4, "stride_h": 3},
        ),
    ],
)
def test_a_logged_convolution_is_read(read, line, expected):
    found = read(line + "\n", conv)
    assert [(s.geometry, s.weight) for s in found.shapes] == [(make_geometry(conv.fields, IMAGE | expected, ""), 1)]


def test_a_command_without_a_direction_gives_all_three_and_says_so(read):
    found = read(f"{DRIVER}\n{DRIVER} -F 6\n", conv)
    weights = {shape.geometry["direction"]: shape.weight for shape in found.shapes}
    assert weights == {"forward": 1, "backward_data": 2, "backward_weights": 2}
    assert "read 1 line (no single direction" in found.notes[0]


def test_repeats_and_the_counts_of_uniq_are_weights(read):
    assert [shape.weight for shape in read(f"{ROCBLAS}\n     12 {ROCBLAS}\n   3 {ROCBLAS}\n", gemm).shapes] == [16]


ENDS_IN_A_VALUE = [
    (ROCBLAS.partition(" --alpha")[0], gemm),
    ("hipblaslt-bench -m 96 -n 7 -k 33 --transA T", gemm),
    (f"{DRIVER} -F 1", conv),
    ("GemmTunableOp_Half_TN,tn_1_2_3", gemm),
    ("std::make_tuple(96, 7, 33, false, true)", gemm),
]


@pytest.mark.parametrize(("line", "operation"), ENDS_IN_A_VALUE)
@pytest.mark.parametrize("after", [" took 12 ms", " 0.25 s - ok", " (try -n 5)", " [rank 3]", '", "level": "info"}'])
def test_text_after_a_command_is_ignored(read, line, operation, after):
    assert read(f"{line}{after}\n", operation) == read(f"{line}\n", operation)


@pytest.mark.parametrize(("line", "operation"), ENDS_IN_A_VALUE)
def test_rays_repeat_count_is_a_weight(read, line, operation):
    suffix = "\x1b[32m [repeated 7x across\xa0cluster] (Ray deduplicates logs by default.)\x1b[0m"
    found = read(f"(Worker pid=12) {line}\n(Worker pid=13) {line}{suffix}", operation)
    assert [shape.weight for shape in found.shapes] == [8]
    assert "RAY_DEDUP_LOGS=0" in found.notes[0]


def test_what_a_log_cannot_tell_is_noted(read):
    assert "TF32" in read(f"{DRIVER} -F 1 -M 0\n", conv).notes[0]
    assert read(f"{DRIVER} -F 1 -M 1\n", conv).notes == []
    assert "output padding" in read(f"{DRIVER} -F 1 -m trans -u 2\n", conv).notes[-1]
    assert "--set dtype=float8_e4m3fnuz" in read("hipblaslt-bench -m 9 -n 7 -k 3 -r f8_r\n", gemm).notes[0]


def test_each_member_of_a_group_is_a_product(read):
    found = read("hipblaslt-bench --grouped_gemm -m 1 -n 2 -k 3 -m 4 -n 5 -k 6 --transA T\n", gemm)
    assert [(g["m"], g["n"], g["k"], g["a_t"]) for g in geometries(found)] == [(1, 2, 3, True), (4, 5, 6, True)]


@pytest.mark.parametrize(
    ("good", "bad", "reason"),
    [
        (ROCBLAS, "rocblas-bench -f axpy -n 5", "another function"),
        (ROCBLAS, "epoch 3 done", "not a rocblas-bench"),
        (ROCBLAS, ROCBLAS.replace("96", "$M"), "-m is not a whole number"),
        (ROCBLAS, ROCBLAS.replace("96", "1 024"), "follows no flag"),
        (ROCBLAS, ROCBLAS.replace("96", "0"), "m must be at least 1"),
        (ROCBLAS, ROCBLAS.replace("f32_r", "f3_r"), "unknown type 'f3_r'"),
        (ROCBLAS, ROCBLAS + " -k 1 024", "follows no flag"),
        (ROCBLAS, ROCBLAS.replace(" -k", " epoch 3 -k"), "follows no flag"),
        (ROCBLAS, ROCBLAS[:70] + ROCBLAS, "several commands"),
        (ROCBLAS, "# " + ROCBLAS, "comment"),
        ("GemmTunableOp_Half_TN,tn_1_2_3", "Validator,PT_VERSION,2.4.0", "validator"),
        ("GemmTunableOp_Half_TN,tn_1_2_3", "GemmTunableOp_Half_TN,nn_1_2_3", "contradict"),
        (DRIVER + " -F 1", "./bin/MIOpenDriver bnorm -n 2 -c 4", "bnorm, not a convolution"),
        (DRIVER + " -F 1", DRIVER + " --spatial_dim 3", "not 2-D"),
        (DRIVER + " -F 1", DRIVER + " -g 3", "do not divide"),
        (DRIVER + " -F 1", DRIVER + " -l 9", "larger than the padded image"),
        (DRIVER + " -F 1", DRIVER + " -u 0", "zero"),
        (DRIVER + " -F 1", DRIVER + " -F", "no value"),
    ],
)
def test_a_line_that_gives_no_shape_is_counted_and_explained(read, good, bad, reason):
    found = read(f"{bad}\n{good}\n{bad}\n", conv if "MIOpen" in good else gemm)
    assert [shape.weight for shape in found.shapes] == [1]
    (note,) = found.notes
    assert "skipped 2 lines" in note and reason in note and note.endswith("lines 1, 3.")


def test_a_cut_last_line_never_gives_another_geometry(read):
    for line, operation in (
        (ROCBLAS, gemm),
        (DRIVER + " -F 1 -t 1", conv),
        ("GemmTunableOp_Half_TN,tn_1_2_34,a", gemm),
    ):
        whole = geometries(read(line, operation))
        for length in range(len(line)):
            assert geometries(read(f"{line}\n{line[:length]}", operation)) == whole


def test_a_log_for_another_operation_is_refused(read):
    with pytest.raises(ShapesError, match=r"MIOpenDriver commands, but gemm has no field c, h.*`conv`"):
        read(DRIVER, gemm)


def test_a_spec_with_fewer_fields_takes_only_the_lines_that_it_can_express(read):
    found = read(f"{ROCBLAS}\n{ROCBLAS.replace(' T ', ' N ')}\n", gemm, dict.fromkeys("mnk", Field(int)))
    assert [(shape.geometry, shape.weight) for shape in found.shapes] == [(PRODUCT, 1)]
    assert "has no such field" in found.notes[0]


def test_a_table_may_mention_a_log_in_a_comment(read):
    assert geometries(read(f"# from {ROCBLAS}\nm,n,k\n1,2,3\n", gemm))[0]["m"] == 1


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.data())
def test_every_line_is_read_or_counted_whatever_it_holds(read, data):
    good, operation = data.draw(st.sampled_from([(ROCBLAS, gemm), (DRIVER + " -F 1", conv)]))
    words = st.sampled_from([*good.split(), "-u", "-g", "-m", "trans", "-z", "same", "0", "-1", "9" * 30, "=", "'"])
    line = " ".join(good.split()[:2] + data.draw(st.lists(words, max_size=12)))
    found = read(f"{good}\n{line}\n", operation)
    assert (sum(shape.weight for shape in found.shapes) > 1) != any("skipped 1 line" in note for note in found.notes)


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs ../shared")
@pytest.mark.parametrize(
    ("pattern", "operation", "sign"),
    [
        ("rocblas-bench/*", gemm, "-bench"),
        ("hipblaslt-bench/*", gemm, "-bench"),
        ("tunableop/*/*", gemm, "TunableOp_"),
        ("miopen-driver/[!b]*", conv, "-k |--out_channels"),
    ],
)
def test_every_call_in_the_real_samples_is_read(pattern, operation, sign):
    for path in SAMPLES.glob(pattern):
        calls = [line for line in path.read_text().splitlines() if any(part in line for part in sign.split("|"))]
        passes = sum(3 if operation is conv and " -F " not in c and "--forw" not in c else 1 for c in calls)
        assert sum(shape.weight for shape in read_shapes(path, operation.name, operation.fields).shapes) == passes


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs ../shared")
def test_deepbench_and_its_driver_lines_give_the_same_convolutions():
    table, lines = (
        geometries(read_shapes(SAMPLES / name, "conv", conv.fields))
        for name in ("deepbench/conv_training.csv", "miopen-driver/csmoke-94.txt")
    )
    assert table == [geometry for geometry in lines if geometry["direction"] == "forward"]
