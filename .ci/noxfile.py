"""The version matrix. It is not part of CI, because each of these torch builds is several GB."""

import platform
from pathlib import Path

import nox

ARM = platform.machine() in ("aarch64", "arm64")
TORCHVISION = ["torch==2.9.1", "torchvision==0.24.1"] if ARM else ["torch==2.14.1", "torchvision==0.29.1"]
ENVIRONMENTS = {
    "oldest": ("3.10", ["torch==2.5.*"]),
    # torchdata 0.9.0 has no wheel for Linux on Arm.
    "newest": ("3.12", ["torch>=2.16", "torchdata<0.10" if ARM else "torchdata==0.9.0"]),
    "pure-python": ("3.13", ["torch>=2.16", "torchdata==0.7.1"]),
    "torchvision": ("3.11", TORCHVISION),
    "conda-forge": ("3.14", ["torch>=2.16", "torchdata==0.7.1"]),
}
# conda-forge builds Python for old C libraries, so it lacks calls such as os.memfd_create.
CONDA_FORGE = {
    "venv_backend": "micromamba|mamba|conda",
    "venv_params": ["--override-channels", "--channel=conda-forge"],
}
VERSIONS = (
    "import importlib.metadata as m, platform; "
    "print(platform.python_version(), *(f'{name} {m.version(name)}' for name in ('torch', 'torchdata')))"
)


def add_session(name, python, requirements):
    from_conda = name == "conda-forge"

    @nox.session(name=name, python=python, **(CONDA_FORGE if from_conda else {"venv_backend": "uv"}))
    def run(session):
        session.chdir(Path(__file__).parent.parent)
        session.install(
            "--compile" if from_conda else "--compile-bytecode", "--editable", ".[test]", *requirements
        )
        session.run("python", "-c", VERSIONS)
        session.run("pytest", "--numprocesses", "2", "--dist", "worksteal", "-m", "", *session.posargs)


for name, (python, requirements) in ENVIRONMENTS.items():
    add_session(name, python, requirements)
