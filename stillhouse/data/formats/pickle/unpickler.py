"""A restricted unpickler that reads numpy arrays without calling anything the pickle refers to.

Even numpy's constructors can be made to dereference pointers from the file. Their names therefore
resolve to stubs that only record their arguments, and arrays are built afterwards from raw bytes.
"""

import pickle
import re
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

from stillhouse.data.codec.limits import check_size_limits
from stillhouse.data.codec.streams import (
    READ_CHUNK_BYTES,
    check_declared_size,
    get_max_decompressed_size,
    read_exactly,
)
from stillhouse.utils.errors import StillhouseError

# A two-byte memo reference can repeat an object of any size, so the expanded size of a pickle is
# limited to `_BASE_BUDGET_BYTES + _MAX_EXPANSION_RATIO * bytes_read`.
_BASE_BUDGET_BYTES = 2**24
_MAX_EXPANSION_RATIO = 16
_BYTES_PER_REFERENCE = 16

# The opcodes that build sets or instances of classes.
_FORBIDDEN_OPCODES = (
    pickle.ADDITEMS + pickle.FROZENSET + pickle.NEWOBJ + pickle.NEWOBJ_EX + pickle.OBJ + pickle.INST
)


class _DtypeStub:
    """Records the arguments and the state of a `numpy.dtype`."""

    byte_order: Any = "="

    def __init__(self, type_code: Any, *_: Any) -> None:
        self.type_code = type_code

    def __setstate__(self, state: Any) -> None:
        self.byte_order = state[1]


def _build_dtype(stub: Any) -> np.dtype:
    """Build a numeric or fixed-width string dtype. Any other could hold pointers."""
    type_string = to_str(stub.byte_order) + to_str(stub.type_code)
    if not re.fullmatch(r"[<>|=][biufSU]\d+", type_string):
        raise ValueError(f"an array has the dtype {type_string!r}; save a numeric or string dtype")
    return np.dtype(type_string)


class ArrayStub:
    """Records the state of a `numpy.ndarray`: shape, dtype, Fortran order and data."""

    def __init__(self, *_: Any) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state[-4:]  # drops the optional leading version number

    def build(self) -> np.ndarray:
        """Return the array as a view of the recorded bytes."""
        shape, dtype_stub, fortran_order, content = self.state
        values = np.frombuffer(content, dtype=_build_dtype(dtype_stub))
        return values.reshape(shape, order="F" if fortran_order else "C")


def _make_array_stub(
    content: Any, dtype_stub: Any, shape: Any, order: Any, axis_order: Any = None
) -> ArrayStub:
    if axis_order is not None:
        raise ValueError("an array has permuted axes; save np.ascontiguousarray(x)")
    stub = ArrayStub()
    stub.state = (shape, dtype_stub, order == "F", content)
    return stub


def _build_scalar(dtype_stub: Any, content: Any) -> Any:
    return np.frombuffer(content, _build_dtype(dtype_stub), 1)[0].item()


def _encode_latin1(string: Any, _encoding: Any) -> bytes:
    return str.encode(string, "latin1")


_ALLOWED_GLOBALS = {
    "numpy.ndarray": ArrayStub,
    "numpy.dtype": _DtypeStub,
    "numpy.core.multiarray._reconstruct": ArrayStub,
    "numpy.core.multiarray.scalar": _build_scalar,
    "numpy.core.numeric._frombuffer": _make_array_stub,
    "_codecs.encode": _encode_latin1,  # protocols 0 to 2 represent bytes with this call
}


class _BoundedReader:
    """A stream wrapper that counts the bytes read and rejects lengths the file cannot hold."""

    def __init__(self, path: Path, stream: IO[bytes]) -> None:
        self._path = path
        self._stream = stream
        self._available_bytes = get_max_decompressed_size(path)
        self.bytes_read = 0

    def readline(self) -> bytes:
        line = self._stream.readline()
        self.bytes_read += len(line)
        return line

    def read(self, byte_count: int, /) -> Any:
        self.bytes_read += byte_count
        if byte_count > READ_CHUNK_BYTES:
            check_declared_size(self._path, byte_count, self._available_bytes)
            return read_exactly(self._stream, byte_count).data
        content = self._stream.read(byte_count)
        if len(content) < byte_count:
            raise EOFError("the pickle ends early")
        return content


