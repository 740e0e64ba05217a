"""The kinds of a node's attributes."""

from torch_npu.dynamo.torchair.ge._absent import node_maker

__all__ = [
    *("Bool", "DataType", "Float", "Int", "Str"),
    *("ListBool", "ListDataType", "ListFloat", "ListInt", "ListStr", "ListListFloat", "ListListInt"),
]

globals().update({name: node_maker(f"attr.{name}") for name in __all__})
