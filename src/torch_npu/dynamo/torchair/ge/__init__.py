"""The names that a converter for CANN's graph engine is written with.

No such graph is built here: a compiled program runs its operators as they are. So a converter can be defined and
registered, and is never called. Whatever would add a node to the graph raises.
"""

from enum import Enum, IntEnum

from npusim.device import formats
from torch_npu.dynamo.torchair.ge import attr
from torch_npu.dynamo.torchair.ge._absent import node_maker

__all__ = ["Cast", "Clone", "Const", "DataType", "Format", "Tensor", "TensorSpec", "attr", "custom_op"]

# In the order of their numbers. The sixth number is not used.
_DATA_TYPES = """FLOAT FLOAT16 INT8 INT32 UINT8 - INT16 UINT16 UINT32 INT64 UINT64 DOUBLE BOOL STRING DUAL_SUB_INT8
    DUAL_SUB_UINT8 COMPLEX64 COMPLEX128 QINT8 QINT16 QINT32 QUINT8 QUINT16 RESOURCE STRING_REF DUAL VARIANT BF16
    UNDEFINED INT4 UINT1 INT2 UINT2 COMPLEX32 HIFLOAT8 FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E8M0 FLOAT6_E3M2 FLOAT6_E2M3
    FLOAT4_E2M1 FLOAT4_E1M2 MAX"""

DataType = IntEnum("DataType", {f"DT_{name}": n for n, name in enumerate(_DATA_TYPES.split()) if name != "-"})  # type: ignore[misc]
Format = Enum("Format", {f"FORMAT_{layout.name}": layout.value for layout in formats.Format})  # type: ignore[misc]


class Tensor:
    """For a converter's annotations."""

    __init__ = node_maker("Tensor")


class TensorSpec:
    """For a converter's annotations."""

    __init__ = node_maker("TensorSpec")


Cast, Clone, Const, custom_op = map(node_maker, ("Cast", "Clone", "Const", "custom_op"))
