"""Sharing compiled programs between the runs of one process, such as the seeds of a sweep."""

import jax

_last: dict[str, tuple[object, jax.stages.Compiled]] = {}


def compiled(traced: jax.stages.Traced) -> jax.stages.Compiled:
    """Compiles, unless the last function of this name gave the very same program.

    The program is compared and not the config, for in a notebook the code may have changed.
    """
    lowered = traced.lower()
    program = lowered.as_text(), lowered.in_tree, lowered.out_tree
    if traced.fun_name not in _last or _last[traced.fun_name][0] != program:
        _last[traced.fun_name] = program, lowered.compile()
    return _last[traced.fun_name][1]
