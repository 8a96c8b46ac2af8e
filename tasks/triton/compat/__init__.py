"""All that warptune uses of Triton's private parts, and assumes of its launcher. A self-test checks it.

Other packages take its names from here. Importing it does not import Triton.
"""

# ruff: noqa: F401
# mypy: implicit-reexport

from warptune.tasks.triton.compat.arguments import (
    DIVISOR,
    Specialisation,
    as_warmup_argument,
    descriptor_flags,
    hidden_arguments,
    is_descriptor,
    make_descriptor,
    specialiser,
    type_name,
)
from warptune.tasks.triton.compat.compiling import (
    Binary,
    Target,
    binary_of,
    compile_by_jit,
    compile_kernel,
    compiler_options,
    small_array_bytes,
    variables_that_change_code,
)
from warptune.tasks.triton.compat.functions import (
    JitParameter,
    as_compiled,
    is_function,
    is_gluon,
    is_kernel,
    is_variadic,
    make_kernel,
    parameters_of,
    scope_of,
    settings_of,
    source_of,
)
from warptune.tasks.triton.compat.interpreter import Described, Typed, interpret, mend_interpreter
from warptune.tasks.triton.compat.routing import route_jit_functions, route_tuners
from warptune.tasks.triton.compat.tuners import (
    Tuner,
    as_one_config_tuner,
    autotuner_class,
    heuristics_of,
    is_config,
    make_config,
    pruned,
    reset,
    time_without_driver,
    tuner_of,
    tuning_key,
    unlaunchable_errors,
    values_of,
)
