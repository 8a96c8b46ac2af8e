"""Small and awkward convolutions. Each costs a compile, so each case takes other paths than the rest."""

FORWARD, DATA, WEIGHTS = ({"direction": name} for name in ("forward", "backward_data", "backward_weights"))
NHWC, HALF = {"layout": "NHWC"}, {"dtype": "float16"}

ONES = dict.fromkeys(("n", "c", "h", "w", "k", "filter_h", "filter_w"), 1)
PRIMES = {"n": 3, "c": 5, "h": 11, "w": 7, "k": 37, "filter_h": 3, "filter_w": 2, "pad_h": 1}
# Backwards, some of its phases have two taps, some one and some none.
STRIDED = PRIMES | {"pad_h": 2, "pad_w": 1, "stride_h": 2, "stride_w": 4, "dilation_h": 3, "dilation_w": 2}
GROUPED = STRIDED | {"c": 6, "k": 10, "groups": 2}
FOURS = {"n": 2, "c": 24, "h": 6, "w": 10, "k": 136, "filter_h": 3, "filter_w": 3, "pad_h": 1, "pad_w": 1, "groups": 2}
POINTWISE = {"n": 5, "c": 132, "h": 6, "w": 6, "k": 68, "filter_h": 1, "filter_w": 1}
DEPTHWISE = STRIDED | {"c": 35, "k": 35, "groups": 35}
LARGE_TILE = {"tile_m": 128, "tile_n": 128, "thread_tile": 8}

CUDA_CASES = [
    ("direct", GROUPED | FORWARD | HALF, {"chunk": 4}),
    ("direct", GROUPED | DATA | NHWC, {"threads": 256}),
    ("direct", GROUPED | WEIGHTS, {"chunk": 4}),
    ("implicit_gemm", ONES, {}),
    ("implicit_gemm", STRIDED | FORWARD, {"tile_m": 32, "tile_n": 32}),
    ("implicit_gemm", FOURS | FORWARD | NHWC | HALF, LARGE_TILE),
    ("implicit_gemm", STRIDED | DATA, {"tile_n": 16}),
    ("implicit_gemm", FOURS | DATA | NHWC | {"stride_h": 2}, {}),
    ("implicit_gemm", FOURS | WEIGHTS | {"n": 5, "layout": "NCHW-NCHW-NHWC"}, {"tile_k": 16}),
    ("pointwise", POINTWISE | FORWARD, LARGE_TILE | {"tile_n": 64}),
    ("pointwise", POINTWISE | DATA | {"h": 7, "w": 1, "groups": 4}, {}),
    ("pointwise", POINTWISE | WEIGHTS | NHWC, {}),
    ("depthwise", DEPTHWISE | FORWARD | HALF, {"rows": 4}),
    ("depthwise", DEPTHWISE | DATA | NHWC, {"rows": 2}),
    ("depthwise", DEPTHWISE | WEIGHTS | NHWC | {"n": 7}, {}),
]
C_CASES = [
    ("blocked", ONES, {}),
    ("blocked", FOURS | FORWARD | HALF | {"n": 3, "groups": 1}, {}),
    ("blocked", STRIDED | DATA | NHWC, {"vectors": 3, "columns": 4}),
    ("blocked", GROUPED | WEIGHTS, {"vectors": 4, "columns": 3}),
    ("depthwise_cpu", DEPTHWISE | FORWARD | NHWC | HALF, {}),
    ("depthwise_cpu", DEPTHWISE | DATA, {}),
    ("depthwise_cpu", DEPTHWISE | WEIGHTS, {}),
]


def name_of(value):
    return ",".join(map(str, value.values())) if isinstance(value, dict) else value
