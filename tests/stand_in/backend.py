"""Building the stand-in accelerator of device.cpp, and making it torch's accelerator.

That cannot be undone, so it takes a process of its own: `pytest --device stand-in`.
"""

import contextlib
import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import torch

NAME = "standin"
COMPILER = shutil.which(os.environ.get("CXX", "c++"))
_SOURCE = Path(__file__).with_name("device.cpp")
_TORCH = Path(torch.__file__).parent
_MIXING_RULE = ctypes.CFUNCTYPE(ctypes.c_bool)


def build(cache):
    """The library's path. It is built once for each source and each version of torch."""
    key = hashlib.sha256(_SOURCE.read_bytes() + f"{torch.__version__}{_TORCH}".encode())
    library = cache / f"{key.hexdigest()[:16]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{_TORCH / 'include'}"]
        linking = [f"-L{_TORCH / 'lib'}", f"-Wl,-rpath,{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
        subprocess.run([COMPILER, *options, _SOURCE, *linking, "-o", partial], check=True)
        partial.replace(library)
    return library


class StandIn:
    """It takes the place of `torch.cuda`, and has the counters and switches of device.cpp."""

    def __init__(self, library):
        torch.utils.rename_privateuse1_backend(NAME)
        self._library = ctypes.CDLL(str(library))
        self.device = torch.device(NAME, 0)
        torch._register_device_module(NAME, self._module())
        self._kernels = torch.library.Library("aten", "IMPL")
        self._kernels.impl("_has_compatible_shallow_copy_type", _is_dense_pair, "PrivateUse1")
        for name, kernel in _COMPOSITES.items():
            self._kernels.impl(name, kernel, "AutogradPrivateUse1")

    def counter(self, name):
        return ctypes.c_int64.in_dll(self._library, name)

    def switch(self, name):
        return ctypes.c_bool.in_dll(self._library, name)

    def allow_mixing(self, when):
        """An operation with CPU operands goes through if `when()` is true."""
        self._rule = _MIXING_RULE(when)
        address = ctypes.cast(self._rule, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(self._library, "may_mix_devices").value = address

    def _module(self):
        generator = torch.Generator(self.device)
        self._library.set_default_generator(ctypes.c_void_p(generator._cdata))

        def reset_peak(device=None):
            self.counter("peak_bytes").value = self.counter("bytes_in_use").value

        module = types.ModuleType(NAME)
        vars(module).update(
            is_available=lambda: True,
            is_initialized=lambda: True,
            _is_in_bad_fork=lambda: False,
            device=lambda index: contextlib.nullcontext(),
            device_count=lambda: 1,
            current_device=lambda: 0,
            synchronize=lambda device=None: None,
            get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
            manual_seed_all=generator.manual_seed,
            default_generators=(generator,),
            get_rng_state=lambda device=None: generator.get_state(),
            set_rng_state=lambda state, device=None: generator.set_state(state),
            memory_allocated=lambda device=None: self.counter("bytes_in_use").value,
            max_memory_allocated=lambda device=None: self.counter("peak_bytes").value,
            reset_peak_memory_stats=reset_peak,
        )
        return module


def _is_dense_pair(first, second):
    """With this, `Module.to` keeps the parameter objects, as it does for CUDA."""
    return first.layout == second.layout == torch.strided and not (first.is_meta or second.is_meta)


def _dropout(inputs, p, train):
    """The CPU's kernel takes no generator, so it would draw from the CPU's."""
    noise = torch.empty_like(inputs).bernoulli_(1 - p)
    return inputs * (noise / (1 - p)), noise.bool()


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    write, keep, candidate, show = (from_input + from_hidden).chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    reset, keep, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
    candidate = (from_input.chunk(3, 1)[2] + reset * from_hidden.chunk(3, 1)[2]).tanh()
    return candidate + keep * (hidden - candidate), hidden.new_empty(0)


# torch sends an accelerator these fused operations.
_COMPOSITES = {
    "native_dropout": _dropout,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}

if __name__ == "__main__" and COMPILER:  # CI builds the library into pytest's cache ahead of time.
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    build(folder)
