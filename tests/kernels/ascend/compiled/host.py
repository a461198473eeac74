"""Runs the Linalg IR that Triton-Ascend emits on this CPU, by way of MLIR and LLVM.

This is the input of the vendor's compiler. It shows what Triton-Ascend made of each mask, address
and cast, and nothing of the memory plan or the synchronisation that come later.
"""

import contextlib
import ctypes
import functools
import mmap
import re
import subprocess
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
import triton

from ..cores import Cores
from .compiler import lower, variant_of

LLVM = Path("/usr/lib/llvm-19")
needs_mlir = pytest.mark.skipif(
    not (LLVM / "bin/mlir-opt").exists(), reason="install Debian's mlir-19-tools and libmlir-19"
)
_LOWERING = (
    "canonicalize",
    "convert-elementwise-to-linalg",
    "empty-tensor-to-alloc-tensor",
    "one-shot-bufferize=allow-return-allocs-from-loops",
    "convert-bufferization-to-memref",
    "buffer-hoisting",
    "buffer-loop-hoisting",  # nothing frees a tile, so it must not be allocated for each row
    "convert-linalg-to-loops",
    "expand-strided-metadata",
    "lower-affine",
    "convert-scf-to-cf",
    "convert-math-to-llvm",
    "finalize-memref-to-llvm",
    "convert-arith-to-llvm",
    "convert-func-to-llvm",
    "convert-cf-to-llvm",
    "reconcile-unrealized-casts",
)
_SCALARS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}
_GATHER_CALL = re.compile(
    r"(%\w+) = func.call @triton_gather\w*\((%\w+), (%\w+), %\w+\) : \((\S+), (\S+), i32\).*"
)
_GATHER = r"""\1 = tensor.generate {
^bb0(%lane: index):
  %wanted = tensor.extract \3[%lane] : \5
  %place = arith.index_cast %wanted : i32 to index
  %found = tensor.extract \2[%place] : \4
  tensor.yield %found : ELEMENT
} : \4"""

_libc = ctypes.CDLL(None)
_running = []


class RunsAsThreads(Exception):
    """A SIMT kernel goes to the vendor's compiler as Triton IR, and has no Linalg IR."""


@ctypes.CFUNCTYPE(None)
def _barrier():
    _running[-1].barrier()


@functools.cache
def _load_runtime():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in ("float16_utils", "c_runner_utils"):
        llvm.load_library_permanently(str(LLVM / f"lib/libmlir_{name}.so.19.1"))
    llvm.add_symbol("barrier_of_cores", ctypes.cast(_barrier, ctypes.c_void_p).value)


def linalg_of(variant):
    """The kernel's IR, with standard operations in place of the vendor's gather and barrier."""
    if variant.is_simt:
        raise RunsAsThreads(variant.name)
    source = re.sub(r" \{input_precis[^}]*}", "", lower(variant))
    source = re.sub(r"func.func private @triton_gather.*", "", source)
    source = _GATHER_CALL.sub(
        lambda call: call.expand(_GATHER).replace("ELEMENT", call[4].split("x")[-1][:-1]), source
    )
    source = re.sub(r"hivm.hir.sync_block.*", "func.call @barrier_of_cores() : () -> ()", source)
    return source.replace("module {", "module {\nfunc.func private @barrier_of_cores()", 1)


class Program:
    def __init__(self, variant, source):
        _load_runtime()
        steps = (f"--{step}" for step in _LOWERING)
        lowered = _pipe(source, "mlir-opt", "--mlir-disable-threading", *steps)
        module = llvm.parse_assembly(_pipe(lowered, "mlir-translate", "--mlir-to-llvmir"))
        features = llvm.get_host_cpu_features().flatten()
        machine = llvm.Target.from_default_triple().create_target_machine(features=features, opt=0)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self._entry = ctypes.CFUNCTYPE(None)(self._engine.get_function_address(variant.name))
        self._kinds = [kind for _, kind in variant.types]

    def run(self, cores, arguments, workspace_of=lambda core: 0):
        """`arguments` has addresses in place of tensors."""
        flat = []
        for kind, value in zip(self._kinds, arguments, strict=True):
            flat += _memref(value) if kind.startswith("*") else [_SCALARS[kind](value)]

        def run_core(core):
            place = map(ctypes.c_int32, (cores, 1, 1, core, 0, 0))
            self._entry(*_memref(0), *_memref(workspace_of(core)), *flat, *place)

        _running.append(Cores(cores, run_core))
        try:
            _running[-1].run()
        finally:
            _running.pop()


@functools.cache
def program_of(variant):
    return Program(variant, linalg_of(variant))


@contextlib.contextmanager
def launching_with(launch):
    """Every launch becomes `launch(variant, cores, arguments)`."""

    def run(function, *arguments, grid, warmup, **keywords):
        launch(variant_of(function, arguments, keywords), *grid, arguments)

    with mock.patch.object(triton.JITFunction, "run", run):
        yield


def launch_fenced(variant, cores, arguments, *, side):
    """Runs on copies of the tensors, each with its "start" or "end" against an unmapped page."""
    program = program_of(variant)
    tensors = {given.data_ptr(): given for given in arguments if torch.is_tensor(given)}
    copies = {address: _fenced(tensor.nbytes, side) for address, tensor in tensors.items()}
    for address, copy in copies.items():
        ctypes.memmove(copy.ctypes.data, address, len(copy))
    program.run(
        cores, [copies[a.data_ptr()].ctypes.data if torch.is_tensor(a) else a for a in arguments]
    )
    for address, copy in copies.items():
        ctypes.memmove(address, copy.ctypes.data, len(copy))


def _fenced(size, side):
    page = mmap.PAGESIZE
    room = size + -size % page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for guard in (memory[:page], memory[-page:]):
        assert _libc.mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(page), 0) == 0
    start = page + {"start": 0, "end": room - size}[side]
    return memory[start : start + size]


def _memref(address):
    """Allocated and aligned pointers, then offset, size and stride. Kernels ignore the size."""
    return [*[ctypes.c_void_p(address)] * 2, *map(ctypes.c_int64, (0, 0, 1))]


def _pipe(text, tool, *flags):
    done = subprocess.run([LLVM / "bin" / tool, *flags], input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout
