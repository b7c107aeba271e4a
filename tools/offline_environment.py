"""Makes a virtual environment with this checkout installed, using neither pip nor the network.

    python -m tools.offline_environment FOLDER

The environment also sees every package of the interpreter that runs this module.
"""

import shutil
import site
import sys
import sysconfig
import venv
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[1]


def create(folder: Path) -> None:
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = config["tool"]["hatch"]["build"]["targets"]["wheel"]
    sources = [(ROOT / package).parent for package in wheel["packages"]]
    inherited = [*site.getsitepackages(), site.getusersitepackages()]
    # Python reads .pth files in the order of their names, and trainguard.pth needs these paths.
    (packages / "_paths.pth").write_text("".join(f"{path}\n" for path in sources + inherited))
    shutil.copy(ROOT / "src/trainguard.pth", packages)

    metadata = packages / "trainguard-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: trainguard\nVersion: 0\n")
    plugins = config["project"]["entry-points"]["trainguard"]
    lines = ["[trainguard]", *(f"{name} = {module}" for name, module in plugins.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    create(Path(sys.argv[1]))
