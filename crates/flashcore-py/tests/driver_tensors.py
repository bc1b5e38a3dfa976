"""Tensors in memory from the CUDA driver, lent through DLPack's C exchange. They need no CUDA build of PyTorch."""

import ctypes as c

import torch

driver = c.CDLL("libcuda.so.1")


def call(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name


def create(name, *arguments):
    """Calls a function whose first argument receives a handle."""
    handle = c.c_void_p()
    call(name, c.byref(handle), *arguments)
    return handle


call("cuInit", 0)
call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", 0))
NON_BLOCKING = 1
RELAXED = 2
stream = create("cuStreamCreate", NON_BLOCKING)


class DLTensor(c.Structure):
    _fields_ = [
        ("data", c.c_void_p),
        ("device", c.c_int32 * 2),
        ("rank", c.c_int32),
        ("dtype", c.c_uint8 * 4),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    ]


@c.PYFUNCTYPE(c.c_int, c.py_object, c.POINTER(DLTensor))
def describe(tensor, out):
    out[0] = tensor.description
    return 0


@c.PYFUNCTYPE(c.c_int, c.c_int32, c.c_int32, c.POINTER(c.c_void_p))
def current_stream(device_type, ordinal, out):
    out[0] = stream
    return 0


class Managed(c.Structure):
    """With no deleter, since the few that these tests allocate are never freed."""

    _fields_ = [("header", c.c_uint64 * 4), ("tensor", DLTensor)]


allocated = []


@c.CFUNCTYPE(c.c_int, c.POINTER(DLTensor), c.POINTER(c.c_void_p), c.c_void_p, c.c_void_p)
def allocate(prototype, out, context, set_error):
    mode = c.c_int(RELAXED)
    call("cuThreadExchangeStreamCaptureMode", c.byref(mode))
    allocated.append(Managed(tensor=DLTensor(create("cuMemAlloc_v2", c.c_size_t(prototype[0].shape[0])))))
    call("cuThreadExchangeStreamCaptureMode", c.byref(mode))
    out[0] = c.addressof(allocated[-1])
    return 0


VERSION_1_3 = 1 | 3 << 32
FUNCTIONS = [c.cast(function, c.c_void_p) for function in (allocate, None, None, describe, current_stream)]
TABLE = (c.c_void_p * 7)(VERSION_1_3, 0, *FUNCTIONS)
CAPSULE_NAME = b"dlpack_exchange_api"
new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(("PyCapsule_New", c.pythonapi))


class DriverTensor:
    """A copy of a CPU tensor's storage on GPU 0, with the same offset and strides."""

    __dlpack_c_exchange_api__ = new_capsule(TABLE, CAPSULE_NAME, None)

    def __init__(self, host):
        self.host, storage = host, host.untyped_storage()
        self.size, self.host_address = c.c_size_t(storage.nbytes()), c.c_void_p(storage.data_ptr())
        self.address = create("cuMemAlloc_v2", self.size)
        call("cuMemcpyHtoD_v2", self.address, self.host_address, self.size)
        call("cuCtxSynchronize")
        dtype = (2 if host.is_floating_point() else 0, 8 * host.itemsize, 1, 0)
        shape, strides = ((c.c_int64 * host.dim())(*values) for values in (host.shape, host.stride()))
        offset = host.storage_offset() * host.itemsize
        self.description = DLTensor(self.address, (2, 0), host.dim(), dtype, shape, strides, offset)

    def read(self) -> torch.Tensor:
        call("cuStreamSynchronize", stream)
        call("cuMemcpyDtoH_v2", self.host_address, self.address, self.size)
        return self.host
