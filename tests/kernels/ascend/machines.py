"""The files and packages of a machine with two NPUs, to which faults can be added."""

from embedserve.engine.device.npu_stack import Machine

GOOD = {"torch": "2.9.0+cpu", "torch-npu": "2.9.0.post2", "triton-ascend": "3.2.1"}
CANN = "usr/local/Ascend/cann"
CANN_RECORD = f"{CANN}/aarch64-linux/ascend_toolkit_install.info"
FILES = {
    "dev/davinci0": "",
    "dev/davinci1": "",
    "dev/davinci_manager": "",
    "usr/local/Ascend/driver/version.info": "Version=25.7.rc1\ncompatible_version=[V100]\n",
    f"{CANN}/set_env.sh": "",
    CANN_RECORD: "package_name=Ascend-cann-toolkit\ninnerversion=V100\nversion=9.0.0\n",
}


def machine(root, files=None, packages=None, sourced=True):
    for name, text in (FILES | (files or {})).items():
        if text is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
    environment = {"ASCEND_HOME_PATH": str(root / CANN)} if sourced else {}
    return Machine(root, environment, (GOOD | (packages or {})).get)
