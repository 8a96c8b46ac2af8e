"""A model's config.json as a file of shapes."""

import pytest

from support.moe_layers import DEEPSEEK, MIXTRAL, QWEN3, SIZES, write_config
from warptune.storage.shapes import Overrides, read_shapes
from warptune.tasks.builtins.moe import FIELDS
from warptune.tasks.core.errors import ShapesError

FP8 = {"type": "float", "num_bits": 8}
LLAMA4 = MIXTRAL | {"hidden_size": 5120, "intermediate_size": 8192, "num_local_experts": 16, "num_experts_per_tok": 1}
DBRX = {"d_model": 6144, "ffn_config": {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4}}
JAMBA = MIXTRAL | {"num_local_experts": None, "num_experts": 16}
GPT_OSS = MIXTRAL | {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4}
GPT_OSS |= {"quantization_config": {"quant_method": "mxfp4"}}

GEMMA4 = {"model_type": "gemma4", "hidden_size": 2816, "num_experts": 128, "top_k_experts": 8, "top_k": 50}
LONGCAT = {"architectures": ["X"], "hidden_size": 6144, "ffn_hidden_size": 12288, "expert_ffn_hidden_size": 2048}
QWEN3_FP8 = QWEN3 | {"quantization_config": DEEPSEEK["quantization_config"]}


def modelopt(algorithm):
    return MIXTRAL | {"quantization_config": compressed()["quantization_config"] | {"quant_algo": algorithm}}


def model(key, experts, *sizes):
    return {"architectures": ["X"], key: experts, "intermediate_size": 7} | dict(zip(SIZES, sizes, strict=True))


def compressed(**weights):
    group = {"weights": FP8 | weights, "input_activations": FP8}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}}


def read(folder, config, **values):
    return [
        one.geometry for one in read_shapes(write_config(folder, config), "moe", FIELDS, Overrides({}, values)).shapes
    ]


@pytest.mark.parametrize(
    ("config", "values", "sizes", "others"),
    [
        (MIXTRAL, {"tp": "8", "dtype": "fp8_w8a8"}, (8, 1792, 4096, 2), {"dtype": "fp8_w8a8", "block_k": 0}),
        (MIXTRAL | {"torch_dtype": "float16"}, {"tp": 4, "ep": 2}, (4, 7168, 4096, 2), {"dtype": "float16"}),
        (QWEN3, {"tp": 8, "ep": 8}, (16, 1536, 4096, 8), {"dtype": "bfloat16"}),
        (model("num_experts", 60, 2048, 4, 1408), {"tp": 2}, (60, 704, 2048, 4), {}),  # Qwen1.5-MoE
        (model("n_routed_experts", 160, 5120, 8, 1536), {"tp": 8}, (160, 192, 5120, 8), {}),  # GLM-4.5
        (DEEPSEEK, {"tp": 8}, (256, 256, 7168, 8), {"dtype": "fp8_w8a8", "block_n": 128, "block_k": 128}),
        (DEEPSEEK, {"dtype": "bfloat16", "E": "257"}, (257, 2048, 7168, 8), {"block_n": 0}),
        ({"text_config": LLAMA4} | compressed(strategy="channel"), {}, (16, 8192, 5120, 1), {"per_channel": True}),
        (QWEN3 | compressed(block_structure=[128, 64]), {}, (128, 1536, 4096, 8), {"block_n": 128, "block_k": 64}),
        (DBRX | {"model_type": "dbrx"}, {"tp": 8}, (16, 1344, 6144, 4), {}),
        (JAMBA, {"tp": 8}, (16, 1792, 4096, 2), {}),
        (GPT_OSS, {"dtype": "bfloat16"}, (32, 2880, 2880, 4), {}),
        (GEMMA4 | {"expert_intermediate_size": 704}, {}, (128, 704, 2816, 8), {}),
        (LONGCAT | {"n_routed_experts": 512, "moe_topk": 12}, {"tp": 8}, (512, 256, 6144, 12), {}),
        (QWEN3 | {"routed_expert_hidden_size": 1024}, {}, (128, 1536, 1024, 8), {}),
        (QWEN3_FP8, {"tp": 8, "block_n": 64, "block_k": 64}, (128, 192, 4096, 8), {"block_k": 64}),
        (DEEPSEEK | {"expert_dtype": "fp8"}, {}, (256, 2048, 7168, 8), {"block_k": 128}),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), {}, (8, 14336, 4096, 2), {"per_channel": True}),
        (modelopt("fp8_pb_wo"), {}, (8, 14336, 4096, 2), {"dtype": "fp8_w8a8", "block_k": 128}),
    ],
)
def test_a_model_gives_one_ranks_layer_for_each_token_count(tmp_path, config, values, sizes, others):
    shapes = read(tmp_path, config, **values)
    assert (len(shapes), shapes[0]["M"], shapes[-1]["M"]) == (18, 1, 4096)
    assert {(one["E"], one["N"], one["K"], one["top_k"]) for one in shapes} == {sizes}
    assert others.items() <= shapes[0].items()


@pytest.mark.parametrize(
    ("config", "values", "message"),
    [
        ({"model_type": "llama", "hidden_size": 4096}, {}, "llama is no mixture-of-experts model"),
        (MIXTRAL, {"tp": 3}, r"intermediate size \(14336\) cannot be divided into 3"),
        (MIXTRAL, {"ep": 3}, r"experts \(8\) cannot be divided"),
        (MIXTRAL, {"tp": 4, "ep": 3}, "must be a multiple"),
        (DEEPSEEK, {"tp": 32}, "blocks of 128"),
        (QWEN3_FP8, {"tp": 8}, "--set block_n=64,block_k=64"),
        (QWEN3_FP8, {"tp": 32}, r"with ep\.$"),
        (GPT_OSS, {}, r"\(mxfp4\) is not known to have FP8"),
        (DEEPSEEK | {"expert_dtype": "fp4"}, {}, r"\(fp4\) is not known"),
        (MIXTRAL | {"quantization_config": {"quant_method": "fp8", "store_dtype": "mxfp4"}}, {}, "mxfp4"),
        (modelopt("MXFP8"), {}, "MXFP8"),
        (MIXTRAL | {"hidden_size": "wide"}, {}, "hidden_size is 'wide'"),
        (MIXTRAL | {"quantization_config": [1]}, {}, "malformed"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(tmp_path, config, values, message):
    with pytest.raises(ShapesError, match=message):
        read(tmp_path, config, **values)
