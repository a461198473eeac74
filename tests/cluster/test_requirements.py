import tomllib

import pytest
from packaging.requirements import Requirement


@pytest.mark.parametrize(
    ("name", "version"),
    [
        pytest.param("ray", "2.51.2", id="a Ray whose ports ignore the token"),
        pytest.param("protobuf", "5.27.5", id="a protobuf that cannot write a retry hint"),
    ],
)
def test_the_package_does_not_install_beside(pytestconfig, name, version):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    requirements = {each.name: each for each in map(Requirement, project["dependencies"])}
    assert version not in requirements[name].specifier
