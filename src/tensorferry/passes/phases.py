"""The passes in the order in which they run, phase by phase."""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from tensorferry.errors import catching_bugs
from tensorferry.ir.graph import Graph, Program
from tensorferry.ir.printer import graph_text
from tensorferry.ir.rewrite import Rule, adopt, rewrite
from tensorferry.ir.verifier import verify
from tensorferry.passes.canonicalize.channels_first import move_channels_first
from tensorferry.passes.canonicalize.control_flow import fill_lists_in_place, tidy_blocks
from tensorferry.passes.canonicalize.convolutions import absorb_padding, drop_unit_axis, recover_dilation
from tensorferry.passes.canonicalize.dropout import recover_dropout
from tensorferry.passes.canonicalize.permutes import sink_permutes
from tensorferry.passes.fuse.attention import recover_attention
from tensorferry.passes.fuse.guards import guard_gelu
from tensorferry.passes.recover.activations import recover_activation, recover_leaky_activation
from tensorferry.passes.recover.biases import absorb_bias
from tensorferry.passes.recover.constants import fold_all, fold_arithmetic, protect_outputs
from tensorferry.passes.recover.keras_norms import recover_keras_norms
from tensorferry.passes.recover.layers import recover_layers
from tensorferry.passes.recover.linear import recover_linear
from tensorferry.passes.recover.norms import recover_norm
from tensorferry.passes.recover.other_norms import recover_group_norm, recover_rms_norm
from tensorferry.passes.recover.plain_convolutions import avoid_crashing_kernel, recover_convolution
from tensorferry.passes.recover.recurrent_calls import recover_recurrent_calls
from tensorferry.passes.recover.recurrent_loops import recover_recurrent
from tensorferry.passes.recover.statistics import settle_weights
from tensorferry.passes.select.byte_tables import tabulate_bytes
from tensorferry.passes.select.empty_reshapes import allow_empty_reshapes
from tensorferry.passes.select.epilogues import fuse_epilogues
from tensorferry.passes.select.exact import keep_whole_numbers
from tensorferry.passes.select.folding import remove_dropout
from tensorferry.passes.select.in_place import work_in_place
from tensorferry.passes.select.integer_products import multiply_integers_on_cpu
from tensorferry.passes.select.kernels import choose_kernels, pad_inside_pool
from tensorferry.passes.select.learned import find_learned_weights
from tensorferry.passes.select.optimizations import fold_norms, fold_padding, give_up_training
from tensorferry.passes.select.plain_calls import use_plain_call
from tensorferry.passes.select.plain_spellings import use_plain_spelling
from tensorferry.passes.select.projections import join_projections
from tensorferry.passes.select.traceable import spell_for_tracing
from tensorferry.terminal import stage


class Pass(NamedTuple):
    name: str
    run: Callable[[Program], None]


def _on_program(run: Callable[[Program], None]) -> Pass:
    return Pass(run.__name__, run)


def _on_graph(run: Callable[[Graph], None]) -> Pass:
    return Pass(run.__name__, lambda program: run(program.graph))


def _on_nodes(*rules: Rule) -> Pass:
    return Pass(", ".join(rule.__name__ for rule in rules), lambda program: rewrite(program.graph, *rules))


_PHASES = {
    # The front end has inlined functions and applied the rules.
    "import": [_on_graph(adopt)],
    # The builder has cancelled neighbouring permutes, and goes on doing so in every pass.
    "canonicalize": [_on_graph(tidy_blocks), _on_nodes(drop_unit_axis, recover_dilation, recover_dropout)],
    "recover": [
        _on_program(recover_recurrent),
        _on_nodes(recover_norm, recover_group_norm, recover_rms_norm, recover_activation),
        _on_program(settle_weights),
        _on_program(recover_keras_norms),
        # Norms come first, since a frozen one is arithmetic on constants.
        _on_nodes(fold_arithmetic, recover_linear),
        _on_program(move_channels_first),
        # Not earlier: norms are recognised in the author's layout, and bring permutes of their own.
        _on_program(sink_permutes),
        _on_nodes(absorb_bias, absorb_padding, recover_leaky_activation),
        _on_nodes(recover_convolution),
        _on_nodes(avoid_crashing_kernel),
        _on_program(recover_recurrent_calls),
        _on_program(recover_layers),
    ],
    "fuse": [_on_nodes(recover_attention), _on_nodes(guard_gelu)],
    "select": [
        _on_nodes(use_plain_call),
        _on_nodes(pad_inside_pool),
        _on_graph(allow_empty_reshapes),
        # What is left of the constants either trains, or is stored in the layout in which it is used.
        _on_program(find_learned_weights),
        _on_nodes(fold_all),
        _on_nodes(use_plain_spelling, multiply_integers_on_cpu),
        _on_graph(tidy_blocks),
        _on_graph(fill_lists_in_place),
        _on_graph(protect_outputs),
        _on_program(keep_whole_numbers),
        _on_graph(spell_for_tracing),
    ],
}
_FAST_KERNELS = [
    _on_nodes(tabulate_bytes),
    _on_program(give_up_training),
    _on_nodes(remove_dropout),
    _on_program(fold_norms),
    _on_program(fold_padding),
    _on_graph(join_projections),
    _on_graph(choose_kernels),
    _on_graph(fuse_epilogues),
    _on_graph(work_in_place),
]


def improve(program: Program, *, optimize: bool = False) -> None:
    """Run the phases, and verify the graph after each.

    TENSORFERRY_PRINT_PHASES lists phases after which the graph goes to stderr, or is "all".
    TENSORFERRY_VERIFY_PASSES=1 verifies it after each pass.
    """
    printed = os.environ.get("TENSORFERRY_PRINT_PHASES", "").split(",")
    verifies_each = os.environ.get("TENSORFERRY_VERIFY_PASSES") == "1"
    phases = _PHASES | {"select": _PHASES["select"] + _FAST_KERNELS} if optimize else _PHASES
    for phase, passes in phases.items():
        for step in stage(phase, passes):
            with catching_bugs(f"in {step.name}"):
                step.run(program)
                if verifies_each:
                    verify(program)
        if phase in printed or "all" in printed:
            print(f"# after {phase}\n{graph_text(program.graph)}\n", file=sys.stderr)
        with catching_bugs(f"after {phase}"):
            verify(program)