# This extends the Python implementation, because the C one sizes its memo by indices in the file.
class _RestrictedUnpickler(pickle._Unpickler):
    stack: list[Any]

    def __init__(self, path: Path, stream: IO[bytes]) -> None:
        self._path = path
        self._reader = _BoundedReader(path, stream)
        self._expanded_bytes = 0
        super().__init__(self._reader, encoding="bytes")

    def load(self) -> Any:
        result = super().load()
        # Count an object once for each reference to it, because each use may copy it.
        self._expanded_bytes = 0
        pending = [result]
        while pending:
            children = _get_children(pending.pop())
            self._charge_expansion_budget(children)
            pending.extend(
                child for child in children if isinstance(child, ArrayStub | dict | list | tuple)
            )
        return result

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        stub = _ALLOWED_GLOBALS.get(qualified_name.replace("numpy._core", "numpy.core"))
        if stub is None:
            raise StillhouseError(
                f"{self._path} would run {qualified_name}, and Stillhouse runs no code from a "
                "pickle. Save numpy arrays in a tuple, list or dict.",
                reason="unsafe_pickle",
            )
        return stub

    def _charge_expansion_budget(self, items: Any) -> None:
        self._expanded_bytes += _BYTES_PER_REFERENCE * len(items)
        self._expanded_bytes += sum(
            len(item) for item in items if isinstance(item, str | bytes | memoryview)
        )
        budget_bytes = _BASE_BUDGET_BYTES + _MAX_EXPANSION_RATIO * self._reader.bytes_read
        if self._expanded_bytes > budget_bytes:
            raise StillhouseError(
                f"{self._path} refers to the same data repeatedly, and would expand to far more "
                "memory than its file size. Save each image and label once, in numpy arrays.",
                reason="pickle_expansion_limit",
            )

    def _update_top_dict(self, items: list[Any]) -> None:
        """Add alternating keys and values to the dict on top of the stack."""
        keys = items[::2]
        # Hashing a tuple recurses, which takes exponential time if its items are shared.
        if not all(isinstance(key, str | bytes | int) for key in keys):
            raise ValueError("a dict key is not a string or an integer")
        self.stack[-1].update(zip(keys, items[1::2], strict=True))

    def _load_reduce(self) -> None:
        arguments = self.stack[-1]
        self._charge_expansion_budget(arguments)
        self.load_reduce()  # type: ignore[attr-defined]

    def _load_setitem(self) -> None:
        value = self.stack.pop()
        key = self.stack.pop()
        self._update_top_dict([key, value])

    def _load_setitems(self) -> None:
        items = self.pop_mark()  # type: ignore[attr-defined]
        self._update_top_dict(items)

    def _load_dict(self) -> None:
        items = self.pop_mark()  # type: ignore[attr-defined]
        self.stack.append({})
        self._update_top_dict(items)

    def _reject_opcode(self) -> None:
        raise ValueError("it holds sets or objects; save numpy arrays in a tuple, list or dict")

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        # The handler of BYTEARRAY8 allocates before it reads; that of BINBYTES8 does not.
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]],
        pickle.REDUCE[0]: _load_reduce,
        pickle.SETITEM[0]: _load_setitem,
        pickle.SETITEMS[0]: _load_setitems,
        pickle.DICT[0]: _load_dict,
        **dict.fromkeys(_FORBIDDEN_OPCODES, _reject_opcode),
    }


def _get_children(value: Any) -> Any:
    if isinstance(value, ArrayStub):
        return value.state or ()
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    return ()


def load_restricted(path: Path, stream: IO[bytes]) -> Any:
    """Load the next pickle from `stream`, with an `ArrayStub` in place of each numpy array.

    Args:
        path: The file that `stream` reads. Its size bounds the lengths that the pickle declares.
        stream: The decompressed content. It is left positioned after the pickle.

    Raises:
        StillhouseError: If the pickle refers to a global that is not allowed, or expands too far.
            A malformed pickle raises other types, which `wrap_read_errors` converts.
    """
    return _RestrictedUnpickler(path, stream).load()


def to_str(value: Any) -> str:
    """Convert an unpickled key or name to str. Python 2 strings are unpickled as bytes."""
    if isinstance(value, bytes):
        return value.decode("latin1")
    if not isinstance(value, str | int):
        raise ValueError(f"expected a string, found a {type(value).__name__}")
    return str(value)


def to_array(value: Any, path: Path) -> np.ndarray:
    """Convert an `ArrayStub`, or a flat sequence of numbers, strings or stubs, to one array.

    Raises:
        ValueError: If `value` is anything else.
        StillhouseError: If the stacked arrays would exceed the size limit.
    """
    if isinstance(value, ArrayStub):
        return value.build()
    if not isinstance(value, list | tuple):
        raise ValueError(f"expected an array, found a {type(value).__name__}")
    if all(isinstance(item, int | float) for item in value):
        return np.array(value)
    if all(isinstance(item, str | bytes) for item in value):
        return np.array([to_str(item) for item in value], dtype=object)
    if not all(isinstance(item, ArrayStub) for item in value):
        raise ValueError("it holds nested lists; save numpy arrays")
    arrays = [stub.build() for stub in value]
    check_size_limits(path, sum(array.nbytes for array in arrays))
    return np.stack(arrays)
