from elastic_comm.core.calls import TYPE_NAMES, dtype_of

DTYPES = tuple(map(dtype_of, range(len(TYPE_NAMES))))
NARROW_FLOATS = frozenset(d for d in DTYPES if "float" in d.name and d.itemsize < 4)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
