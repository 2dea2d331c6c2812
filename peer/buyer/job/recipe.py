"""Working out which of a job's files and variables its environment is built from.

A build gets only these, and a host builds again only when one of them changes. So editing train.py costs
no build, and a build can never depend on something whose change would go unnoticed.
"""

import posixpath
import re
import shlex
from pathlib import Path

from meshpeer.peer.buyer.job.build_inputs import BuildInputs, join
from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.interfaces.files import Files
from meshpeer.protocol.environments import Recipe
from meshpeer.protocol.errors import InputError
from meshpeer.protocol.manifest import Manifest

# Installers and compilers read these, though no script names them.
_BUILD_VARIABLE = re.compile(
    r"(PIP|UV|CONDA|MAMBA|CMAKE|CARGO|DS_BUILD|FLASH_ATTENTION)_.*|.*_(PROXY|proxy)|.*FLAGS"
    r"|(HF|TRANSFORMERS|XDG|NVCC|SSL_CERT)_.*|.*_CA_BUNDLE|(LD_LIBRARY_|LIBRARY_|PYTHON|C|PKG_CONFIG_)?PATH"
    r"|CC|CXX|MAX_JOBS|FORCE_CUDA|CUDA_HOME|TORCH_HOME|TORCH_CUDA_ARCH_LIST"
)
_OTHER_INTERPRETER = re.compile(r"#!(?!.*\b(ba|da)?sh\b)")


def _require_uploaded(inputs: BuildInputs, path: str) -> None:
    if path not in inputs.entries or inputs.entries[path].kind == "folder":
        raise InputError(
            f"The upload has no file {path!r}. It must be in --dir, and not be ignored: "
            f"to upload it all the same, add the line `!{path}` to .meshignore."
        )


async def _as_script(setup: str, inputs: BuildInputs) -> str:
    """Turn the bare name of an uploaded file into a script that runs it, and stops at its first failure."""
    path = join("", setup.strip())
    entry = inputs.entries.get(path)
    if entry is None or entry.kind == "folder":
        return setup
    quoted = shlex.quote(f"./{path}")
    if path.endswith(".py"):
        return f"python3 {quoted}"
    text = await inputs.read(path)
    if entry.executable and (_OTHER_INTERPRETER.match(text) or "\0" in text):
        return quoted
    await inputs.add_script(text)
    return f"${{BASH:-sh}} -e ${{BASH:+-o pipefail}} {quoted}"


async def make_recipe(
    files: Files, store: Path, spec: JobSpec, uploaded: Manifest | None, owner: str | None
) -> Recipe | None:
    """Return None for a job with no environment. `store` has the agent's copies of small files."""
    if not spec.has_environment:
        return None
    inputs = BuildInputs(files, Path(spec.dir or store), store, uploaded or Manifest())
    if spec.requirements:
        _require_uploaded(inputs, spec.requirements)
        folder, name = posixpath.split(spec.requirements)
        if name in ("pyproject.toml", "uv.lock"):
            _require_uploaded(inputs, join(folder, "pyproject.toml"))
            await inputs.add_project(spec.requirements)
        else:
            await inputs.add_requirements(spec.requirements)
    setup = await _as_script(spec.setup, inputs) if spec.setup else None
    if setup:
        await inputs.add_script(setup)
    for name, value in spec.env.items():
        if name.endswith(("_CONSTRAINT", "_FIND_LINKS", "_OVERRIDE", "_CA_BUNDLE", "_CERT", "_CERT_FILE")):
            for path in value.split():
                await inputs.add_requirements(join("", path))
    words = set(re.findall(r"\w+", " ".join([setup or "", *inputs.texts.values()])))
    return Recipe(
        requirements=spec.requirements,
        setup=setup,
        paths=tuple(sorted(path.encode(errors="surrogateescape") for path in inputs.paths)),
        variables=tuple(
            sorted(name for name in spec.env if name in words or _BUILD_VARIABLE.fullmatch(name))
        ),
        secrets=tuple(sorted({*spec.secret_names, *spec.secrets})),
        owner=owner,
    )
