"""The files and packages of a machine with two NPUs, to which faults can be added."""

from importlib import metadata

from embedserve.engine.device.npu_stack import Machine

GOOD = {"torch": "2.7.1+cpu", "torch-npu": "2.7.1.post8", "triton-ascend": "3.2.2"}
CANN = "usr/local/Ascend/cann"
CANN_RECORD = f"{CANN}/aarch64-linux/ascend_toolkit_install.info"
OPS_RECORD = f"{CANN}/aarch64-linux/ascend_ops_install.info"
TRITON_CORE = "site/triton/_C/libtriton.so"
TRITON_RECORD = "site/triton_ascend.dist-info/RECORD"
FILES = {
    "dev/davinci0": "",
    "dev/davinci1": "",
    "dev/davinci_manager": "",
    "usr/local/Ascend/driver/version.info": "Version=25.7.rc1\ncompatible_version=[V100]\n",
    f"{CANN}/set_env.sh": "",
    CANN_RECORD: "package_name=Ascend-cann-toolkit\ninnerversion=V100\nversion=9.1.0\n",
    OPS_RECORD: "package_name=Ascend-cann-950-ops\nversion=9.1.0\n",
    "bin/bisheng": "",
    "bin/bishengir-compile": "",
    "bin/g++": "",
    "include/Python.h": "",
    TRITON_CORE: "ascend",
    TRITON_RECORD: "triton/_C/libtriton.so,,6\n",
}


def machine(root, files=None, packages=None, sourced=True, variables=None):
    for name, text in (FILES | (files or {})).items():
        if text is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
            (root / name).chmod(0o755)
    environment = {"PATH": str(root / "bin")} | (variables or {})
    if sourced:
        environment["ASCEND_HOME_PATH"] = str(root / CANN)
    triton = {str(f): f for f in metadata.Distribution.at((root / TRITON_RECORD).parent).files}
    files_of = {"triton-ascend": triton}.get
    return Machine(root, environment, (GOOD | (packages or {})).get, files_of, root / "include")
