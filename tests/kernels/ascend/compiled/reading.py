"""Questions to put to a kernel's final IR."""

import re

_FUNCTION = re.compile(r"^  (?:func|llvm)\.func @(\w+)\(.*?^  }$", re.MULTILINE | re.DOTALL)
_SIMT_ACCESS = re.compile(r"llvm\.(load|store) .*!llvm\.ptr<1>|hivm\.atom\.")


def functions(ir):
    return {match[1]: match[0] for match in _FUNCTION.finditer(ir)}


def entry_points(ir):
    return {name: body for name, body in functions(ir).items() if "hacc.entry" in body}


def has_atomic(ir):
    """A SIMT atomic, or a UB-to-GM transfer whose last argument, the atomic kind, is not 0."""
    for body in entry_points(ir).values():
        for kind in re.findall(r"call @store_ubuf_to_gm\w+\(%\w+, %\w+, (%\w+)\)", body):
            if re.search(rf"{kind} = \S+constant\W(\d+)", body)[1] != "0":
                return True
    return "hivm.atom." in ir


def uses_workspace(ir):
    """Whether the scratch in global memory that every tile kernel is handed is ever touched."""
    for body in entry_points(ir).values():
        workspace = re.search(r"(%arg\d+): [^%]*arg_type<workspace>", body)[1]
        if len(re.findall(rf"{workspace}\b", body)) > 1:
            return True
    return False


def unmasked_transfers(ir):
    """Views of global memory of a fixed size above 1. A mask makes the size a variable, `?`."""
    views = re.findall(r"memref\.cast \S+ : memref<([\d?x]+)x\w+, [^%]*?space<gm>> to", ir)
    assert views, "the IR has changed its form"
    return [shape for shape in views if not set(shape.split("x")) <= {"?", "1"}]


def unguarded_simt_accesses(ir):
    """Accesses to global memory that are not the first thing in a block entered on a condition."""
    lines = [line for line in ir.splitlines() if "mlir.constant" not in line]
    accesses = [number for number, line in enumerate(lines) if _SIMT_ACCESS.search(line)]
    assert accesses, "the IR has changed its form"
    return [lines[number] for number in accesses if "cond_br" not in lines[number - 2]]


def can_fuse_multiply_and_add(ir):
    """Whether one vector function, the unit of code generation, does both to floats."""
    for body in functions(ir).values():
        operations = set(re.findall(r"intr\.hivm\.(v[a-z]+)\S*\(.*-> vector<\d+xf32>", body))
        fused = operations & {"vmula", "vmadd", "vaxpy", "vfma"}
        if fused or (operations & {"vmul", "vmuls"} and operations & {"vadd", "vadds"}):
            return True
    return False
