"""Records stored by field, so that a compiled loop over them uses SIMD instructions.

A block holds `LANE_COUNT` records as float64 rows, one for each field. The loop copies a record to
the stack, applies ordinary scalar functions to it, and copies it back. LLVM keeps such a copy in
registers, replaces the branches with selects, and processes several records in each instruction.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import extending, njit, types
from numba.core import cgutils

LANE_COUNT = 200  # a constant, so that LLVM can prove that a block's rows do not overlap
# A bounds check is a branch out of the loop, which would prevent its vectorization.
compile_vectorized = njit(cache=True, error_model="numpy", nogil=True, forceinline=True)
intrinsic: Any = extending.intrinsic  # Numba's annotations describe the typing function instead


def to_blocks(records: np.ndarray) -> np.ndarray:
    """Return `records` as (blocks, fields, lanes). `LANE_COUNT` must divide their count."""
    rows = [records[name].reshape(-1, LANE_COUNT) for name in records.dtype.names or ()]
    return np.stack(rows, axis=1, dtype=float)


def from_blocks(blocks: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the records of `dtype` that `to_blocks` stored in `blocks`."""
    return np.rec.fromarrays(list(blocks.swapaxes(0, 1)), dtype).view(np.ndarray).ravel()


def _copy_fields(context: Any, builder: Any, signature: Any, arguments: Any, is_store: bool) -> Any:
    block_type, _, record_type = signature.args
    block, lane, record = arguments
    data = context.make_array(block_type)(context, builder, block).data
    if not is_store:
        record = cgutils.alloca_once(builder, context.get_data_type(record_type))
    for field_index, (name, field_type) in enumerate(record_type.members):
        offset = builder.add(lane, lane.type(field_index * LANE_COUNT))
        element = builder.gep(data, [offset], inbounds=True)
        field = cgutils.get_record_member(
            builder, record, record_type.offset(name), context.get_data_type(field_type)
        )
        if is_store:
            value = context.unpack_value(builder, field_type, field)
            builder.store(context.cast(builder, value, field_type, types.float64), element)
        else:
            value = context.cast(builder, builder.load(element), types.float64, field_type)
            context.pack_value(builder, field_type, value, field)
    return record


@intrinsic
def load_record(_typing_context: Any, block: Any, lane: Any, template: Any) -> Any:
    """Return a copy on the stack of record `lane` of `block`, with the type of `template`."""
    return template(block, types.intp, template), partial(_copy_fields, is_store=False)


@intrinsic
def store_record(_typing_context: Any, block: Any, lane: Any, record: Any) -> Any:
    """Write `record` into `lane` of `block`."""
    return record(block, types.intp, record), partial(_copy_fields, is_store=True)


@intrinsic
def copy_record(_typing_context: Any, record: Any) -> Any:
    """Return a copy of `record` on the stack, where no store of a loop can alias it."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        copy = cgutils.alloca_once(builder, context.get_data_type(record))
        cgutils.raw_memcpy(builder, copy, arguments[0], cgutils.intp_t(1), record.size)
        return copy

    return record(record), generate_code
