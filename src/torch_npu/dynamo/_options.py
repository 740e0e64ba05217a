"""The settings of the `torchair` and `npugraph_ex` compilers. All are checked; `_backend` says which have an effect."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from npusim.graphs.capture import ERROR_MODES
from npusim.rules.notices import warn_once


class Kind(NamedTuple):
    default: Any
    accepts: Callable[[Any], bool]
    expected: str
    writes_files: bool = False  # on the chip, once it is changed


def one_of(*choices: Any) -> Kind:
    """The first is the default."""
    return Kind(choices[0], lambda value: value in choices, f"one of {list(choices)}")


def of_type(kind: type, default: Any = None) -> Kind:
    return Kind(default, lambda value: value is None or isinstance(value, kind), f"a {kind.__name__}")


def at_least(least: int, default: int | None) -> Kind:
    return Kind(default, lambda value: type(value) is int and value >= least, f"an integer from {least}")


def dump(kind: Kind) -> Kind:
    return kind._replace(writes_files=True)


ON, OFF = one_of(True, False), one_of(False, True)
ANYTHING, TEXT, FOLDER = of_type(object), of_type(str), of_type(str, "./")
PASS = Kind(None, lambda value: value is None or callable(value), "a function of (gm, example_inputs, config)")
STAGE = one_of("optimized", "original")


def each(kind: Kind, names: str) -> dict[str, Kind]:
    return dict.fromkeys(names.split(), kind)


class Option:
    """Reading a setting gives this. As upstream's, its `value` spells switches "1" and "0"."""

    def __init__(self, kind: Kind) -> None:
        self.kind, self.setting = kind, kind.default

    def __bool__(self) -> bool:
        return bool(self.setting)

    @property
    def value(self) -> Any:
        return str(int(self.setting)) if isinstance(self.setting, int) else self.setting


class Options:
    """A tree of settings that refuses unknown names and values."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        vars(self).update({name: (Option if isinstance(k, Kind) else Options)(k) for name, k in table.items()})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"There is no option {name!r}. Choose from {', '.join(vars(self))}.")

    def __setattr__(self, name: str, value: Any) -> None:
        option = vars(self).get(name)
        if not isinstance(option, Option):
            raise ValueError(f"Invalid option {name!r}. Choose from {', '.join(vars(self))}.")
        if not option.kind.accepts(value):
            raise ValueError(f"Option {name!r} must be {option.kind.expected}, but is {value!r}.")
        if option.kind.writes_files and value:
            warn_once(f"npusim has no graph engine, so the option {name}={value!r} writes no file.")
        option.setting = value


NPUGRAPH_EX = {
    **each(ON, "reuse_graph_pool_in_same_fx clone_input pattern_fusion_pass"),
    **each(ON, "remove_noop_ops remove_cat_ops inplace_pass input_inplace_pass"),
    **each(OFF, "force_eager force_recapture clone_output frozen_parameter deadlock_check super_kernel_optimize"),
    **each(OFF, "static_kernel_compile disable_static_kernel_compile_cache"),
    **each(PASS, "post_grad_custom_pre_pass post_grad_custom_post_pass"),
    **each(of_type(dict), "super_kernel_optimize_options super_kernel_debug_options"),
    "mode": one_of("npugraph_ex"),
    "use_graph_pool": of_type(tuple),
    "capture_limit": at_least(1, 64),
    "capture_error_mode": one_of(*ERROR_MODES),
    "dump_tensor_data": dump(OFF),
    "data_dump_stage": STAGE,
    "data_dump_dir": FOLDER,
    "_vllm_aclnn_static_kernel_sym_index": at_least(0, 0),
    "_vllm_aclnn_static_kernel_sym_range": of_type(list),
}

TORCHAIR = {
    "mode": one_of("max-autotune", "reduce-overhead", "npugraph_ex"),
    **each(PASS, "post_grad_custom_pre_pass post_grad_custom_post_pass"),
    "aclgraph_config": {"use_custom_pool": of_type(tuple)},
    "aoe_config": {"aoe_mode": one_of(None, "2"), "work_path": FOLDER, "aoe_config_file": TEXT},
    "debug": {
        **each(OFF, "run_eagerly deadlock_check"),
        "graph_dump": {"type": dump(one_of(None, "txt", "pbtxt", "py")), "path": TEXT},
        "data_dump": {"type": dump(one_of(None, "npy")), "path": TEXT, "filter": ANYTHING},
        "fx_summary": {"type": dump(one_of(None, "csv")), "path": TEXT, "skip_compile": ON},
        "aclgraph": {
            **each(OFF, "disable_reinplace_inplaceable_ops_pass disable_reinplace_input_mutated_ops_pass"),
            **each(OFF, "disable_mempool_reuse_in_same_fx enable_output_clone"),
            **each(ON, "clone_input remove_cat_ops"),
            "static_capture_size_limit": at_least(1, 64),
        },
    },
    "dump_config": {
        **each(TEXT, "dump_step dump_layer dump_config_path"),
        "enable_dump": dump(OFF),
        "quant_dumpable": OFF,
        "dump_path": FOLDER,
        "dump_mode": one_of("all", "input", "output"),
        "dump_data": one_of("tensor", "stats"),
        "data_dump_stage": STAGE,
    },
    "experimental_config": {
        **each(ON, "keep_inference_input_mutations enable_view_optimize remove_noop_ops pattern_fusion_pass"),
        **each(OFF, "cc_parallel_enable memory_efficiency frozen_parameter npu_fx_pass enable_ref_data"),
        **each(OFF, "tiling_schedule_optimize aot_config_enable_joint_graph"),
        "aot_config_output_loss_index": at_least(0, 0),
        "static_model_ops_lower_limit": at_least(-1, None),
        "jit_compile": one_of("auto"),
        "topology_sorting_strategy": one_of("DFS", "BFS", "RDFS", "StableRDFS"),
        "aclgraph": {
            **each(OFF, "_aclnn_static_shape_kernel _super_kernel_optimize"),
            **each(of_type(dict), "_super_kernel_optimize_options _super_kernel_debug_options"),
            "_aclnn_static_shape_kernel_build_dir": TEXT,
            "_aclnn_static_shape_kernel_sym_value_range": of_type(list),
            "_aclnn_static_shape_kernel_sym_index": at_least(0, 0),
        },
    },
    "export": {
        "export_mode": dump(OFF),
        "export_path_dir": FOLDER,
        "experimental": each(OFF, "enable_record_nn_module_stack auto_atc_config_generated enable_lite_export"),
    },
    "fusion_config": {"fusion_switch_file": TEXT},
    "ge_config": {
        **each(one_of(None, True, False), "oo_constant_folding oo_dead_code_elimination"),
        **each(TEXT, "aicore_num optimization_switch"),
        "enable_single_stream": OFF,
        "oo_level": one_of("O3", "O1"),
        "export_compile_stat": one_of("2", "0", "1"),
    },
    "inference_config": {"dynamic_gears_merge_policy": one_of("zip", "product")},
}
