"""Prints a figure beside its target, in the form that scripts/gpu-checks gathers."""


def report(is_met, figure, target):
    print(f"{'met' if is_met else 'missed'}: {figure}; target: {target}", flush=True)
