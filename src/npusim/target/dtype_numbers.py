"""The numbers by which schemas and the core name torch's dtypes: those of `c10::ScalarType`."""

DTYPE_NAMES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex32"))),
    **dict(enumerate(("complex64", "complex128", "bool", "qint8", "quint8", "qint32", "bfloat16", "quint4x2"), 9)),
    **dict(enumerate(("float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz"), 23)),
    **dict(enumerate(("uint16", "uint32", "uint64"), 27)),
    **dict(enumerate(("float8_e8m0fnu", "float4_e2m1fn_x2"), 44)),
}
