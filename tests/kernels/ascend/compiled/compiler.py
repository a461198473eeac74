"""Take kernels through the vendor's compiler as far as it goes without CANN: to final HIVM IR."""

import contextlib
import functools
import hashlib
import inspect
import json
import re
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import ascendnpuir
import triton
from triton._C.libtriton import ir
from triton.backends.ascend import compiler as ascend
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from embedserve_kernels.ascend.chips import CHIPS

BISHENGIR = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile-a5"
COMPILED_FOLDER = Path(__file__).parents[4] / ".tools" / "compiled"
# The last step, from IR to a binary, is part of CANN. Reaching it is success.
REACHED_CODE_GENERATOR = "Cannot find hivmc-a5"
# 3.2.0 cannot detect a 950; these are the defaults that it would then choose.
ON_A_950 = {"compile_on_910_95": True, "enable_select_analysis": True}

_front_end = threading.Lock()


class Rejected(Exception):
    pass


@dataclass(frozen=True)
class Variant:
    """One compilation: a kernel, its argument types, its constants and its compiler options."""

    function: triton.JITFunction
    types: tuple
    constants: tuple
    options: tuple

    @property
    def name(self):
        return self.function.__name__

    @property
    def is_simt(self):
        return ("compile_mode", "simt_only") in self.options

    def __str__(self):
        pointers = [kind[1:] for _, kind in self.types if kind.startswith("*")]
        return "-".join([self.name, *pointers, *(str(value) for _, value in self.constants)])


@dataclass(frozen=True)
class Compiled:
    final: str
    log: str

    @property
    def ub_bytes(self):
        return max(int(size) // 8 for size in re.findall(r"UB size = (\d+) bits", self.log))


def variant_of(function, arguments, keywords):
    given = dict(zip(function.arg_names, arguments, strict=False)) | keywords
    constants = {p.name: given.pop(p.name) for p in function.params if p.is_constexpr}
    types = {}
    for parameter in (p for p in function.params if not p.is_constexpr):
        assert parameter.do_not_specialize, f"{parameter.name} could pick another variant"
        value = given.pop(parameter.name)
        types[parameter.name] = parameter.annotation_type or mangle_type(value)
    return Variant(function, *(tuple(part.items()) for part in (types, constants, given)))


@contextlib.contextmanager
def recorded_launches():
    """Yield a list that gets each launch's Variant and grid; nothing runs."""
    launches = []

    def record(function, *arguments, grid, warmup, **keywords):
        launches.append((variant_of(function, arguments, keywords), grid))

    with mock.patch.object(triton.JITFunction, "run", record):
        yield launches


def compile_for(variant, chip=CHIPS[0]):
    return Compiled(*_run_bishengir(variant, lower(variant), chip))


@functools.cache
def lower(variant):
    """Triton-Ascend's part, which is the same for every 950."""
    target = GPUTarget("npu", CHIPS[0].name, 0)
    backend = ascend.AscendBackend(target)
    options = ascend.NPUOptions(**ON_A_950, **dict(variant.options))
    metadata = {"target": target, **vars(options)}
    with _front_end:
        context = ir.context()
        ir.load_dialects(context)
        source = ASTSource(variant.function, dict(variant.types), dict(variant.constants))
        source.hash()  # a launch does this too, and it refuses globals that a kernel may not use
        module = source.make_ir(options, backend.get_codegen_implementation(), {}, context)
        triton_ir = str(ascend.make_ttir(module, metadata, options))
    if variant.is_simt:
        return triton_ir
    try:
        linalg = ascend.ttir_to_linalg(triton_ir, metadata, options, named_ops=True)
    except subprocess.CalledProcessError as error:
        raise Rejected(error.stderr.decode()[:2000]) from None
    return ascend._parse_linalg_metadata(linalg, metadata)[0]


def _run_bishengir(variant, source, chip):
    options = dict(variant.options)
    if variant.is_simt:
        flags = ["--enable-triton-ir-compile", "--pure-simt", "--threads-per-warp=32"]
        flags += [f"--num-warps={options['num_warps']}"]
    else:
        flags = ["--enable-hfusion-compile", "--enable-triton-kernel-compile", "--disable-ffts"]
        flags += [f"--enable-auto-multi-buffer={options['multibuffer']}"]
        flags += [f"--enable-auto-bind-sub-block={options['enable_auto_bind_sub_block']}"]
    flags += [f"--target={chip.name}", "--enable-print-memory-allocated-size"]
    flags += ["--mlir-disable-threading"]  # the same IR; the kernels already fill the cores
    return _bishengir(source, flags)


def _kept_on_disk(compile_):
    """As ccache does: the same compiler is not run twice on the same input and flags."""

    def kept(*arguments):
        inputs = (version("ascendnpu-ir"), inspect.getsource(compile_), arguments)
        path = COMPILED_FOLDER / hashlib.sha256(repr(inputs).encode()).hexdigest()
        if not path.exists():
            COMPILED_FOLDER.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=COMPILED_FOLDER) as drafts:
                draft = Path(drafts, path.name)
                draft.write_text(json.dumps(compile_(*arguments)))
                draft.replace(path)
        return json.loads(path.read_text())

    return kept


@_kept_on_disk
def _bishengir(source, flags):
    """The final IR, and the compiler's log."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(source)
        command = [BISHENGIR, "kernel.mlir", *flags, "-o", "kernel", "--save-temps=temps"]

        def run(*more):
            done = subprocess.run([*command, *more], cwd=folder, capture_output=True, text=True)
            return done.stdout + done.stderr

        # Tuning mode is one attempt. Otherwise a kernel that overflows is quietly tried again
        # without double buffering; but only that slower mode says what was wrong.
        log = run("--enable-tuning-mode")
        final = Path(folder, "temps", "module.hivm.opt.mlir")
        if REACHED_CODE_GENERATOR not in log or "error:" in log or not final.exists():
            raise Rejected((log + run())[:4000])
        return final.read_text(), log
