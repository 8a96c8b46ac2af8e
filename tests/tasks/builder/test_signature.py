import contextlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warptune.tasks.builder.signature import require_fit
from warptune.tasks.core.errors import SpecError

ARGUMENTS = {"y": np.zeros(1, np.float32), "n": np.int32(1)}


def refusal(source, entry="k", arguments=ARGUMENTS):
    try:
        require_fit("k.c", source, entry, arguments)
    except SpecError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    "source",
    [
        "void k(float *restrict y, const unsigned int n) {}",
        "void k(\r\n  float y[static 4], /* a, b */\r\n  int n // c, d\r\n)\r\n{}",
        "void k(float (*y)[4], int32_t n) {}",
        "void k(void* y, int) {}",
        "void k();\nvoid k(float*, int);\nvoid k(float* y, int n) { if (n) k(y, 0); }",
        "typedef float real;\nvoid k(real* y, index_t n) {}",
        "typedef float* floats;\nvoid k(floats y, int n) {}",
        "void k(y, n) float* y; int n; {}",
        "__attribute__((hot)) void k(float* y __attribute__((unused)), int n) {}",
        "void k(float* y, [[maybe_unused]] int n) {}",
        'extern "C" __global__ void __launch_bounds__(256, 2) k(float4* __restrict__ y, int n = 4) {}',
        "template <class T, int N = 2> __global__ void k(T* y, int n) {}",
        "void k(double* y) {}\nvoid k(float* y, int n) {}",
        "#define ARGS float* y, int n\nvoid k(ARGS) {}",
        "#define OUTPUTS float* y,\nvoid k(OUTPUTS int n) {}",
        "#define double float\nvoid k(double* y, int n) {}",
        "#define KERNEL(name) void name(float* y, int n)\nKERNEL(k) {}",
        "void k(float* y,\n#if BIAS\n float* bias,\n#endif\n int n) {}",
        '// void k(int old) {}\nchar* s = "k(int a) {";\nvoid k(float* y, int n) {}',
        """char q = '"'; void k(float* y, int n) { puts("a"); }""",
        "void k(uint32_t* bits, int n) {}",
        "void k(unsigned char*, int n) {}",
    ],
)
def test_real_styles_are_not_refused(source):
    assert refusal(source) is None


@pytest.mark.parametrize(
    ("parameter", "dtype"),
    [("int* y", "i1"), ("unsigned* y", "f2"), ("half* y", "u2"), ("float* y", "c8"), ("float* y", "f4,f4")],
)
def test_arrays_may_be_read_as_other_types(parameter, dtype):
    assert refusal(f"void k({parameter}) {{}}", arguments={"y": np.zeros(4, dtype)}) is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("void other(float* y, int n) {} // k", "has no function 'k'"),
        ("void k(float* y) {}", "It takes 1 (float* y), but arguments() gives 2"),
        ("void k(void) {}", "It takes 0"),
        ("void k(int n, float* y) {}", "correct the order"),
        ("void k(double* y, int n) {}", "Make it np.float64"),
        ("void k(int* y, int n) {}", "Make it np.int32"),
        ("void k(float* y, size_t n) {}", "Make it np.int64"),
        ("void k(float* y, unsigned long) {}", "Make it np.int64"),
        ("void k(float* y, float n) {}", "Make it np.float32"),
    ],
)
def test_misfits_are_explained(source, message):
    assert message in refusal(source)


@pytest.mark.parametrize(
    ("parameter", "value", "fix"),
    [
        ("const __nv_bfloat16* y", np.zeros(4, ml_dtypes.bfloat16), None),
        ("__nv_bfloat162* y", np.zeros(4, ml_dtypes.bfloat16), None),
        ("uint16_t* y", np.zeros(4, ml_dtypes.bfloat16), None),
        ("__bf16* y", np.zeros(4, np.uint16), None),
        ("__bf16 y", ml_dtypes.bfloat16(1), None),
        ("half* y", np.zeros(4, ml_dtypes.bfloat16), "np.float16"),
        ("float* y", np.zeros(4, ml_dtypes.bfloat16), "np.float32"),
        ("unsigned short y", ml_dtypes.bfloat16(1), "np.int16"),
        ("nv_bfloat16* y", np.zeros(4, np.float16), "ml_dtypes.bfloat16"),
        ("__nv_bfloat16 y", np.float32(1), "ml_dtypes.bfloat16"),
    ],
)
def test_bfloat16_is_not_taken_for_another_float(parameter, value, fix):
    message = refusal(f"void k({parameter}) {{}}", arguments={"y": value})
    assert message.endswith(f"Make it {fix}.") if fix else message is None


def test_numpys_default_integers_do_not_pass_for_int():
    assert "np.int32" in refusal("void k(unsigned* y) {}", arguments={"y": np.zeros(1, np.int64)})


def test_a_qualified_template_entry_is_found():
    assert "It takes 1" in refusal("namespace a { template <class T> void k(T* y) {} }", "a::k<std::size_t>")


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"(),*[]{}\"'#\n\\", "k", "int", "long", "const", "float", "/*", "#define"])))
def test_any_text_gives_at_most_a_spec_error(tokens):
    with contextlib.suppress(SpecError):
        assert require_fit("k.c", f"void k({' '.join(tokens)}) {{}}", "k", ARGUMENTS) is None
