"""Where the modules and names of npusim 0.1.0 are now. They keep working under their old paths."""

import functools
import pkgutil
from types import ModuleType
from typing import Any

from npusim.integration import imports

# Below `npusim`. A package's submodules move with it.
MODULES = {
    "aten": "ops.aten",
    "autoload": "integration.autoload",
    "backend": "integration.startup",
    "cann_settings": "device.cann_settings",
    "check": "tools.check",
    "check.places": "rules.places",
    "chips": "target.chips",
    "cli": "tools.cli",
    "compat": "device.compat",
    "core": "device.core",
    "core.plans": "device.plans",
    "dtensor": "integration.dtensor",
    "dtypes": "numerics.dtypes",
    "errors": "target.errors",
    "flops": "ops.flops",
    "formats": "device.formats",
    "hccl.ordering": "tools.check.collectives",
    "imports": "integration.imports",
    "installation": "target.installation",
    "launch": "tools.launch",
    "machine": "target.machine",
    "memory": "device.memory",
    "ops.attention.core": "numerics.attention.core",
    "ops.attention.dropout": "numerics.attention.dropout",
    "ops.attention.layouts": "numerics.attention.layouts",
    "ops.attention.positions": "numerics.attention.positions",
    "ops.attention.tiles": "numerics.attention.tiles",
    "ops.bits": "numerics.bits",
    "ops.graph_tools": "graphs.graph_tools",
    "ops.moe.permutation": "numerics.permutation",
    "ops.preconditions": "ops.limits",
    "ops.quant.microscaling": "numerics.quant.microscaling",
    "ops.quant.number_formats": "ops.quant.chip_formats",
    "ops.quant.packing": "numerics.quant.packing",
    "ops.quant.products": "numerics.quant.products",
    "ops.quant.quantiser": "numerics.quant.quantiser",
    "ops.rotary.core": "numerics.rotary",
    "ops.sizes": "numerics.sizes",
    "options": "device.options",
    "patches": "integration.patches",
    "pytest_plugin": "tools.pytest_plugin",
    "random": "device.random",
    "rules.atb": "ops.attention.atb.rank",
    "rules.cann": "ops.cann",
    "rules.capture": "graphs.rules",
    "rules.catalogue": "integration.catalogue",
    "rules.copies": "ops.aten.rules.copies",
    "rules.detours": "ops.aten.rules.detours",
    "rules.fallbacks": "ops.aten.rules.fallbacks",
    "rules.float64": "ops.aten.rules.float64",
    "rules.kernels": "ops.aten.rules.kernels",
    "rules.private_formats": "ops.aten.rules.internal_formats",
    "rules.saturation": "ops.aten.rules.saturation",
    "rules.situations": "ops.aten.rules.situations",
    "runtime": "device.runtime",
    "sharing": "integration.sharing",
    "smi": "tools.smi",
    "streams": "device.streams",
    "weights": "integration.weights",
}

# module: {where its names went: the names, as `name` or `old=new`}
_RELEASED = "integration.released"
_NUMBER_FORMATS = """INT4 UINT8 INT16 INT32 E4M3 E5M2 HIFLOAT8 E2M1 E1M2 E8M0 FLOAT8 FLOAT4 BYTE_FORMATS encode
    round_to_integer store_integers_"""
NAMES: dict[str, dict[str, str]] = {
    "aten": {_RELEASED: "register_all=start_up"},
    "aten.dispatch": {"ops.aten.dispatch": "register_kernels=register"},
    "backend": {_RELEASED: "register=start_up"},
    "compat": {
        _RELEASED: "let_dtensors_detach keep_matmul_symbolic=start_up register_fake",
        "integration.patches.cuda": "settle_triton_probes",
    },
    "core.plans": {"device.calls": "find_overload", _RELEASED: "Judge"},
    "dtensor.dispatch": {_RELEASED: "handlers"},
    "errors": {"rules.notices": "warn_once"},
    "formats": {"device.formats": "is_private=is_internal"},
    "graphs.recorder": {_RELEASED: "Key"},
    "ops": {_RELEASED: "register_all=start_up"},
    "ops.bodies": {"numerics.blocks": "blocks blockwise has_values"},
    "ops.collective.deployment": {_RELEASED: "CANN_PAGE"},
    "ops.collective.groups": {_RELEASED: "GroupSizes mc2_page"},
    "ops.collective.products": {_RELEASED: "Matrix require_two_matrices"},
    "ops.matmul.experts": {
        _RELEASED: """Expert grouped_columns grouped_rows is_mx=is_one_byte splits_bytes stored_format token_scales
            unpack values_per_element weight_format"""
    },
    "ops.matmul.grouped_rules": {_RELEASED: "check_dtypes check_layout"},
    "ops.preconditions": {
        "numerics.preconditions": "given require_broadcast require_choice require_rank require_shape require_within",
        "rules.rule": "Limit=Rule",
        _RELEASED: "SameDtype",
    },
    "ops.quant.arguments": {_RELEASED: "cann_page"},
    "ops.quant.number_formats": {"numerics.quant.number_formats": _NUMBER_FORMATS},
    "ops.quant.operands": {_RELEASED: "Operand is_mx operand scaled_product"},
    "ops.registry": {"device.calls": "library"},
    "ops.sparse.limits": {_RELEASED: "OPTIONAL_WINDOW WINDOW"},
    "patches": {_RELEASED: "apply=start_up", "integration.patches.groups": "apply_for_hccl"},
}


def _look_up(module: ModuleType, homes: dict[str, str], name: str) -> Any:
    for home, names in homes.items():
        for old, _, new in (word.partition("=") for word in names.split()):
            if old == name:
                return pkgutil.resolve_name(f"npusim.{home}:{new or old}")
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


def _keep_names(homes: dict[str, str], module: ModuleType) -> None:
    vars(module)["__getattr__"] = functools.partial(_look_up, module, homes)


def install() -> None:
    for old, new in MODULES.items():
        imports.alias(f"npusim.{old}", f"npusim.{new}")
    for old, homes in NAMES.items():
        imports.when_imported(imports.real_name(f"npusim.{old}"), functools.partial(_keep_names, homes))
