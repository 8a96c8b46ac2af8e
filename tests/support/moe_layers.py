"""Tiny MoE layers on an interpreter rank in the test's own process, and the facts of some public models."""

import json
from functools import partial

import warptune as wt
from support.cpu_rank import HarmlessWatchdog
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.compile import LocalBuilder
from warptune.tasks.core.fields import make_geometry
from warptune.tasks.platforms.interpreter.backend import InterpreterBackend
from warptune.tasks.runner.messages import Batch, Job, RunnerSettings
from warptune.tasks.runner.runner import Runner
from warptune.tasks.spec.dataset import make_dataset

TINY, FP8 = {"M": 19, "E": 2, "N": 40, "K": 72, "top_k": 2}, {"dtype": "fp8_w8a8"}
LAYERS = {
    "bfloat16": TINY,
    "float16, skewed, over two ranks": TINY | {"dtype": "float16", "routing": "skewed", "ep": 2},
    "one token": TINY | {"M": 1, "E": 8, "gated": False},
    "FP8 by tensor": TINY | FP8,
    "FP8 by channel": TINY | FP8 | {"M": 3, "per_channel": True},
    "FP8 by block": TINY | FP8 | {"M": 3, "N": 64, "K": 128, "block_n": 64, "block_k": 64},
}
SIZES = ("hidden_size", "num_experts_per_tok", "moe_intermediate_size")
MIXTRAL = {"model_type": "mixtral", "hidden_size": 4096, "intermediate_size": 14336, "num_local_experts": 8}
MIXTRAL |= {"num_experts_per_tok": 2, "torch_dtype": "bfloat16"}
QWEN3 = {"model_type": "qwen3_moe", "num_experts": 128} | dict(zip(SIZES, (4096, 8, 1536), strict=True))
DEEPSEEK = {"model_type": "deepseek_v3", "n_routed_experts": 256} | dict(zip(SIZES, (7168, 8, 2048), strict=True))
DEEPSEEK |= {"n_shared_experts": 1, "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def write_config(folder, model):
    (folder / "config.json").write_text(json.dumps(model))
    return folder / "config.json"


def geometry(operation, layer):
    return wt.Values(make_geometry(operation.fields, layer, "the test"))


def check(folder, operation, layer):
    """The outcome of the default config."""
    backend, g = InterpreterBackend(folder), geometry(operation, layer)
    build = make_build(operation, operation.solvers[0], backend.device)
    compiled = LocalBuilder(folder / "builder").compile(build.compile_job(build.defines(g), build.default))
    job = Job(0, build.name, build.space.config(build.default), "0", build.launches(g, build.default), False, None)
    runner = Runner(backend, {"moe": operation}, RunnerSettings(timeout_s=60), HarmlessWatchdog(folder / "box"))
    batch = Batch(problem=0, operation="moe", geometry=dict(g), jobs=(job,))
    reports = list(runner.run(batch, {"0": compiled.binary}, partial(make_dataset, operation, g)))
    assert reports[-1].failure is None, reports[-1].failure
    return next(outcome for report in reports for outcome in report.outcomes)


def with_wrong_routing(operation):
    """Its first block goes to the next expert."""
    solver, right = operation.solvers[0], operation.solvers[0].prepare

    def prepare(g, c, a):
        tables = right(g, c, a)
        tables["expert_ids"][0] += 1
        return tables

    solver.prepare = prepare
    return operation
